"""From an image to dose in water. A converter never sees the plan."""
