"""A transformers causal language model that is not built in. transformers' own code runs it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from fivefold.checkpoint.formats import hf
from fivefold.config import RunConfig
from fivefold.config.registries import TASKS
from fivefold.models.common.architecture import ARCHITECTURE_SCHEMA, Architecture, ModuleNames
from fivefold.models.fallback.config_overrides import apply_overrides, check_overrides
from fivefold.models.families import MODEL_FAMILIES
from fivefold.utils.errors import UserError
from fivefold.utils.record_schema import RecordSchema

_BIDIRECTIONAL_SETTINGS = {
    "is_causal": (False,),
    "causal": (False,),
    "use_bidirectional_attention": (True, "all"),
    "attn_type": ("bi",),
    "model_type": ("cpmant",),
}
"""Settings under which a model in transformers' causal mapping attends to later tokens."""


@dataclass(frozen=True)
class TransformersModel(Architecture):
    """The sizes approximate the model as a standard transformer, and are used only for estimates."""

    serialized_config: str = ""
    """The config keys that affect the training result, as JSON."""
    semantics_version: int = 2
    """A run stored by 0.1.0 resumes with version 1, in which transformers' defaults decide on auxiliary losses,
    attention soft-capping and length-dependent rope, and weight decay applies to a vision tower."""


TRANSFORMERS_MODEL_SCHEMA = RecordSchema(
    TransformersModel,
    ARCHITECTURE_SCHEMA.keys | {"serialized_config": "settings", "semantics_version": "semantics_version"},
    excluded=ARCHITECTURE_SCHEMA.excluded,
)


def _decode_float(entry: dict[str, Any]) -> Any:
    """transformers writes a non-finite float as `{"__float__": "Infinity"}`."""
    is_float = entry.keys() == {"__float__"} and entry["__float__"] in ("Infinity", "-Infinity", "NaN")
    return float(entry["__float__"]) if is_float else entry


def build_transformers_config(settings: dict[str, Any]) -> Any:
    import transformers

    try:
        return transformers.AutoConfig.for_model(**json.loads(json.dumps(settings), object_hook=_decode_float))
    except Exception as error:  # transformers' validators raise their own exception types
        raise UserError(f"transformers refuses the model's config.json: {str(error).strip()}") from None


def read_transformers_model(run: RunConfig) -> TransformersModel | None:
    """Return None for a built-in family, or for a model that transformers cannot run as a causal language model."""
    try:
        directory = hf.resolve_model_directory(run.model.source, [hf.CONFIG_FILE], "model.source")
        stored = json.loads((directory / hf.CONFIG_FILE).read_bytes())
        settings = stored | run.model.overrides
        family = settings["model_type"]
    except (OSError, ValueError, TypeError, KeyError):
        return None
    if not isinstance(family, str) or family in MODEL_FAMILIES or not TASKS[run.task].is_causal:
        return None
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    if family not in CLASSES:
        return None
    _check_options_supported(run, family, settings)
    stored["model_type"] = family
    config = build_transformers_config(apply_overrides(stored, build_transformers_config(stored), run.model.overrides))
    check_overrides(config, run.model.overrides)
    text_config = config.get_text_config()
    if not getattr(text_config, "is_decoder", True) and (
        hasattr(text_config, "type_vocab_size") or family == "bert-generation"
    ):
        raise UserError(f"this {family} is an encoder, which would see the tokens that it is to predict")
    for key, values in _BIDIRECTIONAL_SETTINGS.items():
        if getattr(text_config, key, None) in values:
            raise UserError(
                f"the model's config.json sets {key} to {getattr(text_config, key)!r}, so the model would see the "
                "tokens that it is to predict"
            )
    settings = json.loads(config.to_json_string()) | {"architectures": [CLASSES[family]]}
    return _estimate_architecture(text_config, settings, _serialize_settings(settings))


def untie_transformers_model(model: TransformersModel) -> TransformersModel:
    config = hf.untie_config(model.hf_config)
    return replace(model, tie_word_embeddings=False, hf_config=config, serialized_config=_serialize_settings(config))


def _serialize_settings(config: dict[str, Any]) -> str:
    ignored_keys = ("transformers_version", "architectures", "dtype", "use_cache")
    return json.dumps({key: value for key, value in config.items() if key not in ignored_keys}, sort_keys=True)


def _check_options_supported(run: RunConfig, family: str, settings: dict[str, Any]) -> None:
    unsupported_options = {f"parallel.{axis}": getattr(run.parallel, axis) > 1 for axis in ("tp", "pp", "cp", "ep")}
    unsupported_options |= {"parallel.auto": run.parallel.auto, "optimizer.base_width": run.optimizer.base_width}
    unsupported_options |= {"model.qk_norm": run.model.qk_norm, "model.lora": run.model.lora}
    unsupported_options |= {
        "device: xla": str(run.device) == "xla",
        f"precision: {run.precision}": run.precision in ("fp8", "int8"),
    }
    unsupported_options |= {"offload_activations": run.offload_activations}
    unsupported_options |= {"quantization_config": settings.get("quantization_config")}
    if key := next((key for key, is_set in unsupported_options.items() if is_set), None):
        raise UserError(
            f"{key} does not work with {family}, which runs on transformers' own code, with parallel.dp and "
            f"parallel.zero. The built-in families are: {', '.join(MODEL_FAMILIES)}"
        )


def _estimate_architecture(config: Any, hf_config: dict[str, Any], serialized_config: str) -> TransformersModel:
    def get_size(default: int, *keys: str) -> int:
        values = (getattr(config, key, None) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), default)

    hidden_size = get_size(1024, "hidden_size", "d_model")
    num_layers = get_size(1, "num_hidden_layers")
    num_heads = get_size(1, "num_attention_heads")
    eos_token_id = getattr(config, "eos_token_id", None)
    if isinstance(eos_token_id, list):
        eos_token_id = eos_token_id[0] if eos_token_id else None
    intermediate_size = get_size(4 * hidden_size, "intermediate_size", "ffn_dim")
    has_learned_positions = not any(getattr(config, key, None) for key in ("rope_parameters", "alibi"))
    return TransformersModel(
        module_names=ModuleNames(up=("up",)) if intermediate_size == 4 * hidden_size else ModuleNames(),
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=get_size(num_heads, "num_key_value_heads"),
        head_dim=get_size(max(1, hidden_size // num_heads), "head_dim"),
        intermediate_size=intermediate_size,
        activation="silu",
        norm_eps=0.0,
        tie_word_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        init_std=0.0,
        sliding_windows=(None,) * num_layers,
        attention_scales=(1.0,) * num_layers,
        hf_config=hf_config,
        num_learned_positions=get_size(0, "max_position_embeddings") * has_learned_positions,
        eos_token_id=eos_token_id if isinstance(eos_token_id, int) and 0 <= eos_token_id < config.vocab_size else None,
        serialized_config=serialized_config,
    )
