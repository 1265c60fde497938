"""The checks of the dose in the patient. `stage.py` leads through them."""
