"""Fitting the leaves, the panel and its offset to portal images."""
