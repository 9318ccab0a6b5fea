"""What a kernel costs on an H100: its bytes, its FLOPs and its time. Each rate was measured on one, unless noted."""

import math
from typing import NamedTuple

import torch

MEMORY_BYTES_PER_S = 2.7e12
KERNEL_GAP_S = 2e-6
HOST_S_PER_LAUNCH = 79e-6
"""Python's time for each operator, compiled function or Triton kernel: a host-bound step took 109 ms for 1,377."""
MATMUL_FLOPS_PER_S = {1: 1290e12, 2: 730e12, 4: 50e12}
"""By the operands' item size. The rate of fp32 is three quarters of the data sheet's."""
GROUPED_FLOPS_PER_S = 640e12
TRITON_GROUPED_FLOPS_PER_S = {1: 900e12, 2: 500e12}
"""Assumed, not measured: 70% of cuBLAS."""
VENDOR_ATTENTION_FLOPS_PER_S = {64: 420e12, 128: 520e12}
"""By head size. The time of attention's memory traffic is added."""
TRITON_ATTENTION_FLOPS_PER_S = 375e12
TRITON_DROPOUT_ATTENTION_FLOPS_PER_S = 240e12
INDUCTOR_CAT_BYTES_PER_S = 1.9e12
INDUCTOR_FULL_REDUCTION_BYTES_PER_S = 0.78e12
INDUCTOR_MAX_ROW_IN_REGISTERS = 16384

_ATTENTION_FLOPS_PER_SCORE = {"flash_forward_kernel": 4, "flash_query_grad_kernel": 4, "flash_key_value_grad_kernel": 6}
_MATMULS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1}
"""The index of the first operand."""
GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_add_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_", "index_copy_"}
OVERWRITES = {"copy_", "fill_", "zero_"}
_FILLS = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
REDUCTIONS = {"sum", "mean", "amax", "max", "linalg_vector_norm"}


class Kernel(NamedTuple):
    name: str
    category: str
    byte_count: float
    flop_count: float
    seconds: float


def list_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in list_tensors(item)]
    return []


def count_bytes(*values):
    """A broadcast dimension is read once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in list_tensors(values)
    )


def make_memory_kernel(name, byte_count, bytes_per_s=MEMORY_BYTES_PER_S):
    return Kernel(name, "other", byte_count, 0, byte_count / bytes_per_s)


def make_matmul_kernel(name, byte_count, flop_count, flops_per_s):
    seconds = max(flop_count / flops_per_s, byte_count / MEMORY_BYTES_PER_S)
    return Kernel(name, "matmul", byte_count, flop_count, seconds)


def make_attention_kernel(name, byte_count, flop_count, flops_per_s):
    return Kernel(name, "attention", byte_count, flop_count, flop_count / flops_per_s + byte_count / MEMORY_BYTES_PER_S)


def make_vendor_attention_kernel(query, key, is_causal, is_backward):
    """The backward pass also sums the query's gradient in fp32, and converts it."""
    flop_count = (10 if is_backward else 4) * query.numel() * key.shape[2] / (2 if is_causal else 1)
    byte_count = 10 * query.nbytes + 4 * key.nbytes if is_backward else 2 * (query.nbytes + key.nbytes)
    flops_per_s = VENDOR_ATTENTION_FLOPS_PER_S[64 if query.shape[3] <= 64 else 128]
    return make_attention_kernel("cuDNN attention", byte_count, flop_count, flops_per_s)


def make_operator_kernel(name, caller, arguments, keywords, result):
    """For an ATen operator, called from the function named `caller`."""
    if name in _MATMULS:
        left, right = arguments[_MATMULS[name] :][:2]
        byte_count = count_bytes(arguments if keywords.get("beta", 1) else (left, right), result)
        label = f"{str(left.dtype).removeprefix('torch.').partition('_')[0]} matmul"
        flop_count = 2 * left.numel() * right.shape[-1]
        return make_matmul_kernel(label, byte_count, flop_count, MATMUL_FLOPS_PER_S[min(4, left.itemsize)])
    if name in GATHERS:
        byte_count = 2 * count_bytes(result)
    elif name in _SCATTERS:
        byte_count = 3 * count_bytes(arguments[1:])
    elif name in OVERWRITES or name in _FILLS:
        byte_count = count_bytes(arguments[1:], result)
    else:
        byte_count = count_bytes(arguments, result)
    return make_memory_kernel(f"{name} in {caller}", byte_count)


def make_triton_kernel(name, arguments, score_count):
    """`arguments` are by parameter name. `score_count` is the unmasked scores of one head, in the latest attention.

    A kernel moves each of its tensors once, apart from the exceptions here.
    """
    byte_count = count_bytes(arguments)
    if name in _ATTENTION_FLOPS_PER_SCORE:
        flop_count = _ATTENTION_FLOPS_PER_SCORE[name] * score_count * arguments["NUM_HEADS"] * arguments["HEAD_DIM"]
        has_dropout = arguments["QueryKeys"] is not None
        flops_per_s = TRITON_DROPOUT_ATTENTION_FLOPS_PER_S if has_dropout else TRITON_ATTENTION_FLOPS_PER_S
        return make_attention_kernel("Triton attention", byte_count, flop_count, flops_per_s)
    if name.startswith("grouped_"):
        if "Total" in arguments and not arguments["OVERWRITES"]:
            byte_count += count_bytes(arguments["Total"])
        left = arguments["A"]
        flop_count = 2 * left.numel() * arguments["COLUMN_COUNT"]
        return make_matmul_kernel(name, byte_count, flop_count, TRITON_GROUPED_FLOPS_PER_S[left.itemsize])
    if name == "exponentiate_kernel" and arguments["STORES"]:
        byte_count += count_bytes(arguments["Logits"])
    return make_memory_kernel(name, byte_count)
