"""The capabilities of this rank's device: its precisions, memory size and matmul throughput."""

import torch

from fivefold.backends import eight_bit
from fivefold.kernels.matmul import cpu_supports_matmul
from fivefold.planner.cluster import find_cluster_for_device
from fivefold.planner.local_cluster import get_host_memory
from fivefold.planner.microbenchmarks import DTYPES as PLAIN_DTYPES
from fivefold.planner.microbenchmarks import measure_matmul_flops
from fivefold.utils.errors import UserError

DTYPES_BY_PRECISION = PLAIN_DTYPES | dict.fromkeys(eight_bit.EIGHT_BIT_PRECISIONS, torch.bfloat16)
"""The dtype of the activations and the compute weights."""


def choose_precision(requested_precision: str, device: torch.device) -> str:
    eight_bit.check_precision_supported(requested_precision, device)
    has_bf16 = cpu_supports_matmul(torch.bfloat16) if device.type == "cpu" else torch.cuda.is_bf16_supported(False)
    if requested_precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError(f"precision is bf16, which the {torch.cuda.get_device_name(device)} lacks; use fp16")
    if requested_precision != "auto":
        return requested_precision
    return "bf16" if has_bf16 else "fp32"


def get_device_memory(device: torch.device, local_world_size: int) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_host_memory() // local_world_size


def get_peak_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    """FLOP/s, the denominator of MFU: from the GPU's cluster file if it has one, else from a matmul benchmark."""
    if device.type == "cuda" and dtype != torch.float32:
        cluster = find_cluster_for_device(torch.cuda.get_device_name(device))
        if cluster:
            return cluster.device.tflops["bf16"] * 1e12
    return measure_matmul_flops(device, dtype, seconds)
