"""DistilBERT: BERT with its own config keys, no token types and no dropout after attention."""

from dataclasses import replace
from typing import Any

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.config_reader import ConfigReader
from fivefold.models.families.encoder import (
    BERT_DEFAULTS,
    ENCODER_DEFAULTS,
    ENCODER_RESTRICTED_VALUES,
    make_bert_names,
    read_encoder_architecture,
)
from fivefold.models.families.model_family import ModelFamily

_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_DEFAULTS = ENCODER_DEFAULTS | {key: BERT_DEFAULTS[bert_key] for bert_key, key in _KEYS.items()}
_DEFAULTS |= {"n_layers": 6, "qa_dropout": 0.1, "sinusoidal_pos_embds": False}
_NAMES = replace(
    make_bert_names("distilbert", "DistilBert"),
    token_type_embedding="",
    layer="distilbert.transformer.layer.{}",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up=("ffn.lin1",),
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
    transform="vocab_transform",
    transform_norm="vocab_layer_norm",
    head="vocab_projector",
    head_bias="vocab_projector.bias",
    parameter_order="token_embedding position_embedding embedding_norm layer transform transform_norm",
)


def _build_architecture(settings: ConfigReader, config: dict[str, Any]) -> Architecture:
    return replace(read_encoder_architecture(settings, config, _NAMES, _KEYS), attention_output_dropout=0.0)


FAMILY = ModelFamily(_DEFAULTS, _build_architecture, ENCODER_RESTRICTED_VALUES)
