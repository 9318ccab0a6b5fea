"""What the encoder families share: BERT's config keys and module names, and the task heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fivefold.config.registries import TASKS
from fivefold.models.common.architecture import Architecture, ModuleNames
from fivefold.models.common.config_reader import MAX_LAYERS, ConfigReader
from fivefold.utils.errors import UserError

ENCODER_DEFAULTS = {"vocab_size": 30522, "max_position_embeddings": 512, "initializer_range": 0.02, "pad_token_id": 0}
BERT_DEFAULTS = ENCODER_DEFAULTS | {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "eos_token_id": None,
}
ENCODER_RESTRICTED_VALUES: dict[str, tuple[Any, ...]] = {
    "is_causal": (False,),
    "is_decoder": (False,),
    "position_embedding_type": ("absolute",),
    "tie_word_embeddings": (True,),
}


def make_bert_names(base: str, class_prefix: str) -> ModuleNames:
    return ModuleNames(
        base_prefix=base,
        class_prefix=class_prefix,
        token_embedding=f"{base}.embeddings.word_embeddings",
        position_embedding=f"{base}.embeddings.position_embeddings",
        token_type_embedding=f"{base}.embeddings.token_type_embeddings",
        embedding_norm=f"{base}.embeddings.LayerNorm",
        layer=f"{base}.encoder.layer.{{}}",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        out="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up=("intermediate.dense",),
        down="output.dense",
        mlp_norm="output.LayerNorm",
        layer_order="attention attention_norm mlp mlp_norm",
        final_norm="",
        transform="cls.predictions.transform.dense",
        transform_norm="cls.predictions.transform.LayerNorm",
        head="cls.predictions.decoder",
        head_bias="cls.predictions.bias",
    )


def read_encoder_architecture(
    settings: ConfigReader, config: dict[str, Any], names: ModuleNames, keys: Mapping[str, str] | None = None
) -> Architecture:
    """Build a post-norm encoder. `keys` maps BERT's config keys to the family's, where they differ."""

    def get_key(bert_key: str) -> str:
        return (keys or {}).get(bert_key, bert_key)

    num_layers = settings.get_size(get_key("num_hidden_layers"), maximum=MAX_LAYERS)
    num_heads = settings.get_head_count(get_key("num_attention_heads"), get_key("hidden_size"))
    dropout = settings.get_dropout_rate(get_key("hidden_dropout_prob"))
    head_dim = settings.get_size(get_key("hidden_size")) // num_heads
    return Architecture(
        module_names=names,
        vocab_size=settings.get_size("vocab_size"),
        hidden_size=settings.get_size(get_key("hidden_size")),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=head_dim,
        intermediate_size=settings.get_size(get_key("intermediate_size")),
        activation=settings.get_activation(get_key("hidden_act")),
        norm_eps=settings.get_dropout_rate("layer_norm_eps") or 1e-12,
        tie_word_embeddings=True,
        init_std=settings.get("initializer_range", int | float, 0.02),
        sliding_windows=(None,) * num_layers,
        attention_scales=(head_dim**-0.5,) * num_layers,
        hf_config=config,
        num_learned_positions=settings.get_size("max_position_embeddings"),
        uses_layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        embedding_dropout=dropout,
        attention_dropout=settings.get_dropout_rate(get_key("attention_probs_dropout_prob")),
        attention_output_dropout=dropout,
        residual_dropout=dropout,
        span_dropout=settings.get_dropout_rate("qa_dropout"),
        head_type="masked_token",
        is_causal=False,
        post_norm=True,
        type_vocab_size=settings.get_size("type_vocab_size") if names.token_type_embedding else 0,
        pad_token_id=settings.get("pad_token_id", int),
    )


def attach_task_head(model: Architecture, task_name: str) -> Architecture:
    """Return the model with the head of the registered task `task_name`."""
    task = TASKS.get_entry(task_name)
    if model.is_causal != task.is_causal:
        family = model.hf_config["model_type"]
        model_kind = "a decoder" if model.is_causal else "an encoder"
        matching_names = " or ".join(name for name, other in TASKS.items() if other.is_causal == model.is_causal)
        raise UserError(f"task is {task_name}, but {family} is {model_kind}: set task to {matching_names}")
    return task.configure_architecture(model)


def set_model_class(model: Architecture, class_suffix: str) -> Architecture:
    """Return the encoder with a config.json that names this transformers class and has no classification labels."""
    config = {key: value for key, value in model.hf_config.items() if key not in ("id2label", "label2id", "num_labels")}
    config["architectures"] = [f"{model.module_names.class_prefix}{class_suffix}"]
    return replace(model, hf_config=config)
