"""Every layout matches one process: initial weights bitwise; gradients, norm and three steps within 1e-5."""

import itertools
import re
from functools import partial

import layout_comparison
import pytest
from layout_comparison import LayoutResults, make_case, make_random_case

pytestmark = pytest.mark.schedule_first

AXES = ("dp", "tp", "pp", "cp", "ep")
NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
MICRO_SIZE_ONE = {"global_size": 5, "micro_size": 1}
CASES = {}

for axes in [*itertools.combinations(AXES, 1), *itertools.combinations(AXES, 2)]:
    parallel = dict.fromkeys(axes, 2)
    if "ep" in axes:
        parallel["dp"] = 4 if "dp" in axes else 1 if "cp" in axes else 2
        CASES["x".join(axes)] = make_case("mixtral", parallel)
        CASES["x".join(axes) + "-dropout"] = make_case("qwen3-moe", parallel, {"attention_dropout": 0.2})
    else:
        CASES["x".join(axes)] = make_case("llama", parallel)
        CASES["x".join(axes) + "-dropout"] = make_case("gpt2", parallel)
ALL_AXES = dict.fromkeys(AXES, 2) | {"zero": 3}
CASES["all-five"] = make_case("qwen3-moe", ALL_AXES, batch=MICRO_SIZE_ONE)
CASES["all-five-dropout"] = make_case("mixtral", ALL_AXES | {"zero": 1}, {"attention_dropout": 0.2})

for zero in range(4):
    for micro_size in (4, 1):
        batch = {"global_size": 7, "micro_size": micro_size}
        CASES[f"zero{zero}-micro{micro_size}"] = make_case("llama", {"dp": 2, "zero": zero}, batch=batch)
    CASES[f"zero{zero}-tied-pipeline"] = make_case(
        "llama", {"dp": 2, "pp": 2, "zero": zero}, batch=MICRO_SIZE_ONE, steps=5
    )
    CASES[f"zero{zero}-hybrid"] = make_case("mixtral", {"dp": 4, "ep": 2, "zero": zero, "shard_size": 2})
    CASES[f"zero{zero}-offload"] = make_case(
        "llama", {"dp": 2, "zero": zero, "offload": "optimizer"}, batch=MICRO_SIZE_ONE
    )
    CASES[f"zero{zero}-gpu-collectives"] = make_case(
        "mixtral",
        {"dp": 2, "tp": 2, "ep": 2, "zero": zero},
        prepare=layout_comparison.use_library_collectives,
        batch=MICRO_SIZE_ONE,
    )
CASES["offload-parameters"] = make_case("gpt2", {"dp": 2, "zero": 3, "offload": "parameters"})

for schedule in ("afab", "1f1b", "interleaved", "zero_bubble", "dualpipev"):
    pipeline = {"pp": 2, "schedule": schedule}
    CASES[schedule] = make_case("gpt2", pipeline, batch={"global_size": 7, "micro_size": 1})
    CASES[f"{schedule}-one-micro-batch"] = make_case("qwen2", pipeline, batch={"micro_size": 5})
    CASES[f"{schedule}-zero3"] = make_case(
        "llama", pipeline | {"dp": 2, "zero": 3}, batch=MICRO_SIZE_ONE, recompute="full"
    )
    CASES[f"{schedule}-pp4"] = make_case("llama", pipeline | {"pp": 4}, {"num_hidden_layers": 7}, batch=MICRO_SIZE_ONE)

for context in ("ring", "ulysses"):
    long_data = {"seq_len": 600}  # several tiles on each rank
    CASES[f"{context}-long"] = make_case(
        "mistral", {"cp": 2, "context": context}, {"sliding_window": 150}, data=long_data, steps=1
    )
    CASES[f"{context}-cp4"] = make_case("qwen2", {"cp": 4, "context": context}, {"attention_dropout": 0.1})
    CASES[f"{context}-ragged"] = make_case("gpt2", {"cp": 2, "context": context}, data={"packing": False})
    one_label = partial(layout_comparison.make_rows_with_few_labels, [1, 0, 0, 0, 0])
    CASES[f"{context}-one-label"] = make_case("llama", {"cp": 2, "context": context}, read_rows=one_label)
    isolated_label = layout_comparison.make_rows_with_isolated_label
    CASES[f"{context}-isolated-label"] = make_case("llama", {"cp": 2, "context": context}, read_rows=isolated_label)

for is_enabled in (True, False):
    CASES[f"sequence-parallel-{is_enabled}"] = make_case(
        "qwen3", {"tp": 2, "sequence_parallel": is_enabled}, steps=10, recompute="selective"
    )
