"""Llama."""

from fivefold.models.families.decoder import DECODER_DEFAULTS, build_decoder_architecture
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = DECODER_DEFAULTS | {
    "intermediate_size": 11008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
    "attention_bias": False,
    "mlp_bias": False,
}

FAMILY = ModelFamily(_DEFAULTS, build_decoder_architecture)
