"""Tiny configs of families that run on transformers' own code, and run files for pretrained sources."""

import json

import tiny
import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16, "patch_size": 2}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
CONFIGS = {
    "qwen3_5": {"text_config": SIZES | LINEAR_ATTENTION, "vision_config": VISION},
    "qwen3_5_moe": {"text_config": SIZES | LINEAR_ATTENTION | EXPERTS, "vision_config": VISION},
    "qwen3_next": SIZES | LINEAR_ATTENTION | EXPERTS,
    "gpt_oss": SIZES | LOCAL_EXPERTS,
    "olmoe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2},
    "jetmoe": {key: value for key, value in SIZES.items() if key != "num_attention_heads"} | LOCAL_EXPERTS,
    "llama4_text": SIZES | LOCAL_EXPERTS | {"intermediate_size_mlp": 24},
    "granitemoehybrid": SIZES | MAMBA | {"num_local_experts": 0, "layer_types": ["mamba", "attention"]},
    "bamba": SIZES | MAMBA | {"attn_layer_indices": [1]},
    "gemma2": SIZES,
    "gemma3": {"text_config": SIZES, "vision_config": SIGLIP, "mm_tokens_per_image": 1},
    "phi3": SIZES,
    "olmo2": SIZES,
    "hrm_text": SIZES,
    "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0},
}
INPUT_IDS = torch.randint(3, 64, (2, 11), generator=torch.Generator().manual_seed(0))


def save_source(directory, family, model_class=None, **changes):
    """Saves a random model of a fallback family or of one of `tiny`'s, and returns it."""
    settings = (
        CONFIGS[family] | {"model_type": family} if family in CONFIGS else tiny.get_config_without_dropout(family)
    )
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings | changes)))
    is_multimodal = "vision_config" in settings
    default_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = (model_class or default_class).from_config(config)
    model.save_pretrained(directory)
    return model.eval()


def make_run(directory, rows=None, **settings):
    """A run file that trains `directory/source` on rows of token ids, all of them in each step."""
    rows = INPUT_IDS.tolist() if rows is None else rows
    data_file = directory / "rows.jsonl"
    data_file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    run = {
        "model": {"source": str(directory / "source")},
        "data": {"train": str(data_file), "validation": str(data_file), "seq_len": 32, "packing": False},
        "batch": {"global_size": len(rows)},
        "optimizer": {"lr": 0.01},
        "schedule": {"name": "constant"},
        "steps": 1,
        "device": "cpu",
        "precision": "fp32",
        "compile": False,
        "output": str(directory / "run"),
    }
    return tiny.merge_configs(run, settings)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def compute_reference_loss(model_directory, rows=None, **options):
    """transformers' mean loss over the tokens, with each row passed alone to a newly loaded model."""
    rows = INPUT_IDS.tolist() if rows is None else rows
    total = 0.0
    for row in rows:
        model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, **options)
        input_ids = torch.tensor([row])
        total += model(input_ids, labels=input_ids, use_cache=False).loss.item() * (len(row) - 1)
    return total / sum(len(row) - 1 for row in rows)
