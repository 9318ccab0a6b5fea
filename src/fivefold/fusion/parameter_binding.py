"""Runs a fused module, whose weights are on the meta device, on the parameters of another module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fivefold.distributed.module_sharding.module_state import get_module_state
from fivefold.kernels.gradient_sinks import GradientAccumulator
from fivefold.kernels.matmul_backend import set_matmul_backend
from fivefold.models.common.stacked_weight import StackedWeight

ParameterLookup = Callable[[StackedWeight], Sequence[Tensor]]
"""The parameters that make up a weight, in the order of its rows."""


def get_compute_dtype(parameter: Tensor) -> torch.dtype:
    device_type = parameter.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else parameter.dtype


def stack_parameters(weight: StackedWeight, sources: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Return `sources` as one matrix in `dtype`. They receive its gradient in fp32, without rounding to `dtype`."""
    stacked_view = borrow_weight(weight, sources, dtype)
    return _MergeSources.apply(weight, dtype, *sources) if stacked_view is None else stacked_view


def borrow_weight(weight: StackedWeight, sources: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
    if sources[0].dtype != dtype:
        return None
    return get_stacked_view(sources, weight.shape, weight.specs[0].is_transposed)


def get_stacked_view(sources: Sequence[Tensor], shape: tuple[int, ...], transposed: bool = False) -> Tensor | None:
    """Return the engine's view of `sources` as one matrix, whose gradient goes directly to its bucket; else None."""
    state = get_module_state(sources[0])
    return state.get_stacked_view(sources, shape, transposed) if state else None


def call_with_parameters(module: nn.Module, sources: ParameterLookup, dtype: torch.dtype, *arguments: Any) -> Tensor:
    return call_with_values(module, lambda weight: stack_parameters(weight, sources(weight), dtype), *arguments)


def call_with_values(module: nn.Module, get_value: Callable[[StackedWeight], Tensor], *arguments: Any) -> Tensor:
    values = {}
    for path, weight in module.named_modules():
        if isinstance(weight, StackedWeight):
            value = get_value(weight)
            values[f"{path}.value"] = value
            if backend := getattr(weight, "matmul_backend", None):
                set_matmul_backend(value, backend)
    with torch.autocast(next(iter(values.values())).device.type, enabled=False):
        return torch.func.functional_call(module, values, arguments, tie_weights=False)


def merge_sources(weight: StackedWeight, sources: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(sources) == 1:
        value = sources[0].detach().to(dtype)
    else:
        value = sources[0].new_empty(weight.shape, dtype=dtype)
        for rows, source in zip(value.split([source.shape[0] for source in sources]), sources, strict=True):
            rows.copy_(source)
    return (value.T if weight.specs[0].is_transposed else value.reshape(weight.shape)).detach()


def split_gradient(weight: StackedWeight, gradient: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Split the stacked `gradient` into one gradient per source. `shapes` are the sources' shapes."""
    flat_gradient = (gradient.T if weight.specs[0].is_transposed else gradient).flatten()
    chunks = flat_gradient.split([shape.numel() for shape in shapes])
    return [chunk.view(shape) for chunk, shape in zip(chunks, shapes, strict=True)]


class _MergeSources(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: StackedWeight, dtype: torch.dtype, *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        ctx.shapes = [source.shape for source in sources]
        value = merge_sources(weight, sources, dtype)
        ctx.accumulator = GradientAccumulator(value)
        return value

    @staticmethod
    def backward(ctx: Any, autograd_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient = ctx.accumulator.pop_gradient()
        if autograd_grad is not None:
            gradient = autograd_grad if gradient is None else gradient.add_(autograd_grad)
        if gradient is None:
            return (None,) * (2 + len(ctx.shapes))
        return None, None, *split_gradient(ctx.weight, gradient, ctx.shapes)
