"""The patient: CT series and RT Structure Sets, read and written."""
