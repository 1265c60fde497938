"""RT Images."""
