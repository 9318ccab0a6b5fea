"""`check_static`: finds what a static-shape compiler such as XLA cannot compile once. It needs only PyTorch."""
