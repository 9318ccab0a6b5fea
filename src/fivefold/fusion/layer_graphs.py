"""Replays a fused model's layers as two CUDA graphs, forward and backward, inside the user's own autograd graph.

The backward graph writes the weight gradients to fp32 buffers, from which they are passed to autograd or to the
engine's buckets. That costs an extra pass over them, so only micro-batches that are bound by launch overhead are
captured.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fivefold.distributed import graph_cache
from fivefold.distributed.graph_cache import GraphCache
from fivefold.distributed.graph_segments import CudaGraphPool, SegmentedGraph
from fivefold.fusion import parameter_binding
from fivefold.kernels.attention import has_flash_kernel
from fivefold.kernels.compilation import should_compile
from fivefold.kernels.gradient_sinks import GradientWriter, accumulate_weight_grad, set_gradient_sink
from fivefold.kernels.uploads import StaticUploads
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.stacked_weight import StackedWeight, collect_weights

_MAX_LAYER_SECONDS = 1e-3
_RESERVED_BYTES_PER_PARAMETER = 16
"""Covers the fp32 gradient buffers, and the gradients and Adam moments that the user's loop may allocate later."""
_OUTPUT_TOLERANCE = 1e-5


class _Binding(NamedTuple):
    weight: StackedWeight
    sources: Sequence[Tensor]
    stacked_view: Tensor | None
    """The engine's stacked matrix, whose gradient is accumulated into its bucket."""

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.sources if self.stacked_view is None else [self.stacked_view]


class _LayersGraph:
    def __init__(self, pool: CudaGraphPool, x: Tensor, byte_count: int) -> None:
        self.forward = SegmentedGraph(pool)
        self.backward = SegmentedGraph(pool)
        self.uploads = StaticUploads(byte_count, x.device)
        self.is_verified = False


