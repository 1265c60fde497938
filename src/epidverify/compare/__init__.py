"""Gamma, statistics and diagnosis."""
