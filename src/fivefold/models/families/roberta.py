"""RoBERTa: BERT with position ids that start after the padding id."""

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

_DEFAULTS = BERT_DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1, "eos_token_id": 2}
_NAMES = replace(
    make_bert_names("roberta", "Roberta"),
    transform="lm_head.dense",
    transform_norm="lm_head.layer_norm",
    head="lm_head.decoder",
    head_bias="lm_head.bias",
    parameter_order=(
        "token_embedding token_type_embedding embedding_norm position_embedding "
        "layer head_bias transform transform_norm"
    ),
)


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return replace(read_encoder_architecture(settings, config, _NAMES), positions_after_padding=True)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture, ENCODER_RESTRICTED_VALUES)
