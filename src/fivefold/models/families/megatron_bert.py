"""Megatron-BERT: BERT with pre-norm layers."""

from dataclasses import replace
from typing import Any

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.families.encoder import (
    BERT_DEFAULTS,
    ENCODER_RESTRICTED_VALUES,
    make_bert_names,
    read_encoder_architecture,
)
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = BERT_DEFAULTS | {
    "vocab_size": 29056,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
_NAMES = replace(
    make_bert_names("bert", "MegatronBert"),
    embedding_norm="",
    attention_norm="attention.ln",
    mlp_norm="ln",
    final_norm="bert.encoder.ln",
    layer_order="attention_norm attention mlp_norm mlp",
)


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return replace(read_encoder_architecture(settings, config, _NAMES), post_norm=False, scale_init_by_depth=True)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture, ENCODER_RESTRICTED_VALUES)
