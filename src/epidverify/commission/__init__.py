"""Fitting a machine."""
