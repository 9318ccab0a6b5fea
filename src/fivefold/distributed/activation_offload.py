"""Keeps the inputs of recomputed layers in pinned host memory between the forward and the backward pass.

All copies use one side stream, so a host buffer can be reused as soon as its last copy has been enqueued. A device
tensor is released only after the compute stream has waited for its copy, so the caching allocator may reuse it at once.
"""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from fivefold.distributed.host_memory import CopyEvent, CopyStream
from fivefold.distributed.in_flight_limits import OFFLOADS_IN_FLIGHT


@dataclass(eq=False)
class OffloadedActivation:
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    host_buffer: Tensor | None
    """Bytes. None once it has been prefetched."""
    device_tensor: Tensor | None
    event: CopyEvent = None
    """Of the last copy from or to `device_tensor`."""

    def get_host_view(self) -> Tensor:
        assert self.host_buffer is not None
        byte_count = self.shape.numel() * self.dtype.itemsize
        return self.host_buffer[:byte_count].view(self.dtype).view(self.shape)


class ActivationOffloader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = CopyStream(device)
        self._free_buffers: list[Tensor] = []
        self._in_flight: deque[OffloadedActivation] = deque()

    def offload(self, x: Tensor) -> OffloadedActivation:
        """`x` must not be modified afterwards."""
        if len(self._in_flight) == OFFLOADS_IN_FLIGHT:
            oldest = self._in_flight.popleft()
            self._stream.make_compute_wait(oldest.event)
            oldest.device_tensor = None
        activation = OffloadedActivation(x.shape, x.dtype, x.requires_grad, self._acquire_buffer(x.nbytes), x.detach())
        self._stream.wait_for_compute()
        activation.event = self._stream.copy_tensors([(activation.get_host_view(), x.detach())])
        self._in_flight.append(activation)
        return activation

    def prefetch(self, activation: OffloadedActivation) -> None:
        """Starts the copy to the device, unless that has been started or the tensor is still there."""
        if activation.host_buffer is None:
            return
        if activation.device_tensor is None:
            activation.device_tensor = torch.empty(activation.shape, dtype=activation.dtype, device=self._device)
            self._stream.wait_for_compute()  # pending kernels may still use the memory of the new tensor
            activation.event = self._stream.copy_tensors([(activation.device_tensor, activation.get_host_view())])
        else:
            self._in_flight.remove(activation)
        self._free_buffers.append(activation.host_buffer)
        activation.host_buffer = None

    def restore(self, activation: OffloadedActivation) -> Tensor:
        """Returns a leaf tensor with the offloaded values. Call it once for each activation."""
        self.prefetch(activation)
        self._stream.make_compute_wait(activation.event)
        x = activation.device_tensor
        assert x is not None
        activation.device_tensor = None
        return x.requires_grad_(activation.requires_grad)

    def _acquire_buffer(self, byte_count: int) -> Tensor:
        """A free buffer that is too small is replaced, so there are never more than were in use at one time."""
        if self._free_buffers:
            buffer = self._free_buffers.pop()
            if len(buffer) >= byte_count:
                return buffer
        capacity = 1 << (byte_count - 1).bit_length()  # what PyTorch's pinned allocator reserves in any case
        return torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
