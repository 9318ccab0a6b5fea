"""Causal language models that are not built in, which run on transformers' own code."""
