"""Replays a step's forward and backward passes as CUDA graphs, which takes Python out of them.

A graph serves the steps whose micro-batches have one signature. It is captured after such a step has run normally
for the second time. The third runs both ways, and the graph is used from then on only if the results agree.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fivefold.distributed import graph_cache
from fivefold.distributed.graph_cache import GraphCache
from fivefold.distributed.graph_segments import CudaGraphPool, SegmentedGraph
from fivefold.distributed.zero import ShardedState
from fivefold.kernels.uploads import StaticUploads
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.inputs import ModelInputs

StepFunction = Callable[[Sequence[ModelInputs], float | Tensor], Tensor]
"""Called with (micro_batches, scale). Stores the gradient of `scale * loss`. Returns [loss, log Z, squared norm]."""

_MAX_LAYER_PASSES = 4096
"""Layers x micro-batches in one graph: about 150,000 kernels."""
_HOST_BOUND_SECONDS = 2e-3
"""GPU time per layer and micro-batch. Above it, the speedup is too small to justify capturing many graphs."""
_LOSS_TOLERANCE = 1e-5


class _Fingerprint(NamedTuple):
    sums: Tensor
    gradient_samples: list[Tensor]


class _StepGraph:
    def __init__(self, pool: CudaGraphPool, byte_count: int, result: Tensor) -> None:
        self.segments = SegmentedGraph(pool)
        self.uploads = StaticUploads(byte_count, result.device)
        self.result = torch.empty_like(result)
        self.is_verified = False

    def replay(self, micro_batches: Sequence[ModelInputs]) -> Tensor:
        self.uploads.fill(micro_batches)
        self.segments.replay()
        return self.result


class StepGraphs:
    def __init__(
        self, step: StepFunction, state: ShardedState, architecture: Architecture, gradient_tolerance: float
    ) -> None:
        self._step = step
        self._state = state
        self._architecture = architecture
        self._gradient_tolerance = gradient_tolerance
        self._cache: GraphCache[_StepGraph] = GraphCache(state.device)
        self._suspension_count = 0
        self._expected: _Fingerprint | None = None
        self.needs_repeat = False
        """After `run`: all ranks must run this step again, unchanged, if it is true on any."""
        self.replay_count = 0

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Disable replay within the context, for callers that observe the model's Python calls."""
        self._suspension_count += 1
        try:
            yield
        finally:
            self._suspension_count -= 1

    def run(self, micro_batches: Sequence[ModelInputs], is_repeat: bool, can_use_graph: bool = True) -> Tensor:
        self.needs_repeat = False
        run_uncaptured = partial(self._step, micro_batches, micro_batches[0].label_scale)
        if self._cache.is_disabled:
            return run_uncaptured()
        signature = tuple(inputs.get_signature(self._architecture) for inputs in micro_batches)
        if not is_repeat:
            self._cache.count_signature(signature)
        if self._suspension_count or not can_use_graph:
            return run_uncaptured()

        graph = self._cache.graphs.get(signature)
        if graph and graph.is_verified:
            self.replay_count += 1
            return graph.replay(micro_batches)
        if graph and self._expected:
            return self._verify_graph(graph, micro_batches)
        result = run_uncaptured()
        if is_repeat:
            return result
        if graph and result.isfinite().all():
            self._expected = self._take_fingerprint(result)
            self.needs_repeat = True
        elif not graph and self._cache.should_capture(signature, self._get_max_graph_count(micro_batches)):
            self._state.wait_for_parameters()
            if not self._cache.capture(signature, partial(self._capture, micro_batches, result)):
                self._state.abort_step()
        return result

    def _get_max_graph_count(self, micro_batches: Sequence[ModelInputs]) -> int:
        layout = self._state.mesh.layout
        if len(micro_batches) * self._architecture.num_layers // layout.pp > _MAX_LAYER_PASSES:
            return 0
        layer_seconds = graph_cache.estimate_layer_seconds(self._architecture, micro_batches[0].shape) / layout.tp
        return graph_cache.MAX_GRAPH_COUNT if layer_seconds < _HOST_BOUND_SECONDS else 2

    def _capture(self, micro_batches: Sequence[ModelInputs], result: Tensor, pool: CudaGraphPool) -> _StepGraph:
        """Changes no tensor, so the gradients of the step that has just run stay as they are."""
        byte_count = sum(inputs.uploaded_byte_count for inputs in micro_batches) + StaticUploads.ALIGNMENT
        graph = _StepGraph(pool, byte_count, result)
        static_batches = [inputs.make_static(graph.uploads, index) for index, inputs in enumerate(micro_batches)]
        scale = static_batches[0].upload(lambda inputs: np.array(inputs.label_scale, np.float32))
        with graph.segments.capture():
            graph.result.copy_(self._step(static_batches, scale))
        return graph

    def _verify_graph(self, graph: _StepGraph, micro_batches: Sequence[ModelInputs]) -> Tensor:
        expected = self._expected
        assert expected is not None
        self._expected = None
        for bucket in self._state.trainable_buckets:
            bucket.gradient.fill_(math.nan)
        result = graph.replay(micro_batches).clone()
        if mismatch := self._find_mismatch(self._take_fingerprint(result), expected):
            self._cache.disable(f"the first replay differs from the uncaptured step in {mismatch}")
            self.needs_repeat = True
        else:
            graph.is_verified = True
        return result

    def _take_fingerprint(self, sums: Tensor) -> _Fingerprint:
        gradients_by_bucket = [
            [bucket.gradient[local_slice.span] for local_slice in bucket.local_slices if not local_slice.spec.is_frozen]
            for bucket in self._state.trainable_buckets
        ]
        with self._state.mesh.world.wait_context:
            return _Fingerprint(
                sums.cpu(), [graph_cache.sample_elements(group) for group in gradients_by_bucket if group]
            )

    def _find_mismatch(self, actual: _Fingerprint, expected: _Fingerprint) -> str | None:
        if not torch.allclose(actual.sums[:2], expected.sums[:2], rtol=_LOSS_TOLERANCE, atol=0):
            return f"the summed loss: {float(actual.sums[0]):.8g} against {float(expected.sums[0]):.8g}"
        if not torch.allclose(actual.sums[2], expected.sums[2], rtol=self._gradient_tolerance, atol=0):
            return f"the squared gradient norm: {float(actual.sums[2]):.6g} against {float(expected.sums[2]):.6g}"
        samples = (actual.gradient_samples, expected.gradient_samples)
        index = graph_cache.find_different_sample(*samples, self._gradient_tolerance)
        return None if index is None else f"the gradient of bucket {index}"
