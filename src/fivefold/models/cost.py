"""Cost estimates for a model: parameter counts, FLOPs and activation memory."""

import fnmatch
import functools
from collections.abc import Sequence

from fivefold.checkpoint.formats.peft.adapters import LORA_A_SUFFIX
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.block_declaration import ParameterDeclaration
from fivefold.models.common.layer_declaration import count_local_elements, declare_layer, estimate_custom_block_cost
from fivefold.models.common.lora import LinearShape, is_lora_target, iterate_linear_shapes


def mlp_width(model: Architecture, layer: int) -> int:
    """Return the intermediate size of a layer's MLP, summed over the experts that one token is routed to."""
    moe = model.get_layer_moe(layer)
    return moe.intermediate_size * moe.num_experts_per_token if moe else model.intermediate_size


def layer_parameters(model: Architecture, layer: int) -> int:
    """Count the weight elements of the layer's linear layers only."""
    return sum(count_local_elements(model, entry.declaration, 1)[0] for entry in declare_layer(model, layer))


def count_parameters(model: Architecture) -> int:
    table_count = 1 if model.tie_word_embeddings or model.head_type == "span" else 2
    row_count = table_count * model.vocab_size + model.num_learned_positions + model.type_vocab_size
    if model.head_type == "masked_token":
        row_count += model.hidden_size  # the dense transform before the head
    embedding_count = row_count * model.hidden_size
    return embedding_count + sum(layer_parameters(model, layer) for layer in range(model.num_layers))


def is_any_trainable(model: Architecture, frozen: Sequence[str], *modules: str) -> bool:
    """Return whether the weight of any of `modules` is trainable. `frozen` holds the patterns of `model.freeze`."""
    return not model.lora and not all(_is_frozen(f"{name}.weight", frozen) for name in modules)


def _is_frozen(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_embedding_trainable(model: Architecture, frozen: Sequence[str], module: str) -> bool:
    """A tied embedding is frozen if a pattern in `frozen` matches either of its names."""
    names = (model.module_names.token_embedding, model.module_names.head) if model.tie_word_embeddings else (module,)
    return all(is_any_trainable(model, frozen, name) for name in names)


def is_adapter_trainable(model: Architecture, frozen: Sequence[str], linear: LinearShape) -> bool:
    is_adapted = is_lora_target(model.lora, linear.module, linear.expert)
    return is_adapted and not _is_frozen(linear.module + LORA_A_SUFFIX, frozen)


@functools.lru_cache(16)
def count_frozen_prefix_layers(model: Architecture, frozen: tuple[str, ...]) -> int:
    """Count the leading layers that need no backward pass, because they and all earlier modules are frozen."""
    names = model.module_names
    other_modules = filter(None, (names.position_embedding, names.token_type_embedding, names.embedding_norm))
    if is_embedding_trainable(model, frozen, names.token_embedding) or is_any_trainable(model, frozen, *other_modules):
        return 0
    for layer in range(model.num_layers):
        parameter_names = [
            f"{names.layer.format(layer)}.{entry.declaration.name}"
            for entry in declare_layer(model, layer)
            if isinstance(entry.declaration, ParameterDeclaration)
        ]
        if not model.lora and not all(_is_frozen(name, frozen) for name in parameter_names):
            return layer
        if any(
            is_any_trainable(model, frozen, linear.module) or is_adapter_trainable(model, frozen, linear)
            for linear in iterate_linear_shapes(model, layer)
        ):
            return layer
    return model.num_layers


@functools.lru_cache(2**12)
def _get_matmul_flops(model: Architecture, layer: int, frozen: tuple[str, ...]) -> float:
    """Each linear layer runs a matmul for its output, its input gradient and, if trainable, its weight gradient."""
    pass_count = 1 + (layer >= count_frozen_prefix_layers(model, frozen))
    moe = model.get_layer_moe(layer)
    total_flops = 0.0
    for linear in iterate_linear_shapes(model, layer):
        matmul_count = pass_count + is_any_trainable(model, frozen, linear.module)
        multiply_count = linear.out_features * linear.in_features * matmul_count
        if model.lora and is_lora_target(model.lora, linear.module, linear.expert):
            adapter_matmul_count = pass_count + is_adapter_trainable(model, frozen, linear)
            multiply_count += model.lora.rank * (linear.out_features + linear.in_features) * adapter_matmul_count
        token_fraction = moe.num_experts_per_token / moe.num_experts if moe and linear.expert is not None else 1
        total_flops += 2 * multiply_count * token_fraction
    return total_flops


def get_layer_flops(model: Architecture, layer: int, context: float, frozen: Sequence[str] = ()) -> float:
    """Return the forward and backward FLOPs of a token with `context` preceding tokens in its document.

    Masked attention scores are not counted. In an encoder, the token also attends to `context` following tokens.
    """
    key_count = min(context + 1, model.sliding_windows[layer] or context + 1) if model.is_causal else 2 * context + 1
    forward_flops = estimate_custom_block_cost(model, layer, 2 * context + 1).forward_flops
    if model.has_builtin_attention(layer):
        forward_flops += 4 * model.num_heads * model.head_dim * key_count
    pass_count = 1 if layer < count_frozen_prefix_layers(model, tuple(frozen)) else 3
    return _get_matmul_flops(model, layer, tuple(frozen)) + forward_flops * pass_count


def get_mean_key_count(model: Architecture, layer: int, length: int) -> float:
    """Return the mean number of keys that a token attends to in a document of `length` tokens."""
    window_size = min(length, model.sliding_windows[layer] or length)
    return window_size - window_size * (window_size - 1) / (2 * length) if model.is_causal else length


def get_head_flops(model: Architecture, frozen: Sequence[str] = ()) -> float:
    """Return the head's forward and backward FLOPs for one labeled token."""
    if model.head_type == "span":
        return 12 * model.hidden_size
    names = model.module_names
    output_count = model.vocab_size * (2 + is_embedding_trainable(model, frozen, names.head))
    if model.head_type == "masked_token":
        output_count += model.hidden_size * (2 + is_any_trainable(model, frozen, names.transform))
    return 2 * output_count * model.hidden_size


def get_label_fraction(model: Architecture, mask_rate: float = 0.15) -> float:
    """Return the fraction of tokens for which vocabulary logits are computed."""
    return {"next_token": 1.0, "masked_token": mask_rate, "span": 0.0}[model.head_type]


def estimate_layer_activation_bytes(model: Architecture, layer: int, itemsize: int, recompute: str) -> int:
    """Estimate the activation bytes that one token saves in one layer, for any implementation.

    `planner/activation_memory.py` has the exact figure for the fused kernels.
    """
    if recompute == "full":
        return 4 * model.hidden_size
    moe = model.get_layer_moe(layer)
    intermediate_size = mlp_width(model, layer)
    qk_size = (model.num_heads + model.num_kv_heads) * model.head_dim
    saved_count = (2 + model.qk_norm) * qk_size + (1 + model.has_gated_mlp) * intermediate_size
    if moe:
        saved_count += 2 * moe.num_experts_per_token * model.hidden_size
    if recompute == "none":
        saved_count += 2 * model.hidden_size + intermediate_size  # the norm and activation outputs
    return 8 * model.hidden_size + itemsize * saved_count
