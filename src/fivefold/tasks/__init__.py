"""Training tasks: how data rows become micro-batches, losses and evaluation scores."""
