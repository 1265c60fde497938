"""Pairing images with beams."""
