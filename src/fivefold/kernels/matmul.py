"""Matmuls in any dtype on any device, and their accumulation in fp32."""

import functools
import platform

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel


@functools.cache
def cpu_supports_matmul(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for matmuls in `dtype`."""
    if dtype == torch.float16:
        return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported())
    if dtype != torch.bfloat16:
        return True
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also claims bf16 on plain AVX-512, where it is slower than fp32.
    return platform.machine().lower() not in ("x86_64", "amd64") or torch.cpu._is_avx512_bf16_supported()


def get_matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The compute dtype for `tensor`. PyTorch's fallback for 16-bit matmuls is 10 to 200 times slower than fp32."""
    return torch.float32 if tensor.is_cpu and not cpu_supports_matmul(tensor.dtype) else tensor.dtype


@functools.cache
def _prefers_onednn() -> bool:
    """PyTorch runs fp32 matmuls in MKL, which does not use AVX-512 on AMD processors. oneDNN is twice as fast."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return (
        "AMD" in name and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    """oneDNN has more call overhead, and needs `b` contiguous. With under 16 rows, reading `b` dominates the time."""
    if not (a.dtype == torch.float32 and a.is_cpu and _prefers_onednn()):
        return False
    row_count = a.shape[0]
    is_large = row_count > 0 and max(row_count, 16) * b.numel() >= 2**24
    return is_large and (b.is_contiguous() or b.T.is_contiguous())


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    dtype = get_matmul_dtype(a)
    if dtype != a.dtype:
        product = matmul(a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype))
    elif _should_use_onednn(a, b):
        product = torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    else:
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    return product.to(a.dtype) if out is None else out.copy_(product)


@fuse_kernel
def _add_upcast(accumulator: Tensor, term: Tensor) -> None:
    accumulator.add_(term)


def accumulate_into(accumulator: Tensor, term: Tensor, overwrite: bool) -> None:
    """`total += term`; with `overwrite`, `accumulator` is uninitialized and is set to `term`."""
    if overwrite:
        accumulator.copy_(term)
    elif term.dtype == accumulator.dtype:
        accumulator.add_(term)
    else:
        _add_upcast(accumulator.view(-1), term.reshape(-1))


def accumulate_matmul(accumulator: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    dtype = get_matmul_dtype(a)
    if a.dtype != dtype or b.dtype != dtype:
        a = a.to(dtype)
        b = b.to(dtype)
    if a.dtype == accumulator.dtype and not _should_use_onednn(a, b):
        accumulator.addmm_(a, b, beta=0 if overwrite else 1)
    elif a.is_cuda and accumulator.dtype == torch.float32:  # cuBLAS can write its fp32 accumulator directly
        torch.addmm(accumulator, a, b, out_dtype=torch.float32, beta=0 if overwrite else 1, out=accumulator)
    else:
        accumulate_into(accumulator, matmul(a, b), overwrite)
