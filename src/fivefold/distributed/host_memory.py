"""Pinned host memory, and the side streams that copy to and from it."""

import mmap
from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

_MIN_REGISTERED_BYTE_COUNT = 2**20
_HOST_REGISTER_PORTABLE = 1

type CopyEvent = torch.cuda.Event | None
"""Marks the end of some copies. None on a CPU, where they are synchronous."""


class _PinnedMapping(mmap.mmap):
    """Anonymous zero-filled pages, registered with CUDA until they are unmapped."""

    _address: int | None = None

    def register(self, address: int) -> None:
        runtime = torch.cuda.cudart()
        status = int(runtime.cudaHostRegister(address, len(self), _HOST_REGISTER_PORTABLE))
        if status != 0:
            raise RuntimeError(f"cudaHostRegister could not pin {len(self):,} bytes of host memory: error {status}")
        self._unregister = runtime.cudaHostUnregister  # module globals may be gone when the interpreter exits
        self._address = address

    def __del__(self) -> None:
        if self._address is not None:
            self._unregister(self._address)


def allocate_pinned_zeros(length: int, dtype: torch.dtype) -> Tensor:
    """For long-lived state. PyTorch's pinned allocator rounds a size up to a power of two, which may double it."""
    byte_count = length * dtype.itemsize
    if byte_count < _MIN_REGISTERED_BYTE_COUNT:
        return torch.zeros(length, dtype=dtype, device="cpu", pin_memory=True)
    mapping = _PinnedMapping(-1, byte_count, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(mapping, dtype=dtype)  # its storage keeps the mapping alive
    tensor.zero_()  # faults the pages in, on all threads
    mapping.register(tensor.data_ptr())
    return tensor


class CopyStream:
    """A side stream for copies. The compute stream is the device's current stream. Only `synchronize` blocks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy_tensors(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> CopyEvent:
        """Each pair is (destination, source). The caller keeps both alive until it has waited for the event."""
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        return None if self._stream is None else self._stream.record_event()

    def wait_for_compute(self) -> None:
        """Later copies start after the kernels that have been launched so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def wait_for_event(self, event: CopyEvent) -> None:
        """Later copies start after `event`."""
        if self._stream is not None and event is not None:
            self._stream.wait_event(event)

    def make_compute_wait(self, event: CopyEvent) -> None:
        """Later kernels start after `event`."""
        if event is not None:
            torch.cuda.current_stream(self._device).wait_event(event)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
