"""`check_static`: runs a module in eager PyTorch and reports violations of XLA's three static-graph rules."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fivefold.backends.xla.length_buckets import Buckets
from fivefold.tools.static_check.tracer import CodeLocation, OperatorTrace, OperatorTracer, StaticViolation
from fivefold.utils.errors import UserError

_ADVICE = {
    "branch": "a branch on a tensor's value. Compute both sides, and choose with torch.where",
    "shape": "a shape that depends on a tensor's values. Keep every element, and mask those that do not count",
    "host read": "a read by the host, which waits for the device. Return the tensor, and read it after the step",
}
_MAX_LISTED_COMPILATIONS = 8


class Compilation(NamedTuple):
    batch: int
    """The index of the first batch that needs this compilation."""
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of that batch's tensors."""
    location: CodeLocation | None
    """If an earlier batch had the same shapes, the first line at which the two operator traces differ."""


@dataclass(frozen=True)
class StaticReport:
    breaches: list[StaticViolation]
    causes: list[Compilation]
    batches: int
    buckets: Buckets | None
    """Lengths to pad to, if padding would reduce the number of distinct lengths."""

    @property
    def passed(self) -> bool:
        """No rule is broken, and only a new input shape causes a compilation."""
        return not self.breaches and not any(cause.location for cause in self.causes)

    @property
    def compilations(self) -> int:
        return len(self.causes)

    def __str__(self) -> str:
        lines = []
        for violation in self.breaches:
            lines.append(f"{violation.file}:{violation.line}: {violation.operation} is {_ADVICE[violation.rule]}.")
            lines.append(f"    {violation.code}")
        if not self.breaches:
            lines.append("No value-dependent branch, value-dependent shape or host read.")
        lines.append(f"Batches: {self.batches}. Compilations: {self.compilations}.")
        for batch_index, shapes, location in self.causes[:_MAX_LISTED_COMPILATIONS]:
            line = f"    batch {batch_index}: {', '.join(str(list(shape)) for shape in shapes)}"
            if location:
                line += f", as before, but the operations or their Python numbers differ from {location} on"
            lines.append(line)
        if self.compilations > _MAX_LISTED_COMPILATIONS:
            lines.append(f"    and {self.compilations - _MAX_LISTED_COMPILATIONS} more")
        if self.buckets:
            lines.append(
                f"Padding with fivefold.{self.buckets} would leave {len(self.buckets.lengths)} of the lengths."
            )
        return "\n".join(lines)


def check_static(model: Callable[..., Any], batches: Iterable[Any]) -> StaticReport:
    """Runs each batch forward and, where the result has a gradient, backward. Print the report to read it.

    A mapping is passed as keywords, a tuple or list as arguments, anything else as the one argument. A module's
    buffers and gradients, and PyTorch's random state, are left as they were.
    """
    if isinstance(batches, Tensor | Mapping):
        raise UserError("check_static takes several batches: put a single one in a list")
    tracer = OperatorTracer()
    compilations = []
    lengths = []
    program_hashes = set()
    first_traces: dict[object, OperatorTrace] = {}
    cuda_device_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with _preserve_buffers(model), torch.random.fork_rng(range(cuda_device_count)):
        for batch_index, batch in enumerate(batches):
            tensors = _collect_tensors(dict(batch) if isinstance(batch, Mapping) else batch)
            with _isolate_gradients(model.parameters() if isinstance(model, nn.Module) else ()):
                _trace_batch(tracer, model, batch)
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            lengths.append(next((shape[1] for shape in shapes if len(shape) > 1), 0))
            input_signature = shapes, tuple(tensor.dtype for tensor in tensors)
            program_hash = hash((input_signature, *(operator for operator, _ in tracer.trace)))
            if program_hash not in program_hashes:
                program_hashes.add(program_hash)
                first_trace = first_traces.setdefault(input_signature, tracer.trace)
                compilations.append(Compilation(batch_index, shapes, _find_first_difference(first_trace, tracer.trace)))
    if not lengths:
        raise UserError("check_static was given no batches")
    buckets = Buckets.choose(lengths)
    reduces_lengths = len(buckets.lengths) < len(set(lengths))
    violations = sorted(tracer.violations.values(), key=lambda violation: (violation.file, violation.line))
    return StaticReport(violations, compilations, len(lengths), buckets if reduces_lengths else None)


def _collect_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _trace_batch(tracer: OperatorTracer, model: Callable[..., Any], batch: Any) -> None:
    args: Any = ()
    kwargs: Any = {}
    if isinstance(batch, Mapping):
        kwargs = batch
    elif isinstance(batch, tuple | list):
        args = batch
    else:
        args = (batch,)
    with tracer.trace_calls(sys._getframe()):
        result = model(*args, **kwargs)
        outputs = _collect_tensors(getattr(result, "loss", result)) or _collect_tensors(result)
        outputs = [output for output in outputs if output.grad_fn]
        if outputs:
            # Given tensors instead of gradient edges, PyTorch would hide a custom backward's calls from the tracer.
            edges = [torch.autograd.graph.get_gradient_edge(output) for output in outputs]
            with _isolate_gradients(_find_leaf_tensors(edge.node for edge in edges)):
                torch.autograd.backward(edges, [torch.ones_like(output) for output in outputs])


def _find_leaf_tensors(root_nodes: Iterable[Any]) -> list[Tensor]:
    stack = list(root_nodes)
    visited = set(stack)
    while stack:
        next_nodes = {node for node, _ in stack.pop().next_functions if node is not None} - visited
        visited |= next_nodes
        stack += next_nodes
    return [node.variable for node in visited if hasattr(node, "variable")]


@contextmanager
def _isolate_gradients(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Set each `grad` to None, and restore it on exit. Accumulating into a gradient would trace other operators."""
    saved_gradients = [(leaf, leaf.grad) for leaf in leaves]
    for leaf, _ in saved_gradients:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in saved_gradients:
            leaf.grad = gradient


def _find_first_difference(first_trace: OperatorTrace, trace: OperatorTrace) -> CodeLocation | None:
    if trace is first_trace:
        return None
    entry_pairs = itertools.zip_longest(trace, first_trace, fillvalue=("", None))
    for (operator, location), (first_operator, first_location) in entry_pairs:
        if operator != first_operator and (location or first_location):
            return location or first_location
    return CodeLocation("the backward pass", 0)


@contextmanager
def _preserve_buffers(model: object) -> Iterator[None]:
    saved_buffers = []
    if isinstance(model, nn.Module):
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                saved_buffers.append((module, name, buffer, buffer.clone()))
    try:
        yield
    finally:
        for module, name, buffer, saved_values in saved_buffers:
            buffer.data.copy_(saved_values)
            setattr(module, name, buffer)
