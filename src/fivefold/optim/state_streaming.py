"""Streams host-resident optimizer state through a fixed number of device buffers, so that the GPU updates it.

The host only enqueues work. The upload of one chunk, the kernel of the previous one and the download of the one before
that run on three streams, so an update takes about as long as one direction of its PCIe traffic.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fivefold.distributed.host_memory import CopyEvent, CopyStream
from fivefold.distributed.in_flight_limits import STREAMED_CHUNKS_IN_FLIGHT


class StreamedOperand(NamedTuple):
    tensor: Tensor
    is_read: bool = True
    is_written: bool = True


@dataclass
class _Slot:
    buffers: dict[tuple[int, torch.dtype], Tensor] = field(default_factory=dict)
    """By operand index and dtype. They share no storage, since `torch.compile` treats aliased arguments specially."""
    download_event: CopyEvent = None


def is_offloaded(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type != device.type


class StateStreamer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots: deque[_Slot] = deque()
        self._streams: tuple[CopyStream, CopyStream] | None = None

    @contextmanager
    def stage_operands(self, operands: Sequence[StreamedOperand]) -> Iterator[list[Tensor]]:
        """Yields each operand on the device. Call `synchronize` before any other use of a written host range."""
        tensors = [operand.tensor for operand in operands]
        staged_indices = [index for index, tensor in enumerate(tensors) if is_offloaded(tensor, self._device)]
        if not staged_indices:
            yield tensors
            return
        if self._streams is None:
            self._streams = CopyStream(self._device), CopyStream(self._device)
        upload_stream, download_stream = self._streams
        slot = self._slots.popleft() if len(self._slots) == STREAMED_CHUNKS_IN_FLIGHT else _Slot()
        self._slots.append(slot)

        uploads = []
        downloads = []
        for index in staged_indices:
            host_tensor, is_read, is_written = operands[index]
            tensors[index] = self._get_buffer(slot, index, host_tensor, upload_stream)
            if is_read:
                uploads.append((tensors[index], host_tensor))
            if is_written:
                downloads.append((host_tensor, tensors[index]))
        upload_stream.wait_for_event(slot.download_event)
        upload_stream.make_compute_wait(upload_stream.copy_tensors(uploads))
        yield tensors
        download_stream.wait_for_compute()
        slot.download_event = download_stream.copy_tensors(downloads)

    def synchronize(self) -> None:
        """Blocks until the host's tensors are up to date, and releases the device buffers."""
        if self._streams is not None and self._slots:
            _, download_stream = self._streams
            download_stream.synchronize()
            self._slots.clear()

    def _get_buffer(self, slot: _Slot, index: int, host_tensor: Tensor, upload_stream: CopyStream) -> Tensor:
        key = index, host_tensor.dtype
        length = host_tensor.numel()
        if key not in slot.buffers or len(slot.buffers[key]) < length:
            # The allocator orders memory reuse on the compute stream only, for the old buffer and for the new one.
            upload_stream.make_compute_wait(slot.download_event)
            slot.buffers.pop(key, None)
            slot.buffers[key] = torch.empty(length, dtype=host_tensor.dtype, device=self._device)
            upload_stream.wait_for_compute()
        return slot.buffers[key][:length].view(host_tensor.shape)
