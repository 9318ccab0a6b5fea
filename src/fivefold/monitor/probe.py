"""`SignalProbe`: measures instability signals on a `TorchBackend`, for the global tensors under any layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fivefold.backends.torch_backend import TorchBackend
from fivefold.distributed.collectives import all_gather_tensor, all_reduce_sum, start_all_reduce
from fivefold.distributed.tensor_parallel import get_sequence_parallel_slice
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.linear import apply_linear
from fivefold.models.common.inputs import Batch, ModelInputs
from fivefold.models.common.moe import MixtureOfExperts
from fivefold.models.common.stacked_weight import StackedWeight
from fivefold.models.transformer import TransformerBlock
from fivefold.monitor.attention_statistics import compute_attention_statistics
from fivefold.monitor.distributions import DistributionTracker, Transforms
from fivefold.monitor.method_hooks import intercept_method
from fivefold.monitor.tensor_norms import TensorNormCollector, format_quantile_signal

Signals = dict[str, Any]
"""By layer: `attention_logit`, `attention_entropy`, `expert_load`. By tensor: `grad_rms` (before clipping),
`update_rms` (the change in the weights), `param_rms`. By module: `quantiles`. Unmeasured signals are omitted."""


class SignalProbe:
    """Sampling is collective, and returns the same signals on every rank. Unsampled steps have no overhead.

    With `quantiles`, it also sketches the input, output and output gradient of each layer, its attention and its MLP.
    """

    def __init__(self, engine: TorchBackend, quantiles: Iterable[float] = (), transforms: Transforms = ()) -> None:
        self.engine = engine
        self._distributions = DistributionTracker(quantiles, transforms)

    @contextmanager
    def sample_step(self) -> Iterator[Signals]:
        """Instruments the step, or partial step, that runs inside the block. The yielded dict is filled on exit."""
        signals: Signals = {}
        with _StepSample(self.engine, self._distributions) as sample:
            yield signals
        signals |= sample.collect_signals()

    def measure_unsampled_step(self, batches: Sequence[Batch]) -> Signals:
        """Runs one forward pass without dropout. Call it between an unsampled step's backward pass and its update."""
        with _StepSample(self.engine, self._distributions) as sample:
            self.engine.evaluate_loss(batches)
        sample.has_gradients = True
        return sample.collect_signals()


