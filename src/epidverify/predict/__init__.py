"""From a plan to dose in water and to the expected signal."""
