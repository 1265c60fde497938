"""RT Plans."""
