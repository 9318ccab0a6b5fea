"""Checks a PEFT adapter_config.json: every option is either implemented or refused by name."""

import re
from collections.abc import Iterable
from typing import Any

_IMPLEMENTED_OPTIONS = frozenset(
    [
        "base_model_name_or_path",
        "bias",
        "ensure_weight_tying",
        "exclude_modules",
        "init_lora_weights",
        "layers_pattern",
        "layers_to_transform",
        "lora_alpha",
        "lora_dropout",
        "modules_to_save",
        "peft_type",
        "r",
        "revision",
        "target_modules",
        "task_type",
        "use_rslora",
    ]
)
_IGNORED_OPTIONS = frozenset(
    [
        "auto_mapping",
        "fan_in_fan_out",  # PEFT replaces it by what each layer's class requires
        "inference_mode",
        "peft_version",
        "runtime_config",
        # These only parameterize another option, which is checked.
        "astra_config",
        "corda_config",
        "eva_config",
        "loftq_config",
        "lora_ga_config",
        "megatron_core",
        "qalora_group_size",
    ]
)
_OPTIONS_DISABLED_WHEN_EMPTY = ("rank_pattern", "alpha_pattern", "megatron_config")
"""For any other option, an empty section selects a variant with its default settings."""
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The others change the frozen weights or the forward pass."""


def find_unsupported_option(config: dict[str, Any]) -> str | None:
    """An option that this module does not know is unsupported unless it is switched off."""
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        return "init_lora_weights"
    if config.get("bias", "none") not in ("none", "all", "lora_only"):
        return "bias"
    for key, value in config.items():
        is_disabled = (
            value is None or value is False or value == [] or (key in _OPTIONS_DISABLED_WHEN_EMPTY and not value)
        )
        if not is_disabled and key not in _IMPLEMENTED_OPTIONS | _IGNORED_OPTIONS:
            return key
    return None


def is_saved_module(config: dict[str, Any], name: str) -> bool:
    """Whether `modules_to_save` covers this module or tensor."""
    segments = name.split(".")
    parents = (".".join(segments[:count]) for count in range(1, len(segments) + 1))
    return any(parent.endswith(tuple(config.get("modules_to_save") or ())) for parent in parents)


def find_excluding_option(config: dict[str, Any], module: str) -> str | None:
    """Returns the option by which PEFT would ignore this module's stored adapter."""
    if _matches_module(config.get("exclude_modules"), module):
        return "exclude_modules"
    targets = config.get("target_modules")
    if targets is None or targets == "all-linear":
        return None
    if not _matches_module(targets, module):
        return "target_modules"
    layer_indices = config.get("layers_to_transform")
    if layer_indices in (None, []) or isinstance(targets, str) or module in targets:
        return None
    if isinstance(layer_indices, int):
        layer_indices = [layer_indices]
    patterns = config.get("layers_pattern") or [r"[^.]*"]
    if isinstance(patterns, str):
        patterns = [patterns]
    matches = (re.search(rf"(?:^|\.)(?:{pattern})\.(?P<index>\d+)\.", module) for pattern in patterns)
    match = next(filter(None, matches), None)
    return None if match and int(match["index"]) in layer_indices else "layers_to_transform"


def _matches_module(patterns: str | Iterable[str] | None, module: str) -> bool:
    """A string is a regular expression, and a list holds names or their trailing segments."""
    if isinstance(patterns, str):
        return re.fullmatch(patterns, module) is not None
    return any(f".{module}".endswith(f".{pattern}") for pattern in patterns or ())
