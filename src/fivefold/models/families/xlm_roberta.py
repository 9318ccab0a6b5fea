"""XLM-RoBERTa: RoBERTa under other class names."""

from dataclasses import replace
from typing import Any

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.families.encoder import ENCODER_RESTRICTED_VALUES
from fivefold.models.families.model_family import ModelFamily
from fivefold.models.families.roberta import FAMILY as ROBERTA_FAMILY

_DEFAULTS = ROBERTA_FAMILY.defaults | {"vocab_size": 30522}


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    architecture = ROBERTA_FAMILY.build_architecture(settings, config)
    return replace(architecture, module_names=replace(architecture.module_names, class_prefix="XLMRoberta"))


FAMILY = ModelFamily(_DEFAULTS, _build_architecture, ENCODER_RESTRICTED_VALUES)
