"""The reference model in plain PyTorch: one process, full tensors, no fused kernels, gradients from autograd.

`fivefold verify` compares every layout with it, and the tests compare it with transformers.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fivefold.checkpoint.formats.peft.adapters import LORA_A_SUFFIX, LORA_B_SUFFIX
from fivefold.data import decode_spans
from fivefold.kernels.dropout import apply_dropout
from fivefold.models.common.architecture import RotarySpec
from fivefold.models.common.block_module import BlockModule, ShardedBlockContext
from fivefold.models.common.blocks import MLP, Attention, Norm, Projection
from fivefold.models.common.heads import SpanHead
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.lora import make_lora_specs
from fivefold.models.common.moe import MixtureOfExperts
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight
from fivefold.models.transformer import CustomLayer, Transformer, TransformerBlock

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def _compute_cross_entropy(logits: Tensor, targets: Tensor, z_loss: float) -> Tensor:
    """Return [loss, z-loss]. Computed in fp64, because an fp32 softmax loses the tail of a low-entropy row."""
    labeled_indices = (targets >= 0).nonzero(as_tuple=True)
    logits = logits[labeled_indices].double()
    loss = F.cross_entropy(logits, targets[labeled_indices], reduction="sum")
    return torch.stack([loss, z_loss * logits.logsumexp(1).square().sum()])


class ReferenceModel:
    """`tensors` maps Hugging Face names to values. `model` must be unsharded, and supplies only the names."""

    def __init__(self, model: Transformer, tensors: Mapping[str, Tensor]) -> None:
        self.model = model
        self.architecture = model.architecture
        self.tensors = tensors

    def run_layers(self, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        """Return the last layer's output, and the balance loss summed over the tokens."""
        x = self.run_embedding(inputs)
        balance_loss = x.new_zeros(())
        for layer in self.model.layers:
            assert isinstance(layer, TransformerBlock)
            x, layer_balance_loss = self.run_layer(layer, x, inputs)
            balance_loss = balance_loss + layer_balance_loss
        return x, balance_loss

    def compute_losses(self, inputs: ModelInputs) -> Tensor:
        """Return the cross-entropy, the z-loss and the balance loss, each summed over the tokens."""
        x, balance_loss = self.run_layers(inputs)
        output = self.model.output
        head = self.model.head
        if isinstance(head, SpanHead):
            x = self._apply_norm(output.norm, x)
            x = self._apply_dropout(x, self.architecture.span_dropout, output.dropout_site, inputs)
            losses = self._compute_span_losses(self._apply_linear(head.projection, x, inputs), inputs)
        else:
            logits = self.compute_logits(x, inputs)
            losses = _compute_cross_entropy(logits, inputs.to_device(inputs.batch.targets).flatten(), inputs.z_loss)
        return torch.cat([losses, balance_loss[None]])

    def compute_head_input(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        output = self.model.output
        x = self._apply_norm(output.norm, x)
        if output.transform:
            x = self._apply_activation(self._apply_linear(output.transform, x, inputs))
            x = self._apply_norm(output.transform_norm, x)
        return x

    def compute_logits(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        head = self.model.head
        assert not isinstance(head, SpanHead)
        x = self.compute_head_input(x, inputs)
        return F.linear(x, self._get_full_weight(head.weight), self._get_full_weight(head.bias) if head.bias else None)

    def run_embedding(self, inputs: ModelInputs) -> Tensor:
        embedding = self.model.embedding
        architecture = self.architecture
        x = F.embedding(inputs.input_ids, self._get_full_weight(embedding.token_embedding), architecture.pad_token_id)
        if embedding.position_embedding:
            padding_index = architecture.pad_token_id if architecture.positions_after_padding else None
            positions = inputs.positions if padding_index is None else inputs.get_offset_positions(padding_index)
            x = x + F.embedding(positions, self._get_full_weight(embedding.position_embedding), padding_index)
        if embedding.token_type_embedding:
            token_type_ids = inputs.get_token_type_ids(architecture.type_vocab_size)
            x = x + self._get_full_weight(embedding.token_type_embedding)[token_type_ids]
        return self._apply_dropout(self._apply_norm(embedding.norm, x), architecture.embedding_dropout, 0, inputs)

    def run_layer(self, layer: TransformerBlock, x: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor | float]:
        if isinstance(layer, CustomLayer):
            return self._run_custom_layer(layer, x, inputs)
        architecture = self.architecture
        norms = (layer.attention_norm, layer.mlp_norm)
        pre_norms = (None, None) if architecture.post_norm else norms
        post_norms = norms if architecture.post_norm else (None, None)

        y = self._run_attention(layer.attention, self._apply_norm(pre_norms[0], x), layer.dropout_sites[0], inputs)
        y = self._apply_dropout(y, architecture.attention_output_dropout, layer.dropout_sites[1], inputs)
        x = self._apply_norm(post_norms[0], x + y)

        y, balance_loss = self._run_mlp(layer.mlp, self._apply_norm(pre_norms[1], x), inputs)
        y = self._apply_dropout(y, architecture.residual_dropout, layer.dropout_sites[2], inputs)
        return self._apply_norm(post_norms[1], x + y), balance_loss

    def _run_custom_layer(self, layer: CustomLayer, x: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor | float]:
        def run_slot(slot: str, x: Tensor) -> tuple[Tensor, Tensor | float]:
            block = layer.get_block(slot)
            if isinstance(block, BlockModule):
                return block.run_block(x, _ReferenceBlockContext(self, block, inputs)), 0.0
            if isinstance(block, Attention):
                return self._run_attention(block, x, layer.dropout_sites[0], inputs), 0.0
            if isinstance(block, MLP | MixtureOfExperts):
                return self._run_mlp(block, x, inputs)
            return self._apply_norm(block, x), 0.0

        if layer.get_block("layer"):
            return run_slot("layer", x)
        branches = [
            ("attention", self.architecture.attention_output_dropout, layer.dropout_sites[1]),
            ("mlp", self.architecture.residual_dropout, layer.dropout_sites[2]),
        ]
        for slot, dropout_rate, dropout_site in branches:
            normed, _ = run_slot(f"{slot}_norm", x)
            output, balance_loss = run_slot(slot, normed)
            output, _ = run_slot(f"{slot}_output_norm", output)
            x = x + self._apply_dropout(output, dropout_rate, dropout_site, inputs)
        return x, balance_loss

    def _run_mlp(self, block: MLP | MixtureOfExperts, x: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor | float]:
        if isinstance(block, MLP):
            intermediate = self._apply_activation(*self._apply_projections(block.up, x, inputs))
            return self._apply_linear(block.down, intermediate, inputs), 0.0
        return self._run_experts(block, x, inputs)

    def _compute_span_losses(self, logits: Tensor, inputs: ModelInputs) -> Tensor:
        batch = inputs.batch
        loss_sums = logits.new_zeros(2)
        is_labeled = batch.targets >= 0
        for sequence_index, span in zip(batch.sequence_indices[is_labeled], batch.targets[is_labeled], strict=True):
            window_logits = logits[inputs.to_device(batch.sequence_indices.flatten() == sequence_index)]
            span_targets = inputs.to_device(decode_spans(span))
            loss_sums = loss_sums + _compute_cross_entropy(window_logits.T, span_targets, inputs.z_loss) / 2
        return loss_sums

    def _get_parameter(self, spec: ParameterSpec) -> Tensor:
        shard = self.tensors[spec.name][spec.region]
        return shard.T if spec.is_transposed else shard

    def _get_full_weight(self, weight: StackedWeight) -> Tensor:
        return torch.cat([self._get_parameter(spec) for spec in weight.specs])

    def _compute_lora_update(self, weight: StackedWeight) -> Tensor:
        """Return scale * B @ A, the LoRA update of `weight`."""
        updates = []
        for spec in weight.specs:
            module_name = spec.name.removesuffix(".weight")
            a = self.tensors.get(module_name + LORA_A_SUFFIX)
            b = self.tensors.get(module_name + LORA_B_SUFFIX)
            if a is None or b is None or self.architecture.lora is None:
                updates.append(torch.zeros_like(self._get_parameter(spec)))
            else:
                updates.append(self.architecture.lora.scale * b[spec.rows.start : spec.rows.stop] @ a)
        return torch.cat(updates)

    def _apply_projections(self, projection: Projection, x: Tensor, inputs: ModelInputs) -> list[Tensor]:
        """Return one output per spec: Q, K and V, or the gate and up projections."""
        specs = projection.weight.specs
        biases = map(self._get_parameter, projection.bias.specs) if projection.bias else [None] * len(specs)
        outputs = [F.linear(x, self._get_parameter(spec), bias) for spec, bias in zip(specs, biases, strict=True)]
        if adapter := projection.adapter:
            dropped_input = self._apply_dropout(x, adapter.lora.dropout, adapter.dropout_site, inputs)
            for spec_index in adapter.spec_indices:
                a, b = map(self._get_parameter, make_lora_specs(adapter.lora, specs[spec_index]))
                update = adapter.lora.scale * F.linear(F.linear(dropped_input, a), b)
                outputs[spec_index] = outputs[spec_index] + update
        return outputs

    def _apply_linear(self, projection: Projection, x: Tensor, inputs: ModelInputs) -> Tensor:
        (y,) = self._apply_projections(projection, x, inputs)
        return y

    def _apply_norm(self, norm: Norm | None, x: Tensor) -> Tensor:
        if norm is None:
            return x
        if norm.bias:
            return F.layer_norm(
                x, x.shape[1:], self._get_full_weight(norm.weight), self._get_full_weight(norm.bias), norm.eps
            )
        return F.rms_norm(x, x.shape[1:], self._get_full_weight(norm.weight), norm.eps)

    def _apply_dropout(self, x: Tensor, rate: float, site: int, inputs: ModelInputs) -> Tensor:
        keys = inputs.get_residual_dropout(rate, site, x.shape[1])
        return apply_dropout(x, rate, keys.row_keys[:, None], keys.column_keys) if keys else x

    def _apply_activation(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        y = _ACTIVATIONS[self.architecture.activation](x)
        return y if up is None else y * up

    def _run_attention(self, block: Attention, x: Tensor, site: int, inputs: ModelInputs) -> Tensor:
        architecture = self.architecture
        q, k, v = (y.view(len(x), -1, architecture.head_dim) for y in self._apply_projections(block.qkv, x, inputs))
        if block.q_norm_weight and block.k_norm_weight:
            q = F.rms_norm(
                q, [architecture.head_dim], self._get_full_weight(block.q_norm_weight), architecture.norm_eps
            )
            k = F.rms_norm(
                k, [architecture.head_dim], self._get_full_weight(block.k_norm_weight), architecture.norm_eps
            )
        if architecture.rotary:
            cos, sin = self._get_rotary_table(architecture.rotary, inputs.positions, x.dtype)
            half_dim = architecture.head_dim // 2
            q, k = (y * cos + torch.cat([-y[..., half_dim:], y[..., :half_dim]], 2) * sin for y in (q, k))
        k, v = (y.repeat_interleave(architecture.num_heads // architecture.num_kv_heads, 1) for y in (k, v))
        q, k, v = (y.unflatten(0, inputs.shape).transpose(1, 2) for y in (q, k, v))  # [batch, heads, seq, head_dim]
        weights = self.compute_attention_logits(block.layer_index, q, k, inputs).softmax(3)
        if keys := inputs.get_attention_dropout(architecture.attention_dropout, site, range(architecture.num_heads)):
            weights = apply_dropout(weights, keys.rate, keys.row_keys.mT[..., None], keys.column_keys)
        return self._apply_linear(block.out, (weights @ v).transpose(1, 2).reshape(len(x), -1), inputs)

    def _get_rotary_table(self, rotary: RotarySpec, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """[cos | sin, tokens, 1, head_dim]"""
        frequencies = torch.tensor(rotary.frequencies * 2, dtype=torch.float64, device=positions.device)
        angles = positions[:, None, None] * frequencies
        return rotary.attention_factor * torch.stack([angles.cos(), angles.sin()]).to(dtype)

    def compute_attention_logits(self, layer: int, q: Tensor, k: Tensor, inputs: ModelInputs) -> Tensor:
        token_indices = torch.arange(inputs.shape[1], device=q.device)
        distance = token_indices[:, None] - token_indices
        document_ids = inputs.to_device((inputs.batch.positions == 0).cumsum(1))
        is_same_document = document_ids[:, None, :, None] == document_ids[:, None, None]
        is_visible = is_same_document & ((distance >= 0) | (not self.architecture.is_causal))
        if window := self.architecture.sliding_windows[layer]:
            is_visible &= distance < window
        return (q @ k.mT * self.architecture.attention_scales[layer]).masked_fill(~is_visible, -torch.inf)

    def _run_experts(self, block: MixtureOfExperts, x: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        moe = block.moe
        probabilities = (x @ self._get_full_weight(block.router).T).softmax(1)
        selected_experts = probabilities.topk(moe.num_experts_per_token).indices
        is_selected = torch.zeros_like(probabilities).scatter(1, selected_experts, 1)
        gates = probabilities * is_selected
        if moe.normalizes_gates:
            gates = gates / gates.sum(1, keepdim=True)
        y = torch.zeros_like(x)
        expert_weights = []
        for projection in (block.up, block.down):
            weight = self._get_full_weight(projection.weight)
            lora_update = self._compute_lora_update(projection.weight) if projection.adapter else 0
            expert_weights.append((weight + lora_update).chunk(moe.num_experts))
        for expert_index, (up, down) in enumerate(zip(*expert_weights, strict=True)):
            token_indices = is_selected[:, expert_index].nonzero()[:, 0]
            intermediate = self._apply_activation(*(x[token_indices] @ up.T).chunk(2, 1))
            y = y.index_add(0, token_indices, intermediate @ down.T * gates[token_indices, expert_index, None])

        sequence_indices = torch.from_numpy(inputs.batch.sequence_indices).flatten().to(x.device)
        balance_loss = x.new_zeros(())
        for sequence_index in sequence_indices[sequence_indices >= 0].unique():
            is_in_sequence = sequence_indices == sequence_index
            frequencies = is_selected[is_in_sequence].mean(0)
            balance_loss = balance_loss + moe.num_experts * frequencies @ probabilities[is_in_sequence].sum(0)
        return y, balance_loss * moe.aux_loss_coefficient / len(moe.layer_indices)


class _ReferenceBlockContext(ShardedBlockContext):
    """The `BlockContext` over the reference model's full tensors, without fused kernels."""

    def __init__(self, reference: ReferenceModel, module: BlockModule, inputs: ModelInputs) -> None:
        super().__init__(module, inputs)
        self._reference = reference

    def get_parameter(self, name: str) -> Tensor:
        return self._reference._get_full_weight(self._module.get_member(name, StackedWeight))

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        return self._reference._apply_linear(self._module.get_member(name, Projection), x, self._inputs)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return x

    def _get_rotary_factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        rotary = self._module.architecture.rotary
        assert rotary is not None
        cos, sin = self._reference._get_rotary_table(rotary, self.positions, dtype)
        half_dim = len(rotary.frequencies)
        return cos, torch.cat([-sin[..., :half_dim], sin[..., half_dim:]], 2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        group_size = query.shape[2] // key.shape[2]
        key = key.repeat_interleave(group_size, 2).transpose(1, 2)
        value = value.repeat_interleave(group_size, 2).transpose(1, 2)
        logits = self._reference.compute_attention_logits(
            self._module.layer_index, query.transpose(1, 2), key, self._inputs
        )
        return (logits.softmax(3) @ value).transpose(1, 2)
