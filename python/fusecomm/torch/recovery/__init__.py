"""Training through the loss of ranks, and taking in new ones."""
