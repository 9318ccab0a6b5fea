"""Mistral: Llama with sliding-window attention."""

from fivefold.models.families.decoder import DECODER_DEFAULTS, build_decoder_architecture
from fivefold.models.families.model_family import ModelFamily

_DEFAULTS = DECODER_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "eos_token_id": 2,
    "layer_types": None,
}

FAMILY = ModelFamily(_DEFAULTS, build_decoder_architecture)
