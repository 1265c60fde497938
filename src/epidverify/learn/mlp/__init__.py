"""Training the network of Mahdavi et al., without torch."""
