"""LoRA under every layout gives the one-process result, and its checkpoints reshard."""

import pytest
import tiny
from layout_comparison import LayoutResults, make_case
from training import process_helpers

import fivefold
from fivefold.checkpoint import convert

MICRO_SIZE_ONE = {"global_size": 5, "micro_size": 1}
EXPERTS = {"targets": ["q_proj", "w1", "w2"]}


def make_lora_case(family, parallel, lora=None, freeze=(), **settings):
    model = {"lora": {"rank": 3} | (lora or {"dropout": 0.2}), "freeze": list(freeze)}
    return make_case(family, parallel, model=model, steps=2, **settings)


CASES = {
    "zero1": make_lora_case("qwen3", {"dp": 2, "zero": 1}, freeze=["*.1.self_attn.k_proj.*", "*.2.*"]),
    "zero2": make_lora_case("bert", {"dp": 2, "zero": 2}, task="question_answering", data={"packing": False}),
    "zero3": make_lora_case("llama", {"dp": 2, "zero": 3, "offload": "parameters"}, recompute="full"),
    "tp": make_lora_case("gpt2", {"tp": 2}, recompute="selective"),
    "tp-one-kv-head": make_lora_case(
        "llama-biased", {"tp": 2, "sequence_parallel": False}, {"targets": ["q_proj", "v_proj"]}
    ),
    "tp-encoder": make_lora_case("roberta", {"tp": 2}),
    "tp-experts": make_lora_case("qwen3-moe", {"tp": 2}, {"targets": ["up_proj", "gate_proj", "down_proj"]}),
    "pp": make_lora_case("llama", {"pp": 2, "schedule": "zero_bubble"}, batch=MICRO_SIZE_ONE),
    "pp-last-layer": make_lora_case("mistral", {"pp": 2}, {"targets": ["*.2.mlp.down_proj"]}),
    "ring": make_lora_case("qwen2", {"cp": 2}),
    "ulysses": make_lora_case("gpt2", {"cp": 2, "context": "ulysses"}),
    "ep": make_lora_case("mixtral", {"dp": 2, "ep": 2, "zero": 3}, EXPERTS),
    "ep-frozen-experts": make_lora_case("mixtral", {"dp": 2, "ep": 2}),
    "muon": make_lora_case("gpt2", {"tp": 2}, optimizer={"name": "muon", "lr": 0.003, "eps": 1e-3}),
}
ALL_AXES = dict.fromkeys(("dp", "tp", "pp", "cp", "ep"), 2) | {"zero": 3}
LAYOUT_RESULTS = LayoutResults(CASES | {"all-five": make_lora_case("mixtral", ALL_AXES, EXPERTS, batch=MICRO_SIZE_ONE)})


@pytest.mark.parametrize("name", [*CASES, pytest.param("all-five", marks=pytest.mark.slow)])
def test_layout_gives_the_one_process_result(name):
    assert max(LAYOUT_RESULTS[name].values()) < 1e-5, LAYOUT_RESULTS[name]


@pytest.mark.slow
def test_a_run_resumes_under_other_layouts(tmp_path):
    base = tiny.make_run_config(tmp_path, steps=1, schedule={"name": "constant"}, compile=False)
    convert(fivefold.train(base).checkpoint, tmp_path / "base", "hf")
    model = {"source": str(tmp_path / "base"), "init": "pretrained", "lora": {"rank": 2, "dropout": 0.1}}
    reference_config, resumed_config = (
        process_helpers.replace_output(base, name, model=model, steps=6) for name in ("whole", "cut")
    )
    fivefold.train(reference_config)
    process_helpers.run_training(resumed_config, steps=2, parallel={"tp": 2})
    process_helpers.run_training(resumed_config, steps=4, parallel={"dp": 2, "zero": 3})
    fivefold.train(resumed_config)
    assert process_helpers.read_metrics(resumed_config) == pytest.approx(
        process_helpers.read_metrics(reference_config), rel=1e-5
    )
    assert fivefold.verify(reference_config).passed
