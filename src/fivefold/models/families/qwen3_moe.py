"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from dataclasses import replace
from typing import Any

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.families.decoder import DECODER_DEFAULTS, build_decoder_architecture
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = DECODER_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "attention_bias": False,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return replace(build_decoder_architecture(settings, config), qk_norm=True)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture)
