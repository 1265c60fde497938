"""RT Doses, and the doses of single beams from any file."""
