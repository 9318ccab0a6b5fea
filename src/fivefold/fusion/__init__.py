"""The fused layers outside the trainer, for a user's own parameters and training loop."""
