"""The callback interface of the training loop, and the built-in callbacks."""
