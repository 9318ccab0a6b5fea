"""Calls Inductor's code without Dynamo's guards and AOTAutograd's wrappers, which take longer than a small kernel.

A fused function depends on its arguments alone. So once `torch.compile` has chosen a graph for one signature (every
tensor's dtype, device, shape, strides and offset, and every other argument's value), it would choose it again. The
first call records that graph and where its inputs and outputs go, and later calls run it directly.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_SIGNATURE_COUNT = 4096
_recording_lock = threading.RLock()


class _GraphCall(NamedTuple):
    graph: Callable[[list[Any]], Sequence[Any]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class _DirectCall(NamedTuple):
    graph: Callable[[list[Any]], Sequence[Any]]
    input_indices: list[int]
    """Into the call's arguments followed by `constants`."""
    constants: tuple[Any, ...]
    """The sizes that a graph with dynamic shapes takes as inputs."""
    result_indices: list[int | None]
    """Into the graph's outputs followed by the call's arguments. None stands for a result of None."""
    returns_tuple: bool

    def run(self, arguments: tuple[Any, ...]) -> Any:
        sources = arguments + self.constants
        outputs = self.graph([sources[index] for index in self.input_indices])
        output_count = len(outputs)
        results: list[Any] = []
        for index in self.result_indices:
            if index is None:
                results.append(None)
            elif index < output_count:
                results.append(outputs[index])
            else:
                results.append(arguments[index - output_count].detach())
        return tuple(results) if self.returns_tuple else results[0]


class DirectCallCache:
    def __init__(self, function: Callable[..., Any], dynamic: bool | None, options: dict[str, Any]) -> None:
        self._function = function
        self._dynamic = dynamic
        self._options = options
        self._direct_calls: dict[tuple[Any, ...], _DirectCall | None] = {}

    def call(self, arguments: tuple[Any, ...]) -> Any:
        signature = tuple(
            [
                (value.dtype, value.get_device(), value.shape, value.stride(), value.storage_offset())
                if isinstance(value, Tensor)
                else value
                for value in arguments
            ]
        )
        if direct_call := self._direct_calls.get(signature):
            return direct_call.run(arguments)

        # Dynamo specialises on whether a tensor is a parameter, is a view or requires a gradient.
        detached = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        with _record_graph_calls() as graph_calls:
            result = self._call_dynamo(detached)
        if len(graph_calls) == 1:
            if len(self._direct_calls) >= _MAX_SIGNATURE_COUNT:
                self._direct_calls.clear()
            self._direct_calls[signature] = _make_direct_call(graph_calls[0], detached, result)
        return result

    def _call_dynamo(self, arguments: list[Any]) -> Any:
        from torch._dynamo import config as dynamo_config
        from torch.fx.experimental import _config as shape_config

        with (
            dynamo_config.patch(recompile_limit=64, specialize_float=True),
            # Two sizes that happen to be equal at the first call are not assumed to stay so.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch.no_grad(),
        ):
            return self._dynamo_function(*arguments)

    @functools.cached_property
    def _dynamo_function(self) -> Callable[..., Any]:
        return torch.compile(self._function, dynamic=self._dynamic, options=self._options)


@contextmanager
def _record_graph_calls() -> Iterator[list[_GraphCall]]:
    """Inductor has no hook for this that also sees the graphs it loads from its cache."""
    from torch._inductor.output_code import CompiledFxGraph

    graph_calls: list[_GraphCall] = []
    thread = threading.current_thread()

    def call_and_record(graph: Any, inputs: Sequence[Any]) -> Any:
        recorded_inputs = tuple(inputs)  # the graph empties the list
        outputs = call_graph(graph, inputs)
        if threading.current_thread() is thread:
            graph_calls.append(_GraphCall(graph.current_callable, recorded_inputs, tuple(outputs)))
        return outputs

    with _recording_lock:
        call_graph = CompiledFxGraph.__call__
        CompiledFxGraph.__call__ = call_and_record  # type: ignore[method-assign, assignment]
        try:
            yield graph_calls
        finally:
            CompiledFxGraph.__call__ = call_graph  # type: ignore[method-assign]


def _make_direct_call(graph_call: _GraphCall, arguments: list[Any], result: Any) -> _DirectCall | None:
    """None if the wrappers did any work: a tensor came from, or went to, somewhere else."""
    argument_indices = {id(value): index for index, value in enumerate(arguments) if isinstance(value, Tensor)}
    input_indices = []
    constants: list[Any] = []
    for value in graph_call.inputs:
        if id(value) in argument_indices:
            input_indices.append(argument_indices[id(value)])
        elif isinstance(value, int):
            input_indices.append(len(arguments) + len(constants))
            constants.append(value)
        else:
            return None

    candidates = [*graph_call.outputs, *arguments]
    candidate_indices = {id(value): index for index, value in enumerate(candidates) if isinstance(value, Tensor)}
    returns_tuple = isinstance(result, tuple)
    results = result if returns_tuple else (result,)
    result_ids = {id(value) for value in results if value is not None}
    output_ids = {id(value) for value in graph_call.outputs if isinstance(value, Tensor)}
    if not output_ids <= result_ids <= candidate_indices.keys():
        return None
    result_indices = [candidate_indices.get(id(value)) for value in results]
    return _DirectCall(graph_call.graph, input_indices, tuple(constants), result_indices, returns_tuple)