class LayerGraphs:
    def __init__(self, layers: nn.ModuleList, model: Architecture, uses_fp8: bool = False) -> None:
        self._layers = layers
        self._weights = collect_weights(layers)
        self._model = model
        self._uses_fp8 = uses_fp8
        self._cache: GraphCache[_LayersGraph] | None = None
        self._parameter_signature: Hashable = None
        self._gradients: dict[StackedWeight, Tensor] = {}
        self._io_buffers: dict[torch.Size, tuple[Tensor, Tensor]] = {}
        """For each shape, the buffers that both graphs read their input from and write their result to."""
        self._last_forward_inputs: object = None
        """The inputs of the forward pass whose activations are in the graph memory pool."""
        self.replay_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has different parameters, so it starts without graphs."""
        return LayerGraphs, (self._layers, self._model, self._uses_fp8)

    def run(
        self, x: Tensor, inputs: ModelInputs, sources: parameter_binding.ParameterLookup, dtype: torch.dtype
    ) -> Tensor | None:
        """Replay the layers of a model in training mode. Return None if they must run uncaptured."""
        if (self._cache and self._cache.is_disabled) or not self._can_capture(x, inputs, dtype):
            return None
        bindings = [self._bind_weight(weight, sources(weight), dtype) for weight in self._weights]
        tensors = [tensor for binding in bindings for tensor in binding.tensors]
        parameter_signature = (dtype, *[(tensor.data_ptr(), tensor.dtype, tensor.requires_grad) for tensor in tensors])
        if self._cache is None or parameter_signature != self._parameter_signature:
            self._cache = GraphCache(x.device)
            self._parameter_signature = parameter_signature
            self._gradients = {}
        cache = self._cache
        signature = (inputs.get_layer_signature(self._model), inputs.seed is None, inputs.recompute_policy)
        cache.count_signature(signature)
        graph = cache.graphs.get(signature)
        if graph is None:
            parameter_count = sum(tensor.numel() for tensor in tensors if tensor.requires_grad)
            reserved_byte_count = _RESERVED_BYTES_PER_PARAMETER * parameter_count
            if cache.should_capture(signature, graph_cache.MAX_GRAPH_COUNT, reserved_byte_count):
                cache.capture(signature, partial(self._capture_graph, x, inputs, bindings, dtype))
        elif not graph.is_verified:
            self._verify_graph(graph, x, inputs, bindings, dtype)
        if cache.is_disabled:
            self._gradients = {}
            return None
        if graph is None or not graph.is_verified:
            return None
        self.replay_count += 1
        return _GraphReplay.apply(self, graph, inputs, bindings, self._gradients, x, *tensors)

    def _can_capture(self, x: Tensor, inputs: ModelInputs, dtype: torch.dtype) -> bool:
        if not (torch.is_grad_enabled() and has_flash_kernel(x.device, dtype, self._model.head_dim)):
            return False
        if graph_cache.estimate_layer_seconds(self._model, inputs.shape) > _MAX_LAYER_SECONDS:
            return False
        if self._model.moe and not should_compile(x):
            return False
        if x.is_cuda and (x.device.index != torch.cuda.current_device() or torch.cuda.is_current_stream_capturing()):
            return False
        # Activation checkpointing and offloading see saved tensors through these hooks.
        return torch._C._autograd._top_saved_tensors_default_hooks(True) is None

    @staticmethod
    def _bind_weight(weight: StackedWeight, sources: Sequence[Tensor], dtype: torch.dtype) -> _Binding:
        return _Binding(weight, sources, parameter_binding.borrow_weight(weight, sources, dtype))

    def _get_io_buffers(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape not in self._io_buffers:
            self._io_buffers[x.shape] = (x.new_zeros(x.shape), x.new_zeros(x.shape))
        return self._io_buffers[x.shape]

    def _run_forward(
        self, x: Tensor, inputs: ModelInputs, bindings: Sequence[_Binding], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Run the layers on detached copies of `x` and the weights. Return the detached `x` and the output."""
        values = {}
        for weight, sources, stacked_view in bindings:
            with torch.no_grad():
                if stacked_view is None:
                    value = parameter_binding.merge_sources(weight, sources, dtype)
                else:
                    value = stacked_view.detach()
            if weight in self._gradients:
                set_gradient_sink(value.requires_grad_(), partial(_overwrite_gradient, self._gradients[weight]))
            values[weight] = value
        leaf = x.detach().requires_grad_()
        output = leaf
        for layer in self._layers:
            output = parameter_binding.call_with_values(layer, values.__getitem__, output, inputs)
        return leaf, output

    @staticmethod
    def _run_backward(leaf: Tensor, output: Tensor, grad_output: Tensor) -> Tensor:
        # This runs within the user's forward pass, where autocast may be enabled.
        with torch.autograd.set_multithreading_enabled(False), torch.autocast(leaf.device.type, enabled=False):
            output.backward(grad_output)
        assert leaf.grad is not None
        return leaf.grad

    def _capture_graph(
        self, x: Tensor, inputs: ModelInputs, bindings: Sequence[_Binding], dtype: torch.dtype, pool: CudaGraphPool
    ) -> _LayersGraph:
        for weight, sources, _ in bindings:
            if weight not in self._gradients and any(source.requires_grad for source in sources):
                self._gradients[weight] = x.new_empty(weight.shape, dtype=torch.float32)
        input_buffer, output_buffer = self._get_io_buffers(x)
        # Capture can neither compile nor check a kernel, and the user may not have run a backward pass yet.
        self._run_backward(*self._run_forward(x, inputs, bindings, dtype), x.detach())
        graph = _LayersGraph(pool, x, inputs.uploaded_byte_count)
        static_inputs = inputs.make_static(graph.uploads, 0)
        with graph.forward.capture():
            # input_buffer also receives grad_output, which must not overwrite a saved tensor.
            leaf, output = self._run_forward(input_buffer.clone(), static_inputs, bindings, dtype)
            output_buffer.copy_(output.detach())
        with graph.backward.capture():
            output_buffer.copy_(self._run_backward(leaf, output, input_buffer))
        return graph

    def replay_forward(self, graph: _LayersGraph, x: Tensor, inputs: ModelInputs) -> Tensor:
        input_buffer, output_buffer = self._get_io_buffers(x)
        input_buffer.copy_(x.detach())
        graph.uploads.fill([inputs])
        graph.forward.replay()
        self._last_forward_inputs = inputs
        return output_buffer.clone()

    def replay_backward(self, graph: _LayersGraph, x: Tensor, inputs: ModelInputs, grad_output: Tensor) -> Tensor:
        if self._last_forward_inputs is not inputs:  # another forward or backward pass has overwritten the activations
            self.replay_forward(graph, x, inputs)
        self._last_forward_inputs = None
        input_buffer, output_buffer = self._get_io_buffers(x)
        input_buffer.copy_(grad_output)
        graph.backward.replay()
        return output_buffer.clone()

    def _verify_graph(
        self, graph: _LayersGraph, x: Tensor, inputs: ModelInputs, bindings: Sequence[_Binding], dtype: torch.dtype
    ) -> None:
        """Compare a replay with the uncaptured layers, using `x` as the output gradient."""
        assert self._cache is not None
        x = x.detach()

        def sample_gradients(grad_input: Tensor) -> list[Tensor]:
            return [
                graph_cache.sample_elements([tensor.flatten()]) for tensor in (grad_input, *self._gradients.values())
            ]

        leaf, output = self._run_forward(x, inputs, bindings, dtype)
        expected_output = output.detach()
        expected = sample_gradients(self._run_backward(leaf, output, x))
        if not all(sample.isfinite().all() for sample in expected):
            return
        for gradient in self._gradients.values():
            gradient.fill_(math.nan)
        output_error = (self.replay_forward(graph, x, inputs) - expected_output).norm() / expected_output.norm()
        actual = sample_gradients(self.replay_backward(graph, x, inputs, x))
        index = graph_cache.find_different_sample(actual, expected, graph_cache.get_gradient_tolerance(self._uses_fp8))
        if output_error <= _OUTPUT_TOLERANCE and index is None:
            graph.is_verified = True
        else:
            result = "the output" if index is None else f"gradient {index}"
            self._cache.disable(f"the first replay differs from the uncaptured layers in {result}")


def _overwrite_gradient(buffer: Tensor, write: GradientWriter) -> None:
    """Overwriting `buffer` is correct because a layer uses each of its weights once."""
    write(buffer, True)


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        graphs: LayerGraphs,
        graph: _LayersGraph,
        inputs: ModelInputs,
        bindings: Sequence[_Binding],
        gradients: dict[StackedWeight, Tensor],
        x: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.arguments = (graphs, graph, inputs, bindings, gradients)
        ctx.save_for_backward(x, *tensors)  # so that autograd rejects weights modified before the backward pass
        return graphs.replay_forward(graph, x, inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        graphs, graph, inputs, bindings, gradients = ctx.arguments
        results = [graphs.replay_backward(graph, ctx.saved_tensors[0], inputs, grad_output)]
        for binding in bindings:
            gradient = gradients.get(binding.weight)
            if gradient is None:
                results += [None] * len(binding.tensors)
            elif binding.stacked_view is not None:
                results.append(accumulate_weight_grad(binding.stacked_view, gradient))
            else:
                shapes = [source.shape for source in binding.sources]
                results += parameter_binding.split_gradient(binding.weight, gradient.clone(), shapes)
        return (None,) * 5 + tuple(results)
