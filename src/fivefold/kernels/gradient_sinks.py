"""Tensor attributes through which a caller directs a kernel's weight gradients and saved activations.

A weight may carry a `gradient_sink`. Its gradient then bypasses autograd: the kernel passes the sink a function that
writes it into an fp32 buffer, and the sink calls that now or, under a zero-bubble schedule, later.

An activation may carry a `recompute_function`. A kernel that needs the activation in the backward pass then saves the
function instead.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fivefold.kernels.matmul import accumulate_into

GradientWriter = Callable[[Tensor, bool], None]
"""Adds a gradient to a buffer. If the second argument is true the buffer is uninitialized, and must be overwritten."""


def set_gradient_sink(weight: Tensor, sink: Callable[[GradientWriter], None]) -> None:
    weight.gradient_sink = sink  # type: ignore[attr-defined]


class GradientAccumulator:
    """A gradient sink with a buffer of its own."""

    def __init__(self, weight: Tensor) -> None:
        self._shape = weight.shape
        self._device = weight.device
        self._grad_buffer: Tensor | None = None
        set_gradient_sink(weight, self._accumulate)

    def _accumulate(self, write: GradientWriter) -> None:
        overwrite = self._grad_buffer is None
        if self._grad_buffer is None:
            self._grad_buffer = torch.empty(self._shape, dtype=torch.float32, device=self._device)
        write(self._grad_buffer, overwrite)

    def pop_gradient(self) -> Tensor | None:
        """The gradient accumulated since the last call, or None."""
        gradient = self._grad_buffer
        self._grad_buffer = None
        return gradient


def _make_gradient_writer(gradient: Tensor) -> GradientWriter:
    return lambda grad_buffer, overwrite: accumulate_into(grad_buffer, gradient, overwrite)


def accumulate_weight_grad(weight: Tensor | None, gradient: GradientWriter | Tensor | None) -> Tensor | None:
    """Returns what a `backward` should return for `weight`."""
    if weight is None or gradient is None or not weight.requires_grad:
        return None
    write = _make_gradient_writer(gradient) if isinstance(gradient, Tensor) else gradient
    if sink := getattr(weight, "gradient_sink", None):
        sink(write)
        return None
    buffer = torch.empty_like(weight, dtype=torch.float32)
    write(buffer, True)
    return buffer.to(weight.dtype)


def accumulate_row_sum_grad(weight: Tensor | None, row_sums: Tensor | None) -> Tensor | None:
    """`accumulate_weight_grad`, for a vector whose gradient a kernel left as partial sums, [any count, len(weight)]."""
    if row_sums is None:
        return None

    def write(grad_buffer: Tensor, overwrite: bool) -> None:
        if row_sums.shape[0] == 1:
            accumulate_into(grad_buffer, row_sums[0], overwrite)
        elif overwrite and row_sums.dtype == grad_buffer.dtype:
            torch.sum(row_sums, 0, out=grad_buffer)
        else:
            accumulate_into(grad_buffer, row_sums.sum(0), overwrite)

    return accumulate_weight_grad(weight, write)


def set_recompute_function(activation: Tensor, recompute: Callable[[], Tensor]) -> None:
    activation.recompute_function = recompute  # type: ignore[attr-defined]


def get_recompute_function(activation: Tensor) -> Callable[[], Tensor] | None:
    return getattr(activation, "recompute_function", None)
