"""Results over time, on control charts."""
