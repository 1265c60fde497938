"""Grids, planes, plans and errors. No input or output."""
