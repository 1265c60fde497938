"""Linacs' logs: Varian's trajectory logs and Dynalogs, Elekta's TRF, and DICOM treatment records."""
