"""One configurable transformer and its Hugging Face parameter names. This package is independent of ranks.

`architecture`, `families`, `model_source` and `parameter_spec` do not import torch, so neither does validating a run
file.
"""
