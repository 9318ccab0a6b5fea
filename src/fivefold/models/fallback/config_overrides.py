"""Applies `model.overrides` to the config of a model that is not built in, so that transformers honours each key."""

import copy
import difflib
from typing import Any

from fivefold.utils.errors import UserError

_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")
"""Accepted at the top level, but transformers prefers their values inside `rope_parameters`."""
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def apply_overrides(stored: dict[str, Any], config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """`config` is `stored` as transformers reads it.

    A sub-config such as `text_config` is merged key by key. A top-level key of the language model applies to it.
    """
    settings = copy.deepcopy(stored)
    direct_overrides, nested_overrides = _split_overrides(config, overrides)
    for section, section_overrides in nested_overrides.items():
        sub_config = getattr(config, section)
        settings[section] = apply_overrides(settings.get(section) or {}, sub_config, section_overrides)

    for key, value in direct_overrides.items():
        if not _has_setting(config, key):
            known_keys = config.to_dict() | config.get_text_config().to_dict()
            nearest = difflib.get_close_matches(key, known_keys, n=1, cutoff=0)[0]
            raise UserError(
                f"model.overrides: {config.model_type} has no setting '{key}'; the nearest known one is '{nearest}'"
            )
        canonical_key = config.attribute_map.get(key, key)
        for synonym, target in config.attribute_map.items():
            if target == canonical_key:
                settings.pop(synonym, None)
        settings[canonical_key] = copy.deepcopy(value)

    if "num_hidden_layers" in direct_overrides and "layer_types" not in direct_overrides:
        settings.pop("layer_types", None)
    _override_rope(settings, config, direct_overrides)
    return settings


def _has_setting(config: Any, key: str) -> bool:
    return hasattr(config, key) or (key in _ROPE_KEYS and bool(getattr(config, "rope_parameters", None)))


def _split_overrides(config: Any, overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Returns the overrides of this config, and those of each sub-config."""
    direct_overrides = {}
    nested_overrides: dict[str, dict[str, Any]] = {}
    text_config = getattr(config, "text_config", None)
    for key, value in overrides.items():
        if isinstance(value, dict) and hasattr(getattr(config, key, None), "attribute_map"):
            nested_overrides.setdefault(key, {}).update(value)
            continue
        is_text_setting = key != "model_type" and text_config is not None and _has_setting(text_config, key)
        if is_text_setting:
            nested_overrides.setdefault("text_config", {})[key] = value
        if not is_text_setting or hasattr(config, key):
            direct_overrides[key] = value
    return direct_overrides, nested_overrides


def _override_rope(settings: dict[str, Any], config: Any, overrides: dict[str, Any]) -> None:
    stored_rope = getattr(config, "rope_parameters", None) or {}
    replaced_section = next((key for key in _ROPE_SECTIONS if key in overrides), None)
    if replaced_section:
        for section in set(_ROPE_SECTIONS) - overrides.keys():
            settings.pop(section, None)
        # Replacing the section must not reset the base frequency to the family's default.
        inherited = {key: stored_rope[key] for key in _ROPE_KEYS if key in stored_rope}
        settings[replaced_section] = inherited | (settings[replaced_section] or {}) or None
    for section in _ROPE_SECTIONS:
        rope = settings.get(section)
        if isinstance(rope, dict) and not any(isinstance(value, dict) for value in rope.values()):
            rope.update({key: overrides[key] for key in _ROPE_KEYS if key in overrides})


def check_overrides(config: Any, overrides: dict[str, Any]) -> None:
    """Refuses a scalar override that transformers replaced while it built `config`."""
    direct_overrides, nested_overrides = _split_overrides(config, overrides)
    for section, section_overrides in nested_overrides.items():
        check_overrides(getattr(config, section), section_overrides)
    for key, value in direct_overrides.items():
        if not isinstance(value, int | float):
            continue
        rope = getattr(config, "rope_parameters", None)
        if key in _ROPE_KEYS and rope:
            sections = [section for section in rope.values() if isinstance(section, dict)] or [rope]
            actual_values = [section.get(key) for section in sections]
        else:
            actual_values = [getattr(config, key, value)]
        if value not in actual_values and not any(isinstance(actual, list | tuple) for actual in actual_values):
            raise UserError(
                f"model.overrides sets {key} to {value}, but transformers derives {actual_values[0]} from the other "
                f"settings of {config.model_type}. Override those instead"
            )
