"""Each command as one function."""
