"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace
from typing import Any

from fivefold.models.common.architecture import Architecture, ModuleNames
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.families.decoder import DECODER_DEFAULTS, build_decoder_architecture
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = DECODER_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": None,
    "eos_token_id": 2,
    "rms_norm_eps": 1e-05,
    "rope_theta": 1000000.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}
_NAMES = ModuleNames(
    router="block_sparse_moe.gate",
    expert_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    expert_down="block_sparse_moe.experts.{}.w2",
)


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return replace(build_decoder_architecture(settings, config), module_names=_NAMES)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture)
