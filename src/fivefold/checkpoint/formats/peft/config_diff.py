"""Finds the settings in which a run's config.json computes another function than its base model's."""

import re
from typing import Any

from fivefold.checkpoint.formats import hf

_INFERENCE_NEUTRAL_KEY = re.compile(
    r"architectures|initializer_range|use_cache|output_router_logits|router_aux_loss_coef|transformers_version"
    r"|(torch_)?dtype|(bos|eos)_token_id|id2label|label2id|_name_or_path|fivefold_.*|.*drop.*"
)
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def find_changed_settings(config: dict[str, Any], base_config: dict[str, Any]) -> dict[str, Any]:
    """Returns those of `config`'s settings that change the logits and that `base_config` does not have."""
    settings = _normalize_config(config)
    base_settings = _normalize_config(base_config)
    neutral_keys = set()
    if not settings.get("tie_word_embeddings"):
        neutral_keys.add("tie_word_embeddings")  # a frozen copy of the embedding gives the same logits
    if "roberta" not in str(config.get("model_type")):
        neutral_keys.add("pad_token_id")  # only RoBERTa derives positions from it
    if settings["rope_scaling"] is None:
        neutral_keys.add("max_position_embeddings")
    return {
        key: value
        for key, value in settings.items()
        if value != base_settings.get(key) and key not in neutral_keys and not _INFERENCE_NEUTRAL_KEY.fullmatch(key)
    }


def _normalize_config(config: dict[str, Any]) -> dict[str, Any]:
    """Maps each setting to its canonical key and representation."""
    settings = {hf.CONFIG_SYNONYMS.get(key, key): value for key, value in config.items() if key not in _ROPE_SECTIONS}
    settings["tie_word_embeddings"] = hf.ties_word_embeddings(config)
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        settings["rope_theta"] = rope.pop("rope_theta")
    rope_type = rope.pop("type", "default")
    rope_type = rope.setdefault("rope_type", rope_type)
    settings["rope_scaling"] = None if rope_type == "default" else rope
    return settings
