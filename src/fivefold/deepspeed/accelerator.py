"""`deepspeed.get_accelerator()`: the torch.cuda API, with CPU fallbacks."""

import resource
from typing import Any

import torch
from torch import Tensor

from fivefold.training import hardware

_MEMORY_QUERY_NAMES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_CPU_NO_OP_NAMES = ("empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated")


class Accelerator:
    def __init__(self) -> None:
        self._device_type = "cuda" if torch.cuda.is_available() else "cpu"

    def device_name(self, device_index: int | None = None) -> str:
        return self._device_type if device_index is None or self._device_type == "cpu" else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if self._device_type == "cuda" else None)

    def communication_backend_name(self) -> str:
        return "nccl" if self._device_type == "cuda" else "gloo"

    def is_bf16_supported(self) -> bool:
        return self._device_type == "cpu" or hardware.choose_precision("auto", torch.device("cuda")) == "bf16"

    def is_fp16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        (torch.cuda if self._device_type == "cuda" else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        if self._device_type == "cuda":
            torch.cuda.manual_seed_all(seed)
        else:
            torch.manual_seed(seed)

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if self._device_type == "cuda" else tensor

    def __getattr__(self, name: str) -> Any:
        if (
            self._device_type == "cpu" and name in _MEMORY_QUERY_NAMES
        ):  # no allocator statistics on CPU: report peak RSS
            return lambda *_: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._device_type == "cpu" and name in _CPU_NO_OP_NAMES:
            return lambda *_: None
        return getattr(getattr(torch, self._device_type), name)


def get_accelerator() -> Accelerator:
    return Accelerator()
