"""The blocks, parameter specs and model inputs that all model families share."""
