"""Judging each fraction by the images that were taken through the patient."""
