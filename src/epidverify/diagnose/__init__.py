"""The fit of a delivery."""
