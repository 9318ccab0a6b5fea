"""The workloads of `gpu.py` and `gpu_model.py`: a config.json, a batch shape, and rows of random tokens."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

LORA_RANK = 16
MASK_RATE = 0.15


@dataclass(frozen=True)
class GpuWorkload:
    model: dict
    seq_len: int
    global_size: int
    micro_size: int
    """The rows of a micro-batch under `batch.micro_size: auto` on an 80 GB GPU. The warm-up is given it."""
    peer_micro_size: int
    is_packed: bool = False
    uses_lora: bool = False
    timed_step_count: int = 4

    @property
    def is_masked(self):
        return self.model["model_type"] == "bert"

    @property
    def token_count(self):
        return self.global_size * self.seq_len

    @property
    def layer_count(self):
        return self.model["num_hidden_layers"]

    @property
    def token_range(self):
        return range(10, min(30000, self.model["vocab_size"]))

    def replace_layer_count(self, layer_count):
        return replace(self, model=self.model | {"num_hidden_layers": layer_count})

    def write_model(self, directory):
        config = dict(self.model)
        if config["model_type"] == "gpt2":
            config["n_layer"] = config.pop("num_hidden_layers")
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "config.json").write_text(json.dumps(config))

    def write_rows(self, path, step_count):
        generator = random.Random(0)
        remaining_token_count = step_count * self.token_count
        with open(path, "w") as file:
            while remaining_token_count > 0:
                length = self.seq_len
                if self.is_packed:
                    length = min(length, 8 + int(generator.lognormvariate(6.2, 1.0)))
                token_ids = generator.choices(self.token_range, k=length)
                row = {"input_ids": token_ids}
                if self.is_masked:
                    row["labels"] = [token if generator.random() < MASK_RATE else -100 for token in token_ids]
                file.write(json.dumps(row) + "\n")
                remaining_token_count -= length

    def make_run_config(self, model_directory, rows_path, device):
        """Everything else is at its default."""
        model = {"source": str(model_directory), "init": "random"}
        if self.uses_lora:
            model["lora"] = {"rank": LORA_RANK}
        data = {"train": str(rows_path), "seq_len": self.seq_len, "packing": self.is_packed}
        data["cache_dir"] = str(Path(rows_path).with_name("cache"))
        return {
            "task": "masked_lm" if self.is_masked else "causal_lm",
            "model": model,
            "data": data,
            "batch": {"global_size": self.global_size},
            "steps": 100_000,
            "checkpoint": {"every": 0},
            "device": device,
        }


def make_decoder(vocab_size, hidden_size, intermediate_size, layer_count, head_count, kv_head_count, **other_keys):
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "tie_word_embeddings": True,
        "max_position_embeddings": 65536,
        "eos_token_id": 2,
    }
    return config | other_keys


LLAMA_1B3 = make_decoder(131072, 2048, 8192, 16, 32, 32)
LLAMA_8B = make_decoder(128256, 4096, 14336, 32, 32, 8, tie_word_embeddings=False)
QWEN2_1B5 = make_decoder(151936, 1536, 8960, 28, 12, 2, model_type="qwen2")
QWEN3_06B = make_decoder(151936, 1024, 3072, 28, 16, 8, model_type="qwen3", head_dim=128)
QWEN3_MOE = make_decoder(32000, 2048, 6144, 3, 32, 4, model_type="qwen3_moe", head_dim=128, tie_word_embeddings=False)
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "num_hidden_layers": 12}
GPT2 |= {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
BERT_LARGE = {"model_type": "bert", "vocab_size": 30522, "num_hidden_layers": 24, "hidden_size": 1024}
BERT_LARGE |= {"num_attention_heads": 16, "intermediate_size": 4096}

TINY_LLAMA = make_decoder(256, 64, 128, 2, 4, 2)
TINY_MOE = TINY_LLAMA | {"model_type": "qwen3_moe", "head_dim": 16}
TINY_MOE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TINY_BERT = {"model_type": "bert", "vocab_size": 256, "num_hidden_layers": 2, "hidden_size": 64}
TINY_BERT |= {"num_attention_heads": 4, "intermediate_size": 128}

WORKLOADS = {
    # Its last 20 steps include one on which the monitor samples.
    "qwen3-0.6b": GpuWorkload(QWEN3_06B, 1024, 2, 2, 2, timed_step_count=40),
    "gpt2": GpuWorkload(GPT2, 1024, 128, 32, 64),
    "bert-128": GpuWorkload(BERT_LARGE, 128, 256, 256, 128),
    "bert-512": GpuWorkload(BERT_LARGE, 512, 64, 64, 32),
    "moe": GpuWorkload(QWEN3_MOE, 4096, 8, 4, 2),
    "llama-1b3": GpuWorkload(LLAMA_1B3, 4096, 16, 4, 2),
    "llama-1b3-packed": GpuWorkload(LLAMA_1B3, 4096, 16, 4, 2, is_packed=True),
    "qwen2.5-1.5b": GpuWorkload(QWEN2_1B5, 1024, 128, 16, 8),
    "llama-8b-6l": GpuWorkload(LLAMA_8B | {"num_hidden_layers": 6}, 8192, 4, 1, 1),
    "llama-8b-lora": GpuWorkload(LLAMA_8B, 4096, 4, 2, 1, uses_lora=True),
    # For testing the scripts and the CUDA path's control flow.
    "tiny": GpuWorkload(TINY_LLAMA, 32, 4, 2, 2, timed_step_count=20),
    "tiny-packed": GpuWorkload(TINY_LLAMA, 1024, 4, 2, 2, is_packed=True),
    "tiny-bert": GpuWorkload(TINY_BERT, 32, 4, 2, 2),
    "tiny-moe": GpuWorkload(TINY_MOE, 32, 4, 2, 2),
}
