"""Detector arrays and planning systems' planes, as text. docs/arrays.md has the formats."""
