"""The trainer: job launch and sizing, the training loop and its callbacks, resumption, and logging."""