class _StepSample(TensorNormCollector):
    def __init__(self, engine: TorchBackend, distributions: DistributionTracker) -> None:
        super().__init__(engine)
        self.engine = engine
        self.mesh = engine.mesh
        self.model = engine.model
        self.distributions = distributions
        layer_name_template = self.model.architecture.module_names.layer
        self.layer_names = [layer_name_template.format(index) for index in range(len(self.model.layers))]
        self.layer_index: int | None = None
        """The index of the running layer; None during its recomputation."""
        self._reset_statistics()

    def _reset_statistics(self) -> None:
        architecture = self.model.architecture
        num_experts = architecture.moe.num_experts if architecture.moe else 0
        make_zeros = partial(torch.zeros, dtype=torch.float64, device=self.engine.state.device)
        self.max_logits = make_zeros(architecture.num_layers) - math.inf
        self.entropy_totals = make_zeros(architecture.num_layers, 2)  # [layer, entropy sum | row count]
        self.expert_counts = make_zeros(architecture.num_layers, num_experts)
        self.visited_layers: set[tuple[int, ModelInputs]] = set()
        self.distributions.sketches.clear()
        self.loss_scale = self.engine.loss_scaler.scale

    def __enter__(self) -> "_StepSample":
        if self.engine.graphs:
            self.enter_context(self.engine.graphs.suspend())
        self.enter_context(intercept_method(self.engine.pipeline, "run", self._intercept_pipeline_run))
        self.enter_context(intercept_method(self.model.parallel_hooks, "compute_attention", self._intercept_attention))
        for index, layer in enumerate(self.model.layers):
            assert isinstance(layer, TransformerBlock)
            self.enter_context(intercept_method(layer, "forward", partial(self._intercept_layer, index)))
            if self.model.architecture.get_layer_blocks(index).layer:
                continue
            if isinstance(layer.mlp, MixtureOfExperts):
                self.enter_context(intercept_method(layer.mlp, "forward", partial(self._intercept_experts, layer.mlp)))
            if not self.distributions.quantile_levels:
                continue
            for name, sublayer, bias in self._list_sublayers(index, layer):
                self.enter_context(intercept_method(sublayer, "forward", partial(self._intercept_sublayer, name, bias)))
        return super().__enter__()

    def _list_sublayers(
        self, index: int, layer: TransformerBlock
    ) -> list[tuple[str, torch.nn.Module, StackedWeight | None]]:
        """Returns the (name, module, output bias) of the layer's attention and of its MLP."""
        module_names = self.model.architecture.module_names
        layer_name = self.layer_names[index]
        attention_name = module_names.out.partition(".")[0]
        mlp_weight_name = module_names.router if isinstance(layer.mlp, MixtureOfExperts) else module_names.down
        mlp_name = mlp_weight_name.partition(".")[0]
        if mlp_name == "output":  # BERT has no single module for the entire MLP
            mlp_name = "mlp"
        return [
            (f"{layer_name}.{attention_name}", layer.attention, layer.attention.output_bias),
            (f"{layer_name}.{mlp_name}", layer.mlp, layer.mlp.output_bias),
        ]

    # Interceptors, called during the step

    def _intercept_pipeline_run(
        self, run: Callable[..., Tensor], micro_batches: Sequence[ModelInputs], scale: float | None
    ) -> Tensor:
        self._reset_statistics()  # fp16 retries a batch after an overflow, and only the last attempt counts
        self.has_gradients |= scale is not None
        try:
            return run(micro_batches, scale)
        finally:
            self.visited_layers.clear()

    def _intercept_layer(self, index: int, forward: Callable[..., Tensor], x: Tensor, inputs: ModelInputs) -> Tensor:
        self.layer_index = None if (index, inputs) in self.visited_layers else index
        self.visited_layers.add((index, inputs))
        output = forward(x, inputs)
        if not self.distributions.quantile_levels:
            return output
        record_tensor = partial(self._record_tensor, self.layer_names[index], inputs)
        if self.layer_index is not None:
            record_tensor("input", x)
            record_tensor("output", output)

        def record_gradient(grad: Tensor) -> None:
            # Where the residual is replicated over the tensor-parallel ranks, each holds a partial sum of its gradient.
            is_replicated = not self.mesh.layout.sequence_parallel
            record_tensor("gradient", all_reduce_sum(grad, self.mesh.tp) if is_replicated else grad)

        if output.requires_grad:
            output.register_hook(record_gradient)
        return output

    def _intercept_sublayer(
        self,
        name: str,
        bias: StackedWeight | None,
        forward: Callable[..., Tensor],
        x: Tensor,
        inputs: ModelInputs,
        *args: Any,
    ) -> Tensor:
        partial_output = forward(x, inputs, *args)
        record_tensor = partial(self._record_tensor, name, inputs)
        if self.layer_index is not None:
            record_tensor("input", x)
            output = all_reduce_sum(partial_output.detach(), self.mesh.tp)
            record_tensor("output", output if bias is None else output + bias.value.detach())
        if partial_output.requires_grad:
            partial_output.register_hook(partial(record_tensor, "gradient"))
        return partial_output

    def _record_tensor(self, module_name: str, inputs: ModelInputs, kind: str, x: Tensor) -> None:
        """Counts each non-padding token once. `x` holds all local tokens, or this rank's sequence-parallel shard."""
        is_valid = inputs.select_local_tokens(inputs.batch.sequence_indices) >= 0
        x = x.detach()
        if len(x) < len(is_valid):
            is_valid = is_valid[get_sequence_parallel_slice(len(is_valid), self.mesh)]
        elif self.mesh.tp.size > 1:
            local_tokens = slice(self.mesh.tp.index, None, self.mesh.tp.size)
            is_valid = is_valid[local_tokens]
            x = x[local_tokens]
        if not is_valid.all():
            x = x[torch.from_numpy(np.flatnonzero(is_valid)).to(x.device)]
        if kind == "gradient" and self.loss_scale != 1:
            x = x.float() / self.loss_scale
        self.distributions.add(module_name, kind, x)

    def _intercept_attention(
        self,
        compute_attention: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        inputs: ModelInputs,
    ) -> Tensor:
        if self.layer_index is not None:
            statistics = compute_attention_statistics(q.detach(), k.detach(), options, inputs, self.mesh.cp)
            max_logit = self.max_logits[self.layer_index]
            max_logit.copy_(max_logit.maximum(statistics[0]))
            self.entropy_totals[self.layer_index].add_(statistics[1:])
        return compute_attention(q, k, v, options, inputs)

    def _intercept_experts(
        self, mixture: MixtureOfExperts, forward: Callable[..., Tensor], x: Tensor, inputs: ModelInputs
    ) -> Tensor:
        if self.layer_index is not None:
            probabilities = apply_linear(x.detach(), mixture.router.value.detach()).softmax(1, dtype=torch.float32)
            expert_indices = probabilities.topk(mixture.moe.num_experts_per_token).indices
            sequence_indices = inputs.select_local_tokens(inputs.batch.sequence_indices)
            is_valid = torch.from_numpy(sequence_indices >= 0).to(x.device, non_blocking=True)
            increments = is_valid[:, None].expand_as(expert_indices).double().flatten()
            self.expert_counts[self.layer_index].index_add_(0, expert_indices.flatten(), increments)
        return forward(x, inputs)

    # Reduction, after the step

    def collect_signals(self) -> Signals:
        world = self.mesh.world
        local_sums = [self.entropy_totals, self.expert_counts, self.compute_squared_norms()]
        global_sums = start_all_reduce(torch.cat([tensor.flatten() for tensor in local_sums]), world).wait()
        global_max_logits = all_gather_tensor(self.max_logits[None], world).amax(0)
        split_sizes = [*(tensor.numel() for tensor in local_sums), len(global_max_logits)]
        with world.wait_context:
            *flat_sums, max_logits = torch.cat([global_sums, global_max_logits]).cpu().split(split_sizes)
            group = world.group if world.size > 1 else None
            summary = self.distributions.summarize(group) if self.distributions.quantile_levels else {}
        entropy_totals, expert_counts, squared_norms = (
            flat_sum.view_as(local_sum) for flat_sum, local_sum in zip(flat_sums, local_sums, strict=True)
        )
        entropy_sums, row_counts = entropy_totals.unbind(1)
        assignment_counts = expert_counts.sum(1)

        def key_by_layer(values: Tensor, counts: Tensor) -> dict[str, Any]:
            """Omits the layers whose count is zero."""
            entries = zip(self.layer_names, values.tolist(), counts.tolist(), strict=True)
            return {name: value for name, value, count in entries if count}

        signals: Signals = {
            "attention_logit": key_by_layer(max_logits, row_counts),
            "attention_entropy": key_by_layer(entropy_sums / row_counts, row_counts),
            "expert_load": key_by_layer(expert_counts / assignment_counts[:, None], assignment_counts),
            **self.compute_rms_by_tensor(squared_norms, self.loss_scale),
            "quantiles": {
                module_name: {kind: format_quantile_signal(*entry) for kind, entry in entries.items()}
                for module_name, entries in summary.items()
            },
        }
        return {key: values for key, values in signals.items() if values}
