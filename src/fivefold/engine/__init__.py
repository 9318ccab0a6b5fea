"""`fivefold.Engine`: the trainer's step for any module, in a user's training loop."""
