"""Training the network that corrects the scatter from a patient."""
