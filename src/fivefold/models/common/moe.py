"""A mixture of experts: dropless top-k routing, grouped matmuls and a per-sequence load-balancing loss."""

from typing import Any

import torch
from torch import Tensor, nn

from fivefold.kernels.activation import apply_activation
from fivefold.kernels.linear import apply_grouped_linear, apply_linear
from fivefold.kernels.mlp import MlpOptions, apply_mlp
from fivefold.kernels.routing import ExpertRouting, combine_expert_outputs, count_values, dispatch_tokens
from fivefold.models.common.architecture import Architecture, LoraSpec, MoeSpec
from fivefold.models.common.blocks import build_parameter, make_linear_spec
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.layer_declaration import declare_expert, declare_router
from fivefold.models.common.lora_adapter import ExpertLoraAdapter, get_adapted_indices
from fivefold.models.common.parallel_hooks import ParallelHooks
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight


class GroupedProjection(nn.Module):
    """One projection of every expert, stacked. Each expert has `matrices_per_expert` consecutive specs."""

    def __init__(self, specs: list[ParameterSpec], matrices_per_expert: int, lora: LoraSpec | None) -> None:
        super().__init__()
        self.weight = StackedWeight(specs)
        self.bias = None
        self.adapter: ExpertLoraAdapter | None = None
        if lora and get_adapted_indices(lora, specs):
            self.adapter = ExpertLoraAdapter(lora, specs, matrices_per_expert)

    def forward(self, x: Tensor, group_ends: Tensor) -> Tensor:
        y = apply_grouped_linear(x, self.weight.value, group_ends)
        return self.adapter(x, y, group_ends) if self.adapter else y


class MixtureOfExperts(nn.Module):
    def __init__(self, model: Architecture, moe: MoeSpec, layer: int, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.architecture = model
        self.moe = moe
        self.parallel_hooks = parallel_hooks
        names = model.module_names
        prefix = names.layer.format(layer)
        self.router = build_parameter(prefix, declare_router(model, moe))
        self.output_bias = None
        up = []
        down = []
        for expert_index in range(moe.num_experts):
            up_declarations, down_declaration = declare_expert(model, moe, expert_index)
            up += [make_linear_spec(model, prefix, declaration, expert_index) for declaration in up_declarations]
            down.append(make_linear_spec(model, prefix, down_declaration, expert_index))
        self.up = GroupedProjection(up, len(names.expert_up), model.lora)
        self.down = GroupedProjection(down, 1, model.lora)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        def run_local_experts(rows: Tensor, group_sizes: Tensor) -> Tensor:
            group_ends = group_sizes.cumsum(0, dtype=torch.int32)
            options = MlpOptions(self.architecture.activation, True, inputs.recompute_policy.activation, group_ends)
            if self.up.adapter or self.down.adapter:
                return self.down(apply_activation(self.up(rows, group_ends), *options[:3]), group_ends)
            return apply_mlp(rows, self.up.weight.value, None, self.down.weight.value, options)

        probabilities = apply_linear(x, self.router.value).softmax(1, dtype=torch.float32)  # [tokens, experts]
        selected_experts = probabilities.detach().topk(self.moe.num_experts_per_token).indices
        if self.moe.aux_loss_coefficient and inputs.aux_loss_scale:
            probabilities = _AddGradient.apply(probabilities, self._compute_balance_gradient(selected_experts, inputs))
        gates = probabilities.gather(1, selected_experts)
        if self.moe.normalizes_gates:
            gates = gates / gates.sum(1, keepdim=True)
        routing = ExpertRouting.from_choices(selected_experts, self.moe.num_experts)
        expert_outputs = self.parallel_hooks.run_experts(
            run_local_experts, dispatch_tokens(x, routing), routing.group_sizes
        )
        return combine_expert_outputs(expert_outputs, gates, routing)

    def _compute_balance_gradient(self, selected_experts: Tensor, inputs: ModelInputs) -> Tensor:
        """Return the gradient of the balance loss for the router probabilities.

        A token's loss is num_experts * sum(probability of an expert * its selection frequency in the token's sequence).
        Per-sequence frequencies make the loss independent of how sequences are assigned to ranks and micro-batches.
        """
        membership, loss_weights = inputs.sequence_membership
        num_experts = self.moe.num_experts
        bin_indices = (membership[:, None] * num_experts + selected_experts).flatten()
        selection_counts = count_values(bin_indices, len(loss_weights) * num_experts)
        selection_counts = self.parallel_hooks.sum_over_sequence(selection_counts)
        frequencies = selection_counts.view(-1, num_experts) * loss_weights[:, None]
        scale = self.moe.aux_loss_coefficient / len(self.moe.layer_indices) / self.parallel_hooks.replica_count
        return frequencies[membership] * (num_experts * scale)


class _AddGradient(torch.autograd.Function):
    """The identity, as if sum(x * gradient) had been added to the loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        return dx + ctx.saved_tensors[0], None
