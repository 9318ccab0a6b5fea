"""Destinations of a run's metrics and events: JSONL files, the console, TensorBoard and W&B."""
