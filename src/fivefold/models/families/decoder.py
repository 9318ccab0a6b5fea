"""The config.json keys that Llama and the families derived from it share."""

from typing import Any

from fivefold.models.common.architecture import Architecture, ModuleNames, MoeSpec
from fivefold.models.common.config_reader import MAX_LAYERS, ConfigReader
from fivefold.models.common.rope import build_rotary_spec
from fivefold.utils.errors import UserError

COMMON_DEFAULTS: dict[str, Any] = {
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "eos_token_id": None,
}
DECODER_DEFAULTS = COMMON_DEFAULTS | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "rope_parameters": None,
}


def build_decoder_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    hidden_size = settings.get_size("hidden_size")
    num_heads = settings.get_size("num_attention_heads")
    num_layers = settings.get_size("num_hidden_layers", maximum=MAX_LAYERS)
    head_dim = settings.get_size("head_dim", hidden_size // num_heads)
    rope = settings.get("rope_scaling", dict) or settings.get("rope_parameters", dict, {})
    if trained_length := config.get("original_max_position_embeddings"):  # transformers prefers the top-level key
        rope = rope | {"original_max_position_embeddings": trained_length}
    vocab_size = settings.get_size("vocab_size")
    pad_token_id = settings.get("pad_token_id", int)
    return Architecture(
        module_names=ModuleNames(),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=settings.get_size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        intermediate_size=settings.get_size("intermediate_size"),
        activation=settings.get_activation("hidden_act"),
        norm_eps=settings.get_dropout_rate("rms_norm_eps"),
        tie_word_embeddings=settings.get_bool("tie_word_embeddings"),
        init_std=settings.get("initializer_range", int | float, 0.02),
        sliding_windows=_read_sliding_windows(settings, num_layers),
        attention_scales=(head_dim**-0.5,) * num_layers,
        hf_config=config,
        rotary=build_rotary_spec(
            {"rope_theta": settings.get("rope_theta")} | rope, head_dim, settings.get_size("max_position_embeddings")
        ),
        qkv_bias=settings.get_bool("attention_bias"),
        out_bias=settings.get_bool("attention_bias"),
        mlp_bias=settings.get_bool("mlp_bias"),
        attention_dropout=settings.get_dropout_rate("attention_dropout"),
        moe=_read_moe_spec(settings, num_layers) if "num_local_experts" in settings.values else None,
        pad_token_id=pad_token_id + vocab_size if pad_token_id is not None and pad_token_id < 0 else pad_token_id,
    )


def _read_sliding_windows(settings: ConfigReader, num_layers: int) -> tuple[int | None, ...]:
    if settings.get("sliding_window") is None or not settings.get("use_sliding_window", bool, True):
        return (None,) * num_layers
    full_attention_layer_count = settings.get("max_window_layers", int, 0)
    layer_types = settings.get("layer_types", list) or [
        "full_attention" if layer < full_attention_layer_count else "sliding_attention" for layer in range(num_layers)
    ]
    if len(layer_types) != num_layers or any(
        layer_type not in ("full_attention", "sliding_attention") for layer_type in layer_types
    ):
        raise UserError(
            f"layer_types must name full_attention or sliding_attention for each of the {num_layers} layers"
        )
    return tuple(
        settings.get_size("sliding_window") if layer_type == "sliding_attention" else None for layer_type in layer_types
    )


def _read_moe_spec(settings: ConfigReader, num_layers: int) -> MoeSpec | None:
    num_experts = settings.get_size("num_local_experts")
    sparse_step = settings.get_size("decoder_sparse_step", 1)
    dense_layer_indices = set(settings.get("mlp_only_layers", list, []))
    layer_indices = frozenset(range(sparse_step - 1, num_layers, sparse_step)) - dense_layer_indices
    moe = MoeSpec(
        num_experts=num_experts,
        num_experts_per_token=settings.get_size("num_experts_per_tok", maximum=num_experts),
        intermediate_size=settings.get_size("moe_intermediate_size", settings.get_size("intermediate_size")),
        normalizes_gates=settings.get("norm_topk_prob", bool, True),
        aux_loss_coefficient=settings.get("router_aux_loss_coef", int | float, 0.0),
        layer_indices=layer_indices,
    )
    return moe if layer_indices else None
