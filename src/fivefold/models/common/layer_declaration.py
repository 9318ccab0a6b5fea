"""The parameter declarations of a layer: those of the built-in blocks, and those of a family's own blocks."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fivefold.models.common.architecture import Architecture, MoeSpec
from fivefold.models.common.block_declaration import (
    BlockCost,
    Declaration,
    LayerBlocks,
    LinearDeclaration,
    ParameterDeclaration,
)


class LayerEntry(NamedTuple):
    slot: str
    """The field of `LayerBlocks` whose block owns the parameter."""
    declaration: Declaration
    expert_index: int | None = None

    @property
    def projection_index(self) -> int:
        """The planner's class for a linear layer, 0 to 3: attention input, attention output, MLP input, MLP output."""
        return 2 * (self.slot == "mlp") + (self.declaration.tp_split == "columns")


def declare_norm(model: Architecture, name: str) -> list[ParameterDeclaration]:
    """The weight and, for LayerNorm, the bias."""
    weight = ParameterDeclaration(f"{name}.weight", (model.hidden_size,), init_mean=1.0)
    bias = ParameterDeclaration(f"{name}.bias", (model.hidden_size,))
    return [weight, bias] if model.uses_layer_norm else [weight]


def declare_attention(model: Architecture) -> tuple[list[LinearDeclaration], LinearDeclaration]:
    """The query, key and value projections, or one merged projection; and the output projection."""
    names = model.module_names
    q_size = model.num_heads * model.head_dim
    kv_size = model.num_kv_heads * model.head_dim
    first_size = 3 * q_size if len(names.qkv) == 1 else q_size
    qkv = [LinearDeclaration(names.qkv[0], model.hidden_size, first_size, "rows", model.qkv_bias)]
    qkv += [LinearDeclaration(name, model.hidden_size, kv_size, "kv_heads", model.qkv_bias) for name in names.qkv[1:]]
    return qkv, LinearDeclaration(names.out, q_size, model.hidden_size, "columns", model.out_bias)


def declare_qk_norms(model: Architecture) -> list[ParameterDeclaration]:
    names = model.module_names.qk_norms if model.qk_norm else ()
    return [ParameterDeclaration(f"{name}.weight", (model.head_dim,), init_mean=1.0) for name in names]


def declare_mlp(model: Architecture) -> tuple[list[LinearDeclaration], LinearDeclaration]:
    """The gate and up projections, or the up projection alone; and the down projection."""
    up = [
        LinearDeclaration(name, model.hidden_size, model.intermediate_size, "rows", model.mlp_bias)
        for name in model.module_names.up
    ]
    return up, LinearDeclaration(
        model.module_names.down, model.intermediate_size, model.hidden_size, "columns", model.mlp_bias
    )


def declare_router(model: Architecture, moe: MoeSpec) -> ParameterDeclaration:
    return ParameterDeclaration(
        f"{model.module_names.router}.weight", (moe.num_experts, model.hidden_size), init_std=model.init_std
    )


def declare_expert(model: Architecture, moe: MoeSpec, index: int) -> tuple[list[LinearDeclaration], LinearDeclaration]:
    up = [
        LinearDeclaration(name.format(index), model.hidden_size, moe.intermediate_size, "rows")
        for name in model.module_names.expert_up
    ]
    return up, LinearDeclaration(
        model.module_names.expert_down.format(index), moe.intermediate_size, model.hidden_size, "columns"
    )


def declare_layer(model: Architecture, layer_index: int) -> tuple[LayerEntry, ...]:
    """Return every parameter of a layer. Names are relative to the layer."""
    return _declare_blocks(model, model.get_layer_blocks(layer_index), model.get_layer_moe(layer_index))


@functools.lru_cache(256)
def _declare_blocks(model: Architecture, blocks: LayerBlocks, moe: MoeSpec | None) -> tuple[LayerEntry, ...]:
    entries = [] if blocks.layer else list(_declare_builtin_blocks(model, blocks, moe))
    for slot, block in blocks.get_blocks().items():
        entries += [LayerEntry(slot, declaration) for declaration in block.declare_parameters()]
    return tuple(entries)


def _declare_builtin_blocks(model: Architecture, blocks: LayerBlocks, moe: MoeSpec | None) -> Iterator[LayerEntry]:
    builtin: dict[str, list[Declaration]] = {}
    if not blocks.attention_norm:
        builtin["attention_norm"] = [*declare_norm(model, model.module_names.attention_norm)]
    if not blocks.attention:
        qkv, output = declare_attention(model)
        builtin["attention"] = [*qkv, output, *declare_qk_norms(model)]
    if not blocks.mlp_norm:
        builtin["mlp_norm"] = [*declare_norm(model, model.module_names.mlp_norm)]
    if moe:
        builtin["mlp"] = [declare_router(model, moe)]
    elif not blocks.mlp:
        up, down = declare_mlp(model)
        builtin["mlp"] = [*up, down]
    for slot, declarations in builtin.items():
        yield from (LayerEntry(slot, declaration) for declaration in declarations)
    if moe:
        for expert_index in range(moe.num_experts):
            up, down = declare_expert(model, moe, expert_index)
            yield from (LayerEntry("mlp", declaration, expert_index) for declaration in (*up, down))


def get_shard_count(model: Architecture, declaration: Declaration, tp: int) -> int:
    """Return the number of distinct shards. Key-value heads are replicated when there are fewer than `tp`."""
    if declaration.tp_split is None:
        return 1
    return min(tp, model.num_kv_heads) if declaration.tp_split == "kv_heads" else tp


def count_local_elements(model: Architecture, declaration: Declaration, tp: int) -> tuple[int, int]:
    """Return the elements on one tensor-parallel rank: of a linear layer's weight, and of anything else."""
    shard_count = get_shard_count(model, declaration, tp)
    element_count = math.prod(declaration.shape) // shard_count
    if isinstance(declaration, ParameterDeclaration):
        return 0, element_count
    bias_shard_count = 1 if declaration.tp_split == "columns" else shard_count
    return element_count, declaration.has_bias * declaration.out_features // bias_shard_count


def estimate_custom_block_cost(model: Architecture, layer_index: int, seq_len: float) -> BlockCost:
    """Return the sum of the costs that the layer's custom blocks declare."""
    costs = [block.estimate_cost(seq_len) for block in model.get_layer_blocks(layer_index).get_blocks().values()]
    return BlockCost(sum(cost.forward_flops for cost in costs), sum(cost.saved_element_count for cost in costs))
