"""The registry of model families, and the parsing of a Hugging Face config.json into an Architecture.

The families' defaults are transformers' own, repeated because importing it takes seconds. A test compares the two.
"""

import difflib
from dataclasses import replace
from typing import Any

from fivefold.checkpoint.formats.hf import CONFIG_SYNONYMS
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.block_validation import check_layer_blocks
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.common.lora import read_lora_spec
from fivefold.models.families import (
    bert,
    distilbert,
    gpt2,
    llama,
    megatron_bert,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    roberta,
    xlm_roberta,
)
from fivefold.models.families.model_family import ModelFamily
from fivefold.utils.errors import UserError
from fivefold.utils.registry import Registry

MODEL_FAMILIES = Registry[ModelFamily]("model family")
MODEL_FAMILIES.register_builtin("llama", llama.FAMILY)
MODEL_FAMILIES.register_builtin("mistral", mistral.FAMILY)
MODEL_FAMILIES.register_builtin("mixtral", mixtral.FAMILY)
MODEL_FAMILIES.register_builtin("qwen2", qwen2.FAMILY)
MODEL_FAMILIES.register_builtin("qwen3", qwen3.FAMILY)
MODEL_FAMILIES.register_builtin("qwen3_moe", qwen3_moe.FAMILY)
MODEL_FAMILIES.register_builtin("gpt2", gpt2.FAMILY)
MODEL_FAMILIES.register_builtin("bert", bert.FAMILY)
MODEL_FAMILIES.register_builtin("megatron-bert", megatron_bert.FAMILY)
MODEL_FAMILIES.register_builtin("roberta", roberta.FAMILY)
MODEL_FAMILIES.register_builtin("xlm-roberta", xlm_roberta.FAMILY)
MODEL_FAMILIES.register_builtin("distilbert", distilbert.FAMILY)

# Settings that change the computation, each with the values at which it has no effect.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({},),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "router_jitter_noise": (0,),
}
_NEUTRAL_KEYS = ("bos_token_id", "use_cache", "architectures", "dtype", "output_router_logits", "model_type")


def register_model_family(model_type: str, family: ModelFamily, *, replace: bool = False) -> None:
    """Make `family` the implementation of every config.json with this `model_type`."""
    if not isinstance(family, ModelFamily):
        raise UserError(f"register_model_family: family must be a ModelFamily, not {type(family).__name__}")
    MODEL_FAMILIES.register(model_type, family, replace=replace)


def get_model_family(model_type: str) -> ModelFamily:
    """Return a registered family, for example to derive another from it."""
    return MODEL_FAMILIES.get_entry(model_type)


def parse_architecture(config: dict[str, Any], overrides: dict[str, Any] | None = None) -> Architecture:
    config = _apply_overrides(config, overrides or {})
    family = MODEL_FAMILIES[config["model_type"]]
    # A family implements the keys that it has defaults for.
    restricted_values = {key: values for key, values in _NOT_IMPLEMENTED.items() if key not in family.defaults}
    for key, allowed_values in {**restricted_values, **family.restricted_values}.items():
        if config.get(key) not in (None, *allowed_values):
            raise UserError(f"the model's config.json sets {key} to {config[key]!r}, which is not implemented")
    settings = ConfigReader(config, family.defaults)
    model = family.build_architecture(settings, config)
    if model.num_heads % model.num_kv_heads:
        raise UserError(
            f"num_key_value_heads ({model.num_kv_heads}) must divide num_attention_heads ({model.num_heads})"
        )
    check_layer_blocks(model)
    eos_token_id = settings.get("eos_token_id", int | list)
    if isinstance(eos_token_id, list):
        eos_token_id = eos_token_id[0] if eos_token_id else None
    if not (isinstance(eos_token_id, int) and 0 <= eos_token_id < model.vocab_size):
        eos_token_id = None
    return replace(model, eos_token_id=eos_token_id, lora=read_lora_spec(config))


