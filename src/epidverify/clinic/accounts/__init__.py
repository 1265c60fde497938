"""Who may use the service, and who is logged in."""
