"""Checks of a family's own blocks: that their declarations are consistent, and that a layout can run them."""

import dataclasses
from collections import Counter

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.block_declaration import Block, Declaration, LinearDeclaration
from fivefold.models.common.layer_declaration import declare_layer, get_shard_count
from fivefold.utils.errors import UserError


def check_layer_blocks(model: Architecture) -> None:
    """Raise UserError if `model.layer_blocks` cannot be built."""
    if not model.layer_blocks:
        return
    if len(model.layer_blocks) != model.num_layers:
        raise UserError(
            f"layer_blocks has {len(model.layer_blocks)} entries, but the model has {model.num_layers} layers"
        )
    for layer_index, layer_blocks in enumerate(model.layer_blocks):
        blocks = layer_blocks.get_blocks()
        for slot, block in blocks.items():
            _check_block(slot, block)
        if "layer" in blocks and len(blocks) > 1:
            raise UserError(f"layer {layer_index}: LayerBlocks.layer cannot be combined with other blocks")
        if blocks and model.post_norm and "layer" not in blocks:
            raise UserError(
                f"layer {layer_index}: a post-norm model can only replace a whole layer (LayerBlocks.layer)"
            )
        if blocks.keys() & {"mlp", "layer"} and model.get_layer_moe(layer_index):
            raise UserError(f"layer {layer_index} has both a custom MLP and the built-in mixture of experts")
    for layer_index in range(model.num_layers):
        _check_unique_names(model, layer_index)


def _check_block(slot: str, block: Block) -> None:
    block_name = type(block).__name__
    if not isinstance(block, Block) or not dataclasses.is_dataclass(block):
        raise UserError(f"LayerBlocks.{slot} must be an instance of a dataclass that subclasses Block, not {block!r}")
    try:
        hash(block)
    except TypeError:
        raise UserError(f"block {block_name} must be a frozen dataclass with hashable fields") from None
    declarations = list(block.declare_parameters())
    for declaration in declarations:
        _check_declaration(block_name, declaration)
    splits = {declaration.tp_split for declaration in declarations} - {None}
    if splits and slot.endswith("norm"):
        raise UserError(f"block {block_name} is used as {slot}, whose parameters cannot have a tp_split")
    if splits and "columns" not in splits:
        raise UserError(f"block {block_name} has sharded parameters, so its output projection needs tp_split='columns'")


def _check_declaration(block_name: str, declaration: Declaration) -> None:
    if not isinstance(declaration, Declaration):
        raise UserError(f"block {block_name} declares {declaration!r}, not a ParameterDeclaration or LinearDeclaration")
    shape = declaration.shape
    description = f"parameter {declaration.name} of block {block_name}"
    if len(shape) not in (1, 2) or not all(isinstance(size, int) and size > 0 for size in shape):
        raise UserError(f"{description} has shape {shape}, but only non-empty vectors and matrices are supported")
    allowed_splits = (None, "rows", "kv_heads", "columns") if len(shape) == 2 else (None, "rows", "kv_heads")
    if declaration.tp_split not in allowed_splits:
        raise UserError(f"{description} has tp_split={declaration.tp_split!r}, expected one of {allowed_splits}")


def _check_unique_names(model: Architecture, layer_index: int) -> None:
    name_counts: Counter[str] = Counter()
    for _, declaration, _ in declare_layer(model, layer_index):
        name_counts[declaration.name] += 1
        if isinstance(declaration, LinearDeclaration):
            name_counts[f"{declaration.name}.weight"] += 1
            name_counts[f"{declaration.name}.bias"] += declaration.has_bias
    for name, count in name_counts.items():
        if count > 1:
            raise UserError(f"layer {layer_index} declares parameter {name} more than once")


def find_block_layout_error(model: Architecture, tp: int, cp: int) -> str | None:
    """Return why the model's custom blocks cannot run with these parallel sizes, or None if they can."""
    for layer_blocks in dict.fromkeys(model.layer_blocks):
        for block in layer_blocks.get_blocks().values():
            block_name = type(block).__name__
            if cp > 1 and not block.is_tokenwise:
                return f"parallel.cp is {cp}, but block {block_name} needs whole sequences (is_tokenwise is False)"
            for declaration in block.declare_parameters():
                size = declaration.shape[1 if declaration.tp_split == "columns" else 0]
                shard_count = get_shard_count(model, declaration, tp)
                if shard_count > 1 and size % (shard_count * declaration.tp_granularity):
                    return (
                        f"parallel.tp ({tp}) does not divide {declaration.name} of block {block_name} "
                        f"(size {size}, tp_granularity {declaration.tp_granularity})"
                    )
    return None