CASES["fewer-kv-heads-than-ranks"] = make_case("qwen2", {"tp": 4})
CASES["one-kv-head-zero2"] = make_case("llama-biased", {"tp": 2, "dp": 2, "zero": 2})
CASES["gpt2-vocabulary"] = make_case("gpt2", {"tp": 2}, NO_DROPOUT | {"vocab_size": 50257}, steps=1)
CASES["z-loss"] = make_case("llama", {"tp": 2}, z_loss=0.05)
CASES["experts-under-tp"] = make_case("mixtral", {"tp": 2})
CASES["frozen-parts"] = make_case(
    "mixtral", {"dp": 2, "ep": 2, "zero": 2}, model={"freeze": ["*k_proj*", "*experts.[01].*"]}
)
CASES["frozen-first-stage"] = make_case("mistral", {"pp": 2}, model={"freeze": ["*embed*", "*layers.*"]})

sparse = partial(layout_comparison.make_rows_with_few_labels, [1, 3, 9, 15])
for name, parallel in {"accumulation": {"tp": 2}, "dp": {"dp": 2}, "pp": {"pp": 2}}.items():
    CASES[f"uneven-labels-{name}"] = make_case(
        "llama", parallel, read_rows=sparse, batch={"global_size": 4, "micro_size": 1}
    )
# Twelve token assignments among sixteen experts: some experts are idle on one rank only, and at least four on both.
for name, parallel in {"zero3": {"zero": 3}, "ep": {"ep": 2}}.items():
    few_tokens = {"batch": {"global_size": 2}, "data": {"seq_len": 3}}
    CASES[f"idle-experts-{name}"] = make_case("mixtral", {"dp": 2} | parallel, {"num_local_experts": 16}, **few_tokens)

# Adam and Muon normalise, which amplifies rounding error in near-zero gradients. A large eps prevents that.
ADAMW, MUON = {"name": "adamw", "lr": 0.01, "eps": 1e-3}, {"name": "muon", "lr": 0.003, "eps": 1e-3}
CASES["adamw"] = make_case("gpt2", {"dp": 2, "tp": 2, "zero": 1}, optimizer=ADAMW)
CASES["sgd-momentum"] = make_case(
    "llama", {"dp": 2, "zero": 2}, optimizer=layout_comparison.SGD | {"momentum": 0.9, "weight_decay": 0}
)
for name, (family, parallel) in {
    "zero0": ("llama", {"dp": 2}),
    "zero1": ("llama", {"dp": 2, "zero": 1}),
    "zero2": ("gpt2", {"dp": 2, "zero": 2}),
    "zero3": ("llama", {"dp": 2, "zero": 3}),
    "tp-pp": ("llama-biased", {"tp": 2, "pp": 2}),
    "tp-ep": ("mixtral", {"tp": 2, "dp": 2, "ep": 2, "zero": 3}),
}.items():
    CASES[f"muon-{name}"] = make_case(family, parallel, optimizer=MUON)

for name, (family, parallel) in {
    "zero3": ("bert", {"dp": 2, "zero": 3}),
    "tp": ("roberta", {"tp": 2}),
    "pp": ("distilbert", {"pp": 2}),
    "ring": ("bert", {"cp": 2}),
    "ulysses": ("megatron-bert", {"cp": 2, "context": "ulysses"}),
    "tp-cp": ("distilbert", {"tp": 2, "cp": 2, "sequence_parallel": False}),
    "pp-zero2": ("bert", {"pp": 2, "dp": 2, "zero": 2, "schedule": "zero_bubble"}),
}.items():
    CASES[f"masked-{name}"] = make_case(family, parallel, recompute="selective" if "tp" in name else "none")
    CASES[f"spans-{name}"] = make_case(
        family, parallel, task="question_answering", data={"packing": False}, z_loss=0.01
    )

CASES |= {f"random-{seed}": make_random_case(seed, max_world_size=4) for seed in range(16)}
FAULTY_CASES = {"broken": make_case("llama", {"tp": 2}, prepare=layout_comparison.skip_replica_reduction)}
SLOW_CASE_PATTERN = (
    r"all-five-dropout|zero[012]-(hybrid|gpu)|zero[013]-offload|(afab|inter|zero_b).*-(pp4|one)|spans-[ptu]|random-1"
)
SLOW_CASES = {name: CASES.pop(name) for name in list(CASES) if re.match(SLOW_CASE_PATTERN, name)}
LAYOUT_RESULTS = LayoutResults(CASES | FAULTY_CASES)
SLOW_LAYOUT_RESULTS = LayoutResults(
    SLOW_CASES | {f"draw-{seed}": make_random_case(seed, max_world_size=8) for seed in range(100, 200)}
)


@pytest.mark.parametrize("name", CASES)
def test_layout_gives_the_one_process_result(name):
    assert max(LAYOUT_RESULTS[name].values()) < 1e-5, (LAYOUT_RESULTS[name], CASES[name][0].config)


def test_comparison_detects_a_missing_reduction():
    assert LAYOUT_RESULTS["broken"]["gradient"] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_LAYOUT_RESULTS.cases)
def test_rarer_cases_and_a_hundred_random_layouts(name):
    assert max(SLOW_LAYOUT_RESULTS[name].values()) < 1e-5, (
        SLOW_LAYOUT_RESULTS[name],
        SLOW_LAYOUT_RESULTS.cases[name][0].config,
    )
