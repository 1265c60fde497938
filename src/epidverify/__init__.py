"""Pre-treatment verification of radiotherapy plans with the linac's imaging panel."""

__version__ = "0.1.0"
