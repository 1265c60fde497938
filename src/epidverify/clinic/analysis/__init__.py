"""The queue that takes a plan from its files to a stored version."""
