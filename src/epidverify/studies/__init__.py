"""Experiments on the virtual linacs. Every figure from here is simulated."""
