"""Model architectures: their configuration, their split among ranks, their forward pass."""
