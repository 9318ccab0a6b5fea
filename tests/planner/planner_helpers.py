"""Run files for the planner's tests."""

import json

import tiny


def make_llama_config(num_layers, hidden_size, num_heads, num_kv_heads, intermediate_size, vocab_size=128256):
    model_config = {
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "num_attention_heads": num_heads,
        "vocab_size": vocab_size,
    }
    return model_config | {
        "model_type": "llama",
        "num_key_value_heads": num_kv_heads,
        "intermediate_size": intermediate_size,
    }


SHAPES = {
    "small": make_llama_config(4, 256, 8, 4, 512, 1000),
    "8b": make_llama_config(32, 4096, 32, 8, 14336),
    "70b": make_llama_config(80, 8192, 64, 8, 28672),
    "405b": make_llama_config(126, 16384, 128, 8, 53248),
    "mixtral": {"model_type": "mixtral"},
    "bert": {"model_type": "bert"},
}


def make_run_config(directory, name="8b", **settings):
    """Return a run config without data files or output. Writes config.json, and no weights, under `directory`."""
    (directory / name).mkdir(exist_ok=True)
    (directory / name / "config.json").write_text(json.dumps(SHAPES[name]))
    config = {"model": {"source": str(directory / name)}, "data": {"seq_len": 4096}, "batch": {"global_size": 256}}
    if name == "bert":
        config |= {"task": "masked_lm", "data": {"seq_len": 512}}
    return tiny.merge_configs(config, settings)
