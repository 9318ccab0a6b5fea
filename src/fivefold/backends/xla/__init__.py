"""`device: xla`: the reference model and the optimizers' updates, lowered to JAX and compiled as one program."""
