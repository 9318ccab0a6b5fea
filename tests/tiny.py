"""Tiny models and run files for the tests."""

import json

from fivefold.config import load_config
from fivefold.distributed.layout import choose_layout
from fivefold.models.common.lora import apply_lora_config, randomize_lora_b
from fivefold.models.families import MODEL_FAMILIES, parse_architecture
from fivefold.models.families.encoder import attach_task_head
from fivefold.training.job import Job

SHAPE = {
    "vocab_size": 257,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": SHAPE
    | {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 500.0, "pad_token_id": 3}
    | {"rope_scaling": {"rope_type": "llama3"} | LLAMA3},
    "llama-biased": SHAPE
    | {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_key_value_heads": 1}
    | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mistral": SHAPE | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": SHAPE
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "qwen3": SHAPE | {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "vocab_size": 257, "n_embd": 24, "n_layer": 3, "n_head": 4, "n_positions": 512}
    | {"initializer_range": 0.1, "scale_attn_by_inverse_layer_idx": True, "bos_token_id": 256, "eos_token_id": 256},
    "mixtral": SHAPE | {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.1},
    "qwen3-moe": SHAPE
    | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
    | {"mlp_only_layers": [1], "router_aux_loss_coef": 0.1, "tie_word_embeddings": True},
}
BERT = {key: value for key, value in SHAPE.items() if key not in ("num_key_value_heads", "head_dim")} | {
    "vocab_size": 259
}
ENCODERS = {family: BERT | {"model_type": family} for family in ("bert", "megatron-bert", "roberta", "xlm-roberta")} | {
    "distilbert": {"model_type": "distilbert", "vocab_size": 259, "dim": 24, "hidden_dim": 40, "n_layers": 3}
    | {"n_heads": 4, "initializer_range": 0.1}
}
TEXT = "".join(f"Line {n}: the quick brown fox number {n * n % 97} jumps over {n % 7} lazy dogs.\n" for n in range(400))


def make_job(family="llama", overrides=None, **settings):
    """Return a job that reads no files. Sections of `settings` are merged into the defaults."""
    base_config = {
        "model": {"source": "unused", "init": "random"},
        "data": {"seq_len": 24},
        "batch": {"global_size": 5},
    }
    base_config |= {"precision": "fp32", "device": "cpu", "compile": False, "task": get_default_task(family)}
    config = load_config(merge_configs(base_config, settings))
    architecture = attach_task_head(parse_architecture((MODELS | ENCODERS)[family], overrides), config.task)
    architecture = (
        randomize_lora_b(apply_lora_config(architecture, config.model)) if config.model.lora else architecture
    )
    return Job(config, architecture, choose_layout(config, architecture, None))


def make_run_config(directory, family="llama", **settings):
    """Return a run config dict, and write its model config and training text to `directory`."""
    (directory / family).mkdir(exist_ok=True)
    (directory / family / "config.json").write_text(json.dumps((MODELS | ENCODERS)[family]))
    (directory / "text.txt").write_text(TEXT)
    base_config = {
        "model": {"source": str(directory / family), "init": "random"},
        "data": {"train": str(directory / "text.txt"), "tokenizer": "bytes", "seq_len": 32},
        "batch": {"global_size": 6},
        "optimizer": {"lr": 3e-3},
        "task": get_default_task(family),
        "steps": 6,
        "device": "cpu",
        "precision": "fp32",
        "output": str(directory / "out"),
    }
    return merge_configs(base_config, settings)


def get_default_task(family):
    return "masked_lm" if family in ENCODERS else "causal_lm"


def get_config_without_dropout(family):
    """Return the config.json of `family` with dropout rates and auxiliary loss coefficients set to 0."""
    settings = (MODELS | ENCODERS)[family]
    return settings | {
        key: 0.0 for key in MODEL_FAMILIES[settings["model_type"]].defaults if "drop" in key or "aux_loss" in key
    }


def merge_configs(base_config, changes):
    return base_config | {k: base_config.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
