"""Triton kernels. Each launcher replaces a PyTorch function in `kernels` that names it in `@replaced_on_cuda`.

Tile sizes are fixed, not tuned at run time: they decide the order of sums, which a resumed run must repeat.
Launchers ask for fused multiply-adds, which Triton turns off by default from version 3.10.
"""