def enable_qk_norm(model: Architecture) -> Architecture:
    """Return the Qwen3 architecture that equals `model` plus qk-norm, so that its export loads in transformers."""
    unsupported_error = UserError(
        f"model.qk_norm: transformers has no model like this {model.hf_config['model_type']} with qk-norm"
    )
    if not model.rotary:
        raise unsupported_error
    family = "qwen3_moe" if model.moe else "qwen3"
    source_defaults = MODEL_FAMILIES[model.hf_config["model_type"]].defaults
    source_values = ConfigReader(model.hf_config, source_defaults).values
    shared_values = {key: value for key, value in source_values.items() if key in MODEL_FAMILIES[family].defaults}
    config = model.hf_config | shared_values | {"model_type": family, "head_dim": model.head_dim}
    config |= {"architectures": ["Qwen3MoeForCausalLM" if model.moe else "Qwen3ForCausalLM"]}
    config |= {
        "num_key_value_heads": model.num_kv_heads,
        "use_sliding_window": any(model.sliding_windows),
        "max_window_layers": 0,
    }
    if model.moe:
        config |= {"moe_intermediate_size": model.moe.intermediate_size, "norm_topk_prob": model.moe.normalizes_gates}
    qwen3_model = parse_architecture(config)
    if qwen3_model != replace(model, qk_norm=True, module_names=qwen3_model.module_names):
        raise unsupported_error
    return qwen3_model


def _apply_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    family = overrides.get("model_type", config.get("model_type"))
    if not isinstance(family, str) or family not in MODEL_FAMILIES:
        raise UserError(
            f"model_type '{family}' is not supported; these are: {', '.join(MODEL_FAMILIES)}. "
            "To use a family of your own, import the module that registers it, or pass it with --plugin"
        )

    defaults = MODEL_FAMILIES[family].defaults
    family_keys = {common_key: key for key, common_key in CONFIG_SYNONYMS.items() if key in defaults}

    def rename_synonyms(settings: dict[str, Any]) -> dict[str, Any]:
        return {family_keys.get(key, key): value for key, value in settings.items()}

    config = rename_synonyms(config)
    overrides = rename_synonyms(overrides)
    known_keys = [*defaults, *config, *_NOT_IMPLEMENTED, *_NEUTRAL_KEYS]
    # config.json may hold settings of another family, which transformers ignores. An override must have an effect.
    other_family_keys = {key for other_family in MODEL_FAMILIES.values() for key in other_family.defaults}
    other_family_keys -= {*defaults, "eos_token_id"}
    known_keys = [key for key in known_keys if key not in other_family_keys]
    known_keys += MODEL_FAMILIES[family].restricted_values
    for key in overrides.keys() - known_keys:
        nearest = difflib.get_close_matches(key, known_keys, n=1, cutoff=0)[0]
        raise UserError(f"model.overrides: {family} has no setting '{key}'; the nearest known one is '{nearest}'")
    for key in ("rope_scaling", "rope_parameters"):
        rope = overrides.get(key)
        if isinstance(rope, dict) and "factor" in rope and not rope.keys() & {"rope_type", "type"}:
            raise UserError(f"model.overrides: {key}.factor has no effect without {key}.rope_type")
    # A saved config stores values derived from other keys, which would silently take precedence over an override.
    if overrides.keys() & {"num_hidden_layers", "use_sliding_window", "max_window_layers"}:
        config.pop("layer_types", None)
    if overrides.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
        for key in ("rope_parameters", "rope_scaling"):
            if isinstance(config.get(key), dict):
                config[key] = dict(config[key])
                top_level_theta = config.get("rope_theta", defaults["rope_theta"])
                config["rope_theta"] = config[key].pop("rope_theta", top_level_theta)
                if overrides.keys() & {"rope_scaling", "rope_parameters"}:
                    del config[key]
    return config | overrides
