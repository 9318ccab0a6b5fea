"""GPT-2."""

from typing import Any

from fivefold.models.common.architecture import Architecture, ModuleNames
from fivefold.models.common.config_reader import MAX_LAYERS, ConfigReader
from fivefold.models.families.decoder import COMMON_DEFAULTS
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = COMMON_DEFAULTS | {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "n_positions": 1024,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-05,
    "tie_word_embeddings": True,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
    "eos_token_id": 50256,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
_NAMES = ModuleNames(
    base_prefix="transformer",
    token_embedding="transformer.wte",
    position_embedding="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}",
    attention_norm="ln_1",
    mlp_norm="ln_2",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    is_transposed=True,
    layer_order="attention_norm attention mlp_norm mlp",
)


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    width, heads, layers = (
        settings.get_size("n_embd"),
        settings.get_head_count("n_head", "n_embd"),
        settings.get_size("n_layer", maximum=MAX_LAYERS),
    )
    scale = (width // heads) ** -0.5 if settings.get_bool("scale_attn_weights") else 1.0
    by_depth = settings.get_bool("scale_attn_by_inverse_layer_idx")
    return Architecture(
        module_names=_NAMES,
        vocab_size=settings.get_size("vocab_size"),
        hidden_size=width,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=width // heads,
        intermediate_size=settings.get_size("n_inner", 4 * width),
        activation=settings.get_activation("activation_function"),
        norm_eps=settings.get_dropout_rate("layer_norm_epsilon"),
        tie_word_embeddings=settings.get_bool("tie_word_embeddings"),
        init_std=settings.get("initializer_range", int | float, 0.02),
        sliding_windows=(None,) * layers,
        attention_scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        hf_config=config,
        num_learned_positions=settings.get_size("n_positions"),
        uses_layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        scale_init_by_depth=True,
        embedding_dropout=settings.get_dropout_rate("embd_pdrop"),
        attention_dropout=settings.get_dropout_rate("attn_pdrop"),
        residual_dropout=settings.get_dropout_rate("resid_pdrop"),
        attention_output_dropout=settings.get_dropout_rate("resid_pdrop"),
    )


FAMILY = ModelFamily(_DEFAULTS, _build_architecture)
