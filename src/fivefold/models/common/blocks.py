"""The built-in blocks of a layer: the norm, attention and the MLP. Activations are [tokens, hidden_size]."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from fivefold.kernels.activation import apply_activation
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.linear import apply_linear
from fivefold.kernels.mlp import MlpOptions, apply_mlp
from fivefold.kernels.norm import NormOperands, add_residual_and_norm
from fivefold.kernels.rotary import QkNormOperands, split_heads
from fivefold.models.common.architecture import Architecture, LoraSpec
from fivefold.models.common.block_declaration import LinearDeclaration, ParameterDeclaration
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.layer_declaration import declare_attention, declare_mlp, declare_norm, declare_qk_norms
from fivefold.models.common.lora_adapter import LoraAdapter, get_adapted_indices
from fivefold.models.common.parallel_hooks import ParallelHooks
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight, get_weight_value, make_matrix_spec, make_vector_spec


def make_linear_spec(
    model: Architecture, prefix: str, declaration: LinearDeclaration, expert_index: int | None = None
) -> ParameterSpec:
    init_std = declaration.init_std
    if init_std is None:
        is_depth_scaled = declaration.tp_split == "columns" and model.scale_init_by_depth
        init_std = model.init_std / (math.sqrt(2 * model.num_layers) if is_depth_scaled else 1)
    return make_matrix_spec(
        f"{prefix}.{declaration.name}",
        *declaration.shape,
        model.module_names.is_transposed,
        init_std=init_std,
        tp_split=declaration.tp_split,
        expert_index=expert_index,
        is_hidden_matrix=True,
    )


def build_parameter(prefix: str | None, declaration: ParameterDeclaration) -> StackedWeight:
    name = declaration.name if prefix is None else f"{prefix}.{declaration.name}"
    row_count, column_count = (*declaration.shape, 1)[:2]
    spec = ParameterSpec(name, tuple(declaration.shape), range(row_count), range(column_count))
    return StackedWeight(
        [replace(spec, init_mean=declaration.init_mean, init_std=declaration.init_std, tp_split=declaration.tp_split)]
    )


def build_projection(model: Architecture, prefix: str, declarations: Sequence[LinearDeclaration]) -> "Projection":
    """Stack linear layers that read the same input, so that they run as one matmul."""
    specs = [make_linear_spec(model, prefix, declaration) for declaration in declarations]
    return Projection(specs, declarations[0].has_bias, model.lora)


class Projection(nn.Module):
    def __init__(self, specs: Sequence[ParameterSpec], has_bias: bool, lora: LoraSpec | None = None) -> None:
        super().__init__()
        self.weight = StackedWeight(specs)
        self.bias = StackedWeight(map(self._make_bias_spec, specs)) if has_bias else None
        self.adapter = LoraAdapter(lora, specs) if lora and get_adapted_indices(lora, specs) else None

    def forward(self, x: Tensor, inputs: ModelInputs, bias: Tensor | None = None) -> Tensor:
        """The caller selects the kernel that adds `bias` and the kernel that computes its gradient."""
        return self.adapter(x, self.weight, bias, inputs) if self.adapter else apply_linear(x, self.weight.value, bias)

    @staticmethod
    def _make_bias_spec(spec: ParameterSpec) -> ParameterSpec:
        bias = make_vector_spec(spec.name.removesuffix("weight") + "bias", spec.full_shape[spec.is_transposed])
        return replace(bias, rows=spec.rows, tp_split=None if spec.tp_split == "columns" else spec.tp_split)


class Norm(nn.Module):
    def __init__(self, model: Architecture, name: str) -> None:
        super().__init__()
        self.eps = model.norm_eps
        weight, *bias = declare_norm(model, name)
        self.weight = build_parameter(None, weight)
        self.bias = build_parameter(None, bias[0]) if bias else None

    def get_operands(self) -> NormOperands:
        return NormOperands(
            self.weight.value, get_weight_value(self.bias), self.eps, subtracts_mean=self.bias is not None
        )

    def forward(self, x: Tensor) -> Tensor:
        return add_residual_and_norm(x, None, self.get_operands())[1]


class Attention(nn.Module):
    """The caller adds the bias of `out`, after reducing the tensor-parallel partial sums."""

    def __init__(self, model: Architecture, layer: int, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.architecture = model
        self.layer_index = layer
        self.parallel_hooks = parallel_hooks
        prefix = model.module_names.layer.format(layer)
        qkv, output = declare_attention(model)
        specs = [make_linear_spec(model, prefix, declaration) for declaration in qkv]
        if len(specs) == 1:  # stored merged, but the query, key and value are sharded separately
            q_size = output.in_features
            specs = [replace(specs[0], rows=range(start, start + q_size)) for start in (0, q_size, 2 * q_size)]
        self.qkv = Projection(specs, qkv[0].has_bias, model.lora)
        self.out = build_projection(model, prefix, [output])
        qk_norms = [build_parameter(prefix, declaration) for declaration in declare_qk_norms(model)]
        self.q_norm_weight = qk_norms[0] if qk_norms else None
        self.k_norm_weight = qk_norms[1] if qk_norms else None

    @property
    def output_bias(self) -> StackedWeight | None:
        return self.out.bias

    def forward(self, x: Tensor, inputs: ModelInputs, dropout_site: int) -> Tensor:
        model = self.architecture
        q_spec, k_spec, _ = self.qkv.weight.specs
        local_heads = range(q_spec.rows.start // model.head_dim, q_spec.rows.stop // model.head_dim)
        bias = get_weight_value(self.qkv.bias)
        qkv = self.qkv(x, inputs, None if bias is None else bias.detach()).unflatten(1, (-1, model.head_dim))
        rotary_table = inputs.get_rotary_table(model.rotary) if model.rotary else None
        qk_norm = None
        if self.q_norm_weight and self.k_norm_weight:
            qk_norm = QkNormOperands(self.q_norm_weight.value, self.k_norm_weight.value, model.norm_eps)
        projections = split_heads(qkv, len(k_spec.rows) // model.head_dim, rotary_table, qk_norm, bias)
        q, k, v = (tensor.unflatten(0, inputs.shape) for tensor in projections)  # [batch, seq, heads, head_dim]
        dropout = inputs.get_attention_dropout(model.attention_dropout, dropout_site, local_heads)
        mask = inputs.get_attention_mask(model.sliding_windows[self.layer_index], model.is_causal)
        options = AttentionOptions(mask, model.attention_scales[self.layer_index], dropout)
        attention_output = self.parallel_hooks.compute_attention(q, k, v, options, inputs)
        return self.out(attention_output.reshape(len(x), -1), inputs)


class MLP(nn.Module):
    """The caller adds the bias of `down`, after reducing the tensor-parallel partial sums."""

    def __init__(self, model: Architecture, layer: int) -> None:
        super().__init__()
        self.architecture = model
        prefix = model.module_names.layer.format(layer)
        up, down = declare_mlp(model)
        self.up = build_projection(model, prefix, up)
        self.down = build_projection(model, prefix, [down])

    @property
    def output_bias(self) -> StackedWeight | None:
        return self.down.bias

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        options = MlpOptions(
            self.architecture.activation, self.architecture.has_gated_mlp, inputs.recompute_policy.activation
        )
        up = self.up
        down = self.down
        if up.adapter or down.adapter:
            intermediate = apply_activation(up(x, inputs, get_weight_value(up.bias)), *options[:3])
            return down(intermediate, inputs)
        return apply_mlp(x, up.weight.value, get_weight_value(up.bias), down.weight.value, options)
