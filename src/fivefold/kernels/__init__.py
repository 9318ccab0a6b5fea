"""Fused operations: tensors in, tensors out.

Matmuls call the vendor library. The operations between them are plain PyTorch functions, which `torch.compile` turns
into vectorised C++ or Triton; `cuda` has Triton replacements for the most expensive. Backward passes are explicit,
which determines the saved tensors and lets weight gradients accumulate directly in fp32 buffers.
"""
