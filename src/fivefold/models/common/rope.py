"""Rotary frequencies from a config.json's rope settings: plain, linear, Llama 3 and YaRN."""

import math
from typing import Any

import numpy as np

from fivefold.models.common.architecture import RotarySpec
from fivefold.utils.errors import UserError


def build_rotary_spec(settings: dict[str, Any], head_dim: int, max_positions: int) -> RotarySpec:
    rope_type = settings.get("rope_type", settings.get("type", "default"))
    if rope_type not in ("default", "linear", "llama3", "yarn"):
        raise UserError(f"rope_scaling of rope_type '{rope_type}' is not implemented; linear, llama3 and yarn are")
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise UserError(f"partial_rotary_factor {settings['partial_rotary_factor']} is not implemented")
    if layer_type := next((key for key, value in settings.items() if isinstance(value, dict)), None):
        raise UserError(f"rope_parameters has a section for {layer_type}; settings by layer type are not implemented")
    if head_dim % 2:
        raise UserError(f"rotary embeddings need an even head_dim, not {head_dim}")
    try:
        return _compute_rotary_spec(
            rope_type, settings, head_dim, settings.get("original_max_position_embeddings", max_positions)
        )
    except KeyError as error:
        raise UserError(f"rope_scaling of rope_type '{rope_type}' needs {error}") from None
    except (TypeError, ValueError, ZeroDivisionError):
        raise UserError(f"the rope settings are not valid: {settings}") from None


def _compute_rotary_spec(rope_type: str, settings: dict[str, Any], head_dim: int, trained_length: int) -> RotarySpec:
    theta = float(settings["rope_theta"])
    pair_indices = np.arange(head_dim // 2)
    base_frequencies = np.exp(-2 * pair_indices / head_dim * math.log(theta))
    if rope_type == "default":
        return RotarySpec(tuple(base_frequencies.tolist()))
    factor = float(settings["factor"])
    attention_factor = 1.0
    # Each rope type interpolates between a frequency (weight 0) and that frequency divided by `factor` (weight 1).
    if rope_type == "linear":
        interpolation = np.ones(len(pair_indices))
    elif rope_type == "llama3":
        rotation_count = trained_length * base_frequencies / (2 * math.pi)
        interpolation = (settings["high_freq_factor"] - rotation_count) / (
            settings["high_freq_factor"] - settings["low_freq_factor"]
        )
    else:
        ramp_start, ramp_stop = (
            head_dim * math.log(trained_length / (2 * math.pi * rotation_count), theta) / 2
            for rotation_count in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
        )
        if settings.get("truncate", True):
            ramp_start = math.floor(ramp_start)
            ramp_stop = math.ceil(ramp_stop)
        ramp_start = max(ramp_start, 0)
        ramp_stop = min(ramp_stop, head_dim - 1)
        interpolation = (pair_indices - ramp_start) / (ramp_stop - ramp_start or 1e-3)
        attention_factor = settings.get("attention_factor") or _get_yarn_attention_factor(settings, factor)
    interpolation = interpolation.clip(0, 1)
    frequencies = base_frequencies * (1 - interpolation + interpolation / factor)
    return RotarySpec(tuple(frequencies.tolist()), attention_factor)


def _get_yarn_attention_factor(settings: dict[str, Any], factor: float) -> float:
    log_scale = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + log_scale * settings["mscale"]) / (1 + log_scale * settings["mscale_all_dim"])
    return 1 + log_scale
