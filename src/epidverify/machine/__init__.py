"""Beam and panel models, and the folder that stores them."""
