"""`precision: fp8` and `precision: int8`: bf16 training with 8-bit matmuls for the large weight matrices."""

import torch

from fivefold.backends.torch_backend import TorchBackend
from fivefold.kernels import int8_matmul
from fivefold.kernels.fp8_matmul import Fp8MatmulBackend
from fivefold.kernels.fp8_scaling import Fp8Scaling
from fivefold.kernels.matmul_backend import set_matmul_backend
from fivefold.models.common.heads import TokenHead
from fivefold.models.common.stacked_weight import StackedWeight
from fivefold.utils.errors import UserError

EIGHT_BIT_PRECISIONS = ("fp8", "int8")


def check_precision_supported(precision: str, device: torch.device) -> None:
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if precision == "int8" and not (device.type == "cpu" and int8_matmul.is_int8_supported()):
        raise UserError(
            f"precision is int8, which needs a CPU with AVX-512 VNNI or AMX, unlike this {device_name}; use auto"
        )
    if precision == "fp8" and not (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)):
        raise UserError(
            f"precision is fp8, which needs a GPU such as an L4 or H100, unlike this {device_name}; use auto"
        )


def enable_eight_bit_matmuls(engine: TorchBackend, precision: str) -> None:
    """Call after the weights have been allocated."""
    model = engine.model
    matrices = {
        path: weight
        for path, weight in model.named_modules()
        if isinstance(weight, StackedWeight) and weight.specs[0].is_hidden_matrix
    }
    if precision == "int8":
        for weight in matrices.values():
            set_matmul_backend(weight.value, int8_matmul.Int8MatmulBackend())
        return
    if isinstance(model.head, TokenHead):
        matrices["head"] = model.head.weight
    # Under ZeRO 3, cached fp8 copies of the weights would cancel the memory saving of sharding.
    caches_weights = all(bucket.zero_stage < 3 for bucket in engine.state.buckets)
    scaling = Fp8Scaling(list(matrices), engine.state.device, caches_weights)
    engine.fp8_scaling = scaling
    for index, (path, weight) in enumerate(matrices.items()):
        set_matmul_backend(weight.value, Fp8MatmulBackend(scaling, index, is_head=path == "head"))
