"""Commissioning transit images with slabs of solid water."""
