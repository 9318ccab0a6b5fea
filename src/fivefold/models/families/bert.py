"""BERT."""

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

_DEFAULTS = BERT_DEFAULTS
_NAMES = make_bert_names("bert", "Bert")


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return read_encoder_architecture(settings, config, _NAMES)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture, ENCODER_RESTRICTED_VALUES)
