"""Judging a delivery."""
