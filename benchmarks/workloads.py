"""What benchmarks/train.py runs: each suite's models, batches and implementations."""

from typing import NamedTuple


class BenchmarkCase(NamedTuple):
    title: str
    run_config: dict
    implementations: list
    """Pairs of a name and a `parallel` section. A fivefold name may end in run file overrides."""
    steps: int
    is_ragged: bool = False


def make_llama_config(vocab_size, hidden_size, intermediate_size, num_layers, num_heads, num_kv_heads, **overrides):
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    shape = dict(
        zip(
            keys.split(), (vocab_size, hidden_size, intermediate_size, num_layers, num_heads, num_kv_heads), strict=True
        )
    )
    return {"model_type": "llama", "max_position_embeddings": 8192, "tie_word_embeddings": True} | shape | overrides


def make_run_config(model, batch_size, seq_len, **overrides):
    settings = {
        "model": {"source": model, "init": "random"},
        "data": {"seq_len": seq_len},
        "batch": {"global_size": batch_size},
    }
    return settings | {"precision": "bf16", "device": "cpu"} | overrides


def make_single_rank_entries(*peers):
    return [(name, {}) for name in ("fivefold", *peers)]


def make_parallel_entries(**parallel):
    return [("fivefold", parallel), ("DeepSpeed", parallel)]


LLAMA_40M = make_llama_config(32000, 512, 1408, 8, 8, 4)
UNTIED = make_llama_config(8192, 768, 2048, 8, 12, 4, tie_word_embeddings=False)
MIXTRAL = make_llama_config(8192, 512, 1024, 4, 8, 4, model_type="mixtral", num_local_experts=8)
BERT_6L = {"model_type": "bert", "num_hidden_layers": 6}
PEERS = "DeepSpeed", "transformers", "transformers, compiled"
TUNED_PEERS = "DeepSpeed, our allocator", "transformers, compiled, our allocator"
SCRIPTS = [("fivefold.deepspeed", {}), ("DeepSpeed", {})]
NEOX = make_llama_config(8192, 256, 1024, 4, 4, 4, model_type="gpt_neox")
DP = ("fivefold", {"dp": 2})

SUITES = {
    "llama-40m": [
        BenchmarkCase(
            "llama-40m, 4 x 512", make_run_config(LLAMA_40M, 4, 512), make_single_rank_entries(*PEERS, *TUNED_PEERS), 7
        )
    ],
    "smollm2": [
        BenchmarkCase(
            "SmolLM2-135M, 2 x 1,024",
            make_run_config("HuggingFaceTB/SmolLM2-135M", 2, 1024),
            make_single_rank_entries(*PEERS[::2]),
            7,
        )
    ],
    "zero": [
        BenchmarkCase(
            f"llama-40m, 4 x 512, ZeRO-{zero}",
            make_run_config(LLAMA_40M, 4, 512),
            make_parallel_entries(dp=2, zero=zero),
            5,
        )
        for zero in (1, 2, 3)
    ],
    "axes": [
        BenchmarkCase(
            "Width 768, 8 layers, 8 x 256",
            make_run_config(UNTIED, 8, 256),
            [DP, *make_parallel_entries(tp=2), *make_parallel_entries(pp=2)],
            4,
        ),
        BenchmarkCase(
            "llama-40m, 2 x 2,048",
            make_run_config(LLAMA_40M, 2, 2048),
            [DP, *(("fivefold", {"cp": 2, "context": c}) for c in ("ring", "ulysses"))],
            3,
        ),
        BenchmarkCase(
            "8 experts, 4 x 512", make_run_config(MIXTRAL, 4, 512), [DP, ("fivefold", {"dp": 2, "ep": 2})], 5
        ),
    ],
    "moe": [
        BenchmarkCase("8 experts, 4 x 512", make_run_config(MIXTRAL, 4, 512), make_single_rank_entries(*PEERS[1:]), 5)
    ],
    "bert": [
        BenchmarkCase(
            "bert-6l, 16 x 128",
            make_run_config(BERT_6L, 16, 128, task="masked_lm"),
            make_single_rank_entries(*PEERS),
            4,
        )
    ],
    "bert-long": [
        BenchmarkCase(
            "bert-6l, 4 x 512", make_run_config(BERT_6L, 4, 512, task="masked_lm"), make_single_rank_entries(*PEERS), 4
        )
    ],
    "bert-padded": [
        BenchmarkCase(
            "bert-6l, 24 x 32 to 128",
            make_run_config(BERT_6L, 24, 128, task="masked_lm"),
            make_single_rank_entries(*PEERS),
            4,
            True,
        )
    ],
    "fuse": [
        BenchmarkCase(
            "bert-6l, 16 x 128",
            make_run_config(BERT_6L, 16, 128, task="masked_lm"),
            [("Trainer, fused", {}), ("Trainer", {})],
            4,
        ),
        BenchmarkCase(
            "llama-40m, 4 x 512", make_run_config(LLAMA_40M, 4, 512), [("Trainer, fused", {}), ("Trainer", {})], 4
        ),
    ],
    "script": [
        BenchmarkCase("llama-40m, 4 x 512", make_run_config(LLAMA_40M, 4, 512), SCRIPTS, 5),
        BenchmarkCase("GPT-NeoX, which is not fused: width 256, 4 x 256", make_run_config(NEOX, 4, 256), SCRIPTS, 20),
    ],
    "int8": [
        BenchmarkCase(
            f"Width {hidden_size:,}, {num_layers} deep, 8 x 512",
            make_run_config(
                make_llama_config(8192, hidden_size, hidden_size * 11 // 4, num_layers, hidden_size // 128, 4), 8, 512
            ),
            [("fivefold precision=int8", {}), ("fivefold", {})],
            4,
        )
        for hidden_size, num_layers in ((1024, 4), (2048, 1))
    ],
    "shapes": [
        BenchmarkCase(title, settings, make_single_rank_entries("DeepSpeed", "transformers, compiled"), steps, ragged)
        for title, settings, steps, ragged in [
            (
                "Tiny: width 128, 4 layers, 8 x 128",
                make_run_config(make_llama_config(8192, 128, 384, 4, 4, 2), 8, 128),
                60,
                False,
            ),
            (
                "Wide: width 2,048, 1 layer, 2 x 512",
                make_run_config(make_llama_config(8192, 2048, 5632, 1, 16, 4), 2, 512),
                3,
                False,
            ),
            (
                "150,000 words, width 256, 2 x 512",
                make_run_config(make_llama_config(150_000, 256, 704, 2, 4, 2), 2, 512),
                3,
                False,
            ),
            (
                "Sequence 8,192, width 256",
                make_run_config(make_llama_config(8192, 256, 704, 2, 4, 2), 1, 8192),
                3,
                False,
            ),
            (
                "Short rows: 64 x 16 to 64, width 384",
                make_run_config(make_llama_config(8192, 384, 1024, 3, 6, 2), 64, 64),
                4,
                True,
            ),
            (
                "fp32: width 384, 4 x 256",
                make_run_config(make_llama_config(8192, 384, 1024, 3, 6, 2), 4, 256, precision="fp32"),
                4,
                False,
            ),
        ]
    ],
}
