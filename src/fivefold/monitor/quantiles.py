"""`QuantileMonitor`: quantiles of the input, output and output gradient of each module of any model."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from fivefold.monitor.distributions import DistributionTracker, QuantileSummary, Transforms
from fivefold.monitor.method_hooks import intercept_method
from fivefold.utils.errors import UserError


class QuantileMonitor:
    """Inside `with`, sketches each module's input, its output, and the gradient of that output.

    `modules` are glob patterns over the names of `named_modules()`. `transforms` are "abs", "square", "rms" (over the
    last axis) or functions from a tensor to a tensor; each adds keys such as "output_rms" to the results.

    In a distributed job, using the monitor is collective over `group`, and the results cover the values of all its
    ranks. With `group=None`, each rank reports only its local values.
    """

    def __init__(
        self,
        model: nn.Module,
        quantiles: Iterable[float] = (0.01, 0.5, 0.99),
        transforms: Transforms = (),
        modules: str | Iterable[str] = "*",
        gradients: bool = True,
        group: dist.ProcessGroup | Literal["world"] | None = "world",
    ) -> None:
        self._distributions = DistributionTracker(quantiles, transforms)
        self._records_gradients = gradients
        self._group = group
        self._modules = _select_modules(model, [modules] if isinstance(modules, str) else modules)
        self._interceptors: ExitStack | None = None
        self._summary: QuantileSummary = {}
        self._leaf_hooks: dict[str, RemovableHandle] = {}
        self._module_tracker = ModuleTracker()

    def __enter__(self) -> Self:
        """Re-entering after an exit accumulates into the same sketches."""
        if self._interceptors is not None:
            raise UserError("this QuantileMonitor is already open")
        self._interceptors = ExitStack()
        interceptor = torch.compiler.disable(self._intercept_forward)
        for name, module in self._modules.items():
            self._interceptors.enter_context(intercept_method(module, "forward", partial(interceptor, name)))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        assert self._interceptors is not None
        self._interceptors.close()
        self._interceptors = None
        while self._leaf_hooks:
            self._leaf_hooks.popitem()[1].remove()
        # Merging here makes results() non-collective. After an error, the other ranks may never reach the collective.
        self._summary = self._distributions.summarize(None if error else self._get_process_group())

    def results(self) -> dict[str, dict[str, dict[float, float]]]:
        """{module: {"input" | "output" | "gradient": {quantile: value}}}, of finite values. The root module is ""."""
        return {
            name: {kind: quantiles for kind, (quantiles, _) in entries.items()}
            for name, entries in self._get_summary().items()
        }

    def non_finite(self) -> dict[str, dict[str, int]]:
        """{module: {"input" | "output" | "gradient": number of NaN or infinite values}}"""
        return {
            name: {kind: non_finite_count for kind, (_, non_finite_count) in entries.items()}
            for name, entries in self._get_summary().items()
        }

    def reset(self) -> None:
        self._distributions.sketches.clear()
        self._summary = {}

    def _get_process_group(self) -> dist.ProcessGroup | None:
        if isinstance(self._group, str):
            return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        return self._group

    def _get_summary(self) -> QuantileSummary:
        return self._summary if self._interceptors is None else self._distributions.summarize(self._get_process_group())

    def _intercept_forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A forward pass inside a backward pass is recomputation. Its outputs may be the only ones that get gradients.
        is_recomputation = self._module_tracker.is_bw
        inputs = list(_iterate_tensors([args, kwargs]))
        if not is_recomputation and (primary_input := _select_primary_tensor(inputs)) is not None:
            self._record_tensor(name, "input", primary_input)
        result = forward(*args, **kwargs)
        output = _select_primary_tensor(_iterate_tensors(result))
        if output is not None:
            if not is_recomputation:
                self._record_tensor(name, "output", output)
            if self._records_gradients and output.requires_grad and torch.is_grad_enabled():
                self._register_gradient_hook(name, output, inputs)
        return result

    def _register_gradient_hook(self, name: str, output: Tensor, inputs: list[Tensor]) -> None:
        # A view loses its hooks when it is modified in place, as a Linear's output is by ReLU(inplace=True).
        # So the hook goes on the base, if the view covers all of it and it is not one of the module's inputs.
        base = output._base
        shape = output.shape
        hooked_tensor = output
        if base is not None and base.grad_fn:
            covers_base = base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
            if covers_base and not any(base is x or base is x._base for x in inputs):
                hooked_tensor = base

        def record_gradient(gradient: Tensor | None) -> None:
            if self._interceptors is not None and gradient is not None:
                self._record_tensor(name, "gradient", gradient if gradient.shape == shape else gradient.reshape(shape))

        handle = hooked_tensor.register_hook(record_gradient)
        if hooked_tensor.is_leaf:  # a parameter outlives the graph, and so would its hooks
            if name in self._leaf_hooks:
                self._leaf_hooks[name].remove()
            self._leaf_hooks[name] = handle

    @torch.no_grad()
    def _record_tensor(self, name: str, kind: str, x: Tensor) -> None:
        for local_tensor in _get_local_tensors(x.detach()):
            self._distributions.add(name, kind, local_tensor)


def _select_modules(model: nn.Module, patterns: Iterable[str]) -> dict[str, nn.Module]:
    all_modules = dict(model.named_modules())
    selected_names = set()
    for pattern in patterns:
        matching_names = [name for name in all_modules if fnmatch.fnmatchcase(name, pattern)]
        if not matching_names:
            raise UserError(f"'{pattern}' matches no module; their names are like '{list(all_modules)[-1]}'")
        selected_names.update(matching_names)
    return {name: module for name, module in all_modules.items() if name in selected_names}


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and not (value.is_complex() or value.is_meta or value.is_quantized):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(item)


def _select_primary_tensor(tensors: Iterable[Tensor]) -> Tensor | None:
    """Returns the first tensor, preferring non-scalars and then floating-point dtypes.

    Pooling all tensors instead would let the values of a mask dominate the quantiles.
    """
    return min(tensors, key=lambda x: (x.dim() == 0, not x.is_floating_point()), default=None)


def _get_local_tensors(x: Tensor) -> Iterable[Tensor]:
    """Converts `x` to dense tensors. For a DTensor, returns the local shard on only one of its replicas."""
    if x.is_nested:
        return x.unbind()
    if x.layout != torch.strided:
        return [x.to_dense()]
    if type(x) is Tensor or not dist.is_available():
        return [x]
    from torch.distributed.tensor import DTensor, Replicate

    if not isinstance(x, DTensor):
        return [x]
    reduced_placements = [Replicate() if placement.is_partial() else placement for placement in x.placements]
    x = x.redistribute(placements=reduced_placements)
    mesh_axes = zip(x.placements, x.device_mesh.get_coordinate() or (), strict=True)
    is_duplicate = any(placement.is_replicate() and index for placement, index in mesh_axes)
    return [] if is_duplicate else [x.to_local()]
