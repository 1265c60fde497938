"""Dose in a body: its density, the beams in its frame, and the engine."""
