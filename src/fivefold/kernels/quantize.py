"""Casts to fp8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fivefold.kernels.fp8_tensor import ALIGNMENT, AMAX, SCALE, Fp8Target, Fp8Tensor
from fivefold.kernels.triton_dispatch import replaced_on_cuda


@replaced_on_cuda("quantize.quantize")
def quantize(x: Tensor, target: Fp8Target) -> Fp8Tensor:
    """Never compiled: Inductor would put both stores in one kernel, which ptxas 12.9 miscompiles."""
    slot = target.slot
    x = x.detach().float()
    if x.numel():
        slot[AMAX] = torch.maximum(slot[AMAX], x.abs().amax())
    limit = torch.finfo(target.dtype).max
    row_major = (x * slot[SCALE]).clamp_(-limit, limit).to(target.dtype, memory_format=torch.contiguous_format)
    transposed = None
    if target.transposed:
        padded_bytes = F.pad(row_major.view(torch.uint8), (0, 0, 0, -len(x) % ALIGNMENT))
        transposed = padded_bytes.T.contiguous().view(target.dtype)
    return Fp8Tensor(row_major if target.row_major else None, transposed, target.inverse_scale)


def get_scaled_exponentials(logits: Tensor, offsets: Tensor, factors: Tensor) -> Tensor:
    """`offsets` and `factors` are [rows, 1]."""
    return (logits - offsets).exp_().mul_(factors).to(logits.dtype)


@replaced_on_cuda("quantize.quantize_exponentials", row_arguments=(0, 1, 2))
def quantize_exponentials(logits: Tensor, offsets: Tensor, factors: Tensor, target: Fp8Target) -> Fp8Tensor:
    return quantize(get_scaled_exponentials(logits, offsets, factors), target)
