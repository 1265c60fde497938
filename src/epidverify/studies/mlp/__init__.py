"""The experiment of Mahdavi et al.: a network trained on a chamber array."""
