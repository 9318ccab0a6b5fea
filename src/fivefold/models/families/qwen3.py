"""Qwen3: Llama with qk-norm."""

from dataclasses import replace
from typing import Any

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.families.decoder import DECODER_DEFAULTS, build_decoder_architecture
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = DECODER_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
    "head_dim": 128,
    "attention_bias": False,
}


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return replace(build_decoder_architecture(settings, config), qk_norm=True)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture)
