"""Host-to-device copies of arrays: individually, or to static addresses for a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, since a copy from pageable memory may make the host wait for the stream."""
    tensor = torch.from_numpy(np.require(array, requirements="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class _Upload(NamedTuple):
    micro_batch_index: int
    produce: Callable[[Any], np.ndarray]
    span: slice
    shape: tuple[int, ...]
    dtype: np.dtype


class StaticUploads:
    """Every array that a captured step reads, in one device buffer, with the function that makes it from a batch."""

    ALIGNMENT = 256

    def __init__(self, byte_count: int, device: torch.device) -> None:
        self._buffer = torch.empty(byte_count, dtype=torch.uint8, device=device)
        self._uploads: list[_Upload] = []
        self._used_byte_count = 0

    @classmethod
    def get_padded_size(cls, byte_count: int) -> int:
        return -(-byte_count // cls.ALIGNMENT) * cls.ALIGNMENT

    def add(self, micro_batch_index: int, produce: Callable[[Any], np.ndarray], example: np.ndarray) -> Tensor:
        """Returns the tensor that `fill` will write."""
        span = slice(self._used_byte_count, self._used_byte_count + example.nbytes)
        self._used_byte_count += self.get_padded_size(example.nbytes)
        self._uploads.append(_Upload(micro_batch_index, produce, span, example.shape, example.dtype))
        dtype = torch.from_numpy(np.empty(0, example.dtype)).dtype
        return self._buffer[span].view(dtype).view(example.shape)

    def fill(self, micro_batches: Sequence[Any]) -> None:
        staging = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        staging_bytes = staging.numpy()
        for micro_batch_index, produce, span, shape, dtype in self._uploads:
            array = produce(micro_batches[micro_batch_index])
            if array.shape != shape or array.dtype != dtype:
                raise RuntimeError(f"a graph captured for {dtype}{list(shape)} got {array.dtype}{list(array.shape)}")
            staging_bytes[span].view(dtype).reshape(shape)[...] = array
        self._buffer.copy_(staging, non_blocking=True)
