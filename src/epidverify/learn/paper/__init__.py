"""The U-net with True Dose Modulation of Dal Bosco et al. 2023, trained as published."""
