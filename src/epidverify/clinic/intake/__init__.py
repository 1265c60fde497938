"""Taking files in: by DICOM, from the watched folder, or uploaded."""
