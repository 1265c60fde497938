"""Gamma, and the statistics of one dose against another."""
