"""The checks of a delivery, one kind to a file. `verify.verdict` turns them into a verdict."""
