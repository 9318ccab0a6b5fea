"""Backends: each runs one training step under a parallel layout."""
