"""The transformer as a sequence of units that transform the residual stream, and the head that computes the loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fivefold.checkpoint import Checkpoint
from fivefold.checkpoint.formats.peft import adapters
from fivefold.kernels.embedding import lookup_embedding
from fivefold.kernels.gradient_sinks import get_recompute_function, set_recompute_function
from fivefold.kernels.norm import ResidualBranch, add_residual, add_residual_and_norm, fork_residual
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.block_module import BlockModule, BranchBlockModule, cast_to_weight_dtype
from fivefold.models.common.blocks import MLP, Attention, Norm
from fivefold.models.common.heads import OutputBlock, SpanHead, TokenHead
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.moe import MixtureOfExperts
from fivefold.models.common.parallel_hooks import ParallelHooks
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import (
    StackedWeight,
    collect_weights,
    freeze_parameters,
    get_weight_value,
    make_matrix_spec,
)


def _build_vocabulary_weight(model: Architecture, name: str) -> StackedWeight:
    return StackedWeight(
        [make_matrix_spec(name, model.vocab_size, model.hidden_size, init_std=model.init_std, tp_split="vocabulary")]
    )


class Embedding(nn.Module):
    def __init__(self, model: Architecture, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.architecture = model
        self.parallel_hooks = parallel_hooks
        self.token_embedding = _build_vocabulary_weight(model, model.module_names.token_embedding)
        position_spec = make_matrix_spec(
            model.module_names.position_embedding,
            model.num_learned_positions,
            model.hidden_size,
            init_std=model.init_std,
        )
        self.position_embedding = StackedWeight([position_spec]) if model.num_learned_positions else None
        token_type_spec = make_matrix_spec(
            model.module_names.token_type_embedding, model.type_vocab_size, model.hidden_size, init_std=model.init_std
        )
        self.token_type_embedding = StackedWeight([token_type_spec]) if model.type_vocab_size else None
        self.norm = Norm(model, model.module_names.embedding_norm) if model.module_names.embedding_norm else None

    def forward(self, _: None, inputs: ModelInputs) -> Tensor:
        vocab_start = self.token_embedding.specs[0].rows.start
        x = lookup_embedding(inputs.input_ids, self.token_embedding.value, vocab_start, self.architecture.pad_token_id)
        x = self.parallel_hooks.reduce_tokens(x).float()
        if self.position_embedding:
            padding_index = self.architecture.pad_token_id if self.architecture.positions_after_padding else None
            positions = inputs.positions if padding_index is None else inputs.get_offset_positions(padding_index)
            x = x + lookup_embedding(positions[inputs.residual_slice], self.position_embedding.value, 0, padding_index)
        if self.token_type_embedding:
            token_type_ids = inputs.get_token_type_ids(self.architecture.type_vocab_size)[inputs.residual_slice]
            x = x + lookup_embedding(token_type_ids, self.token_type_embedding.value)
        if self.norm:
            x = add_residual_and_norm(x, None, self.norm.get_operands(), post_norm=True)[0]
        dropout = inputs.get_residual_dropout(self.architecture.embedding_dropout, 0, self.architecture.hidden_size)
        return add_residual(None, ResidualBranch(x, None, dropout)) if dropout else x


class TransformerBlock(nn.Module):
    def __init__(self, model: Architecture, index: int, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.architecture = model
        self.parallel_hooks = parallel_hooks
        prefix = model.module_names.layer.format(index)
        self.dropout_sites = range(3 * index + 1, 3 * index + 4)
        """The dropout site ids: on the attention weights, after attention and after the MLP."""
        self.attention_norm = Norm(model, f"{prefix}.{model.module_names.attention_norm}")
        self.attention = Attention(model, index, parallel_hooks)
        self.mlp_norm = Norm(model, f"{prefix}.{model.module_names.mlp_norm}")
        moe = model.get_layer_moe(index)
        self.mlp = MixtureOfExperts(model, moe, index, parallel_hooks) if moe else MLP(model, index)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        architecture = self.architecture
        attention_norm = self.attention_norm.get_operands()
        mlp_norm = self.mlp_norm.get_operands()
        save_policy = inputs.recompute_policy.norm
        is_post_norm = architecture.post_norm

        if is_post_norm:
            x, normed = fork_residual(x, attention_norm.weight.dtype)
        else:
            x, normed = add_residual_and_norm(x, None, attention_norm, save_policy)
        attention_output = self.attention(self._gather_tokens(normed), inputs, self.dropout_sites[0])
        branch = self._make_residual_branch(
            attention_output, self.attention.out.bias, inputs, architecture.attention_output_dropout, 1
        )

        middle_norm = attention_norm if is_post_norm else mlp_norm
        x, normed = add_residual_and_norm(x, branch, middle_norm, save_policy, is_post_norm)
        mlp_output = self.mlp(self._gather_tokens(normed), inputs)
        branch = self._make_residual_branch(mlp_output, self.mlp.down.bias, inputs, architecture.residual_dropout, 2)
        if is_post_norm:
            return add_residual_and_norm(x, branch, mlp_norm, save_policy, is_post_norm)[0]
        return add_residual(x, branch)

    def _gather_tokens(self, normed: Tensor) -> Tensor:
        gathered = self.parallel_hooks.gather_tokens(normed)
        recompute = get_recompute_function(normed)
        if gathered is not normed:  # only the local tokens are saved; the backward pass repeats the all-gather
            get_local_tokens = recompute or normed.detach().detach
            set_recompute_function(gathered, lambda: self.parallel_hooks.gather_tokens(get_local_tokens()))
        return gathered

    def _make_residual_branch(
        self, partial_sum: Tensor, bias: StackedWeight | None, inputs: ModelInputs, dropout_rate: float, site_index: int
    ) -> ResidualBranch:
        dropout = inputs.get_residual_dropout(
            dropout_rate, self.dropout_sites[site_index], self.architecture.hidden_size
        )
        return ResidualBranch(self.parallel_hooks.reduce_tokens(partial_sum), get_weight_value(bias), dropout)


class CustomLayer(TransformerBlock):
    """A layer with at least one plain PyTorch block. The other blocks still run on the fused kernels."""

    def __init__(self, model: Architecture, index: int, parallel_hooks: ParallelHooks) -> None:
        super().__init__(model, index, parallel_hooks)
        blocks = model.get_layer_blocks(index)
        if blocks.layer:
            for slot in list(self._modules):
                delattr(self, slot)
        for slot, block in blocks.get_blocks().items():
            module_type = BranchBlockModule if slot in ("attention", "mlp") else BlockModule
            self.add_module(slot, module_type(block, model, index, parallel_hooks))

    def get_block(self, slot: str) -> Any:
        """Return the module for a field of `LayerBlocks`, or None if the layer has none."""
        return self._modules.get(slot)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        if layer_block := self.get_block("layer"):
            return layer_block(x, inputs).float()
        x = self._add_branch(x, "attention", inputs, self.architecture.attention_output_dropout, 1)
        return self._add_branch(x, "mlp", inputs, self.architecture.residual_dropout, 2)

    def _add_branch(self, x: Tensor, slot: str, inputs: ModelInputs, dropout_rate: float, site_index: int) -> Tensor:
        block = self.get_block(slot)
        norm = self.get_block(f"{slot}_norm")
        normed = norm(x, inputs) if isinstance(norm, BlockModule) else norm(x)
        site_arguments = (self.dropout_sites[0],) if slot == "attention" else ()
        partial_sum = block(self._gather_tokens(cast_to_weight_dtype(normed, block)), inputs, *site_arguments)
        output = self.parallel_hooks.reduce_tokens(partial_sum.contiguous())
        if block.output_bias:
            output = output + block.output_bias.value
        if output_norm := self.get_block(f"{slot}_output_norm"):
            output = output_norm(output.float(), inputs)
        dropout = inputs.get_residual_dropout(
            dropout_rate, self.dropout_sites[site_index], self.architecture.hidden_size
        )
        return add_residual(x, ResidualBranch(output.contiguous(), None, dropout))


def build_layer(model: Architecture, index: int, parallel_hooks: ParallelHooks) -> TransformerBlock:
    layer_type = CustomLayer if model.get_layer_blocks(index).get_blocks() else TransformerBlock
    return layer_type(model, index, parallel_hooks)


class Transformer(nn.Module):
    """The parameters are created on the meta device."""

    def __init__(self, model: Architecture, frozen: Sequence[str] = ()) -> None:
        super().__init__()
        self.architecture = model
        self.parallel_hooks = ParallelHooks()
        self.embedding = Embedding(model, self.parallel_hooks)
        self.layers = nn.ModuleList(build_layer(model, index, self.parallel_hooks) for index in range(model.num_layers))
        self.output = OutputBlock(model, self.parallel_hooks)
        self.head = self._build_head(model)
        self.aliases = model.aliases
        freeze_parameters(self, frozen, self.aliases, model.lora is not None)
        trainable = [any(weight.is_trainable for weight in collect_weights(unit)) for unit in self.units]
        self.frozen_unit_count = [*trainable, True].index(True)
        """The number of leading units without trainable parameters."""
        self.parameter_specs = {spec.name: spec for spec in self._get_ordered_specs()}
        """One unsharded spec per named tensor, in the order of transformers' `named_parameters()`."""
        self._base: dict[str, Any] | None = None

    def set_base_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        """Under LoRA, make saved checkpoints refer to `checkpoint` for the frozen weights, if it can be reopened."""
        self._base = adapters.get_base_model_reference(checkpoint) if checkpoint and self.architecture.lora else None

    def should_save(self, spec: ParameterSpec) -> bool:
        return self._base is None or adapters.is_trained_under_lora(spec.name)

    @property
    def saved_config(self) -> dict[str, Any]:
        config = self.architecture.hf_config
        if not self._base:
            return config
        lora_config = config[adapters.LORA_CONFIG_KEY] | {"base": self._base}
        return config | {adapters.LORA_CONFIG_KEY: lora_config}

    def _build_head(self, model: Architecture) -> SpanHead | TokenHead:
        if model.head_type == "span":
            return SpanHead(model, self.parallel_hooks)
        if model.tie_word_embeddings:
            weight = self.embedding.token_embedding
        else:
            weight = _build_vocabulary_weight(model, model.module_names.head)
        return TokenHead(model, weight, self.parallel_hooks)

    @property
    def units(self) -> list[nn.Module]:
        return [self.embedding, *self.layers, self.output]

    def _get_ordered_specs(self) -> list[ParameterSpec]:
        names = self.architecture.module_names
        blocks: list[nn.Module] = []
        for layer in self.layers:
            blocks_by_slot = dict(layer.named_children())
            slots = dict.fromkeys([*names.layer_order.split(), *blocks_by_slot])
            blocks += [blocks_by_slot[slot] for slot in slots if slot in blocks_by_slot]
        specs: list[ParameterSpec] = []
        for block in [self.embedding, *blocks, self.output, self.head]:
            for weight in collect_weights(block):
                specs += weight.specs
        module_names = dict.fromkeys(spec.name.rpartition(".")[0] for spec in specs)
        module_indices = {name: index for index, name in enumerate(module_names)}
        name_templates = [getattr(names, field) for field in names.parameter_order.split()]
        prefixes = [template.partition("{")[0] for template in name_templates if template]

        def get_sort_key(spec: ParameterSpec) -> tuple[int, int]:
            matching_indices = (index for index, prefix in enumerate(prefixes) if spec.name.startswith(prefix))
            prefix_index = next(matching_indices, len(prefixes))
            return prefix_index, module_indices[spec.name.rpartition(".")[0]]  # each bias follows its weight

        return sorted(specs, key=get_sort_key)
