"""The planner's count of bf16 moments and of offloaded state and activations."""

import json
from pathlib import Path

import pytest
from planner import planner_helpers

import fivefold
from fivefold.planner import memory, plan_layouts

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "qwen2.5-7b.yaml"
QWEN2_7B = planner_helpers.make_llama_config(28, 3584, 28, 4, 18944, 152064) | {
    "model_type": "qwen2",
    "tie_word_embeddings": False,
}
PARAMETER_COUNT = 7_615_616_512
LAYER_INPUT_BYTES = 16 * 1024 * 3584 * 4


@pytest.fixture
def load_example(tmp_path):
    def load(*overrides, host_memory_gib=128):
        (tmp_path / "config.json").write_text(json.dumps(QWEN2_7B))
        cluster_path = tmp_path / f"cluster-{host_memory_gib}.yaml"
        cluster_path.write_text(f"base: h100\nnode: {{devices: 1, host_memory_gib: {host_memory_gib}}}\n")
        return fivefold.load_config(EXAMPLE_PATH, [f"model.source={tmp_path}", *overrides]), str(cluster_path)

    return load


@pytest.fixture
def estimate_example(load_example):
    def estimate(*overrides, **options):
        config, cluster = load_example(*overrides, **options)
        return fivefold.estimate(config, cluster=cluster)

    return estimate


def test_example_fits_one_h100_only_with_offload(estimate_example):
    assert estimate_example().fits
    assert not estimate_example("parallel.offload=none").fits


def test_bf16_moments_save_four_bytes_per_parameter(estimate_example):
    bf16_bytes = estimate_example("parallel.offload=none").peak_bytes
    fp32_bytes = estimate_example("parallel.offload=none", "optimizer.state_dtype=fp32").peak_bytes
    assert fp32_bytes - bf16_bytes == 4 * PARAMETER_COUNT


def test_offloaded_inputs_move_from_the_device_to_the_host(estimate_example):
    offloaded = estimate_example()
    saved_bytes = estimate_example("offload_activations=false").peak_bytes - offloaded.peak_bytes
    assert 25 * LAYER_INPUT_BYTES <= saved_bytes <= 26 * LAYER_INPUT_BYTES
    assert memory.count_offloaded_activation_bytes(offloaded.workload, offloaded.candidate) == 28 * 2**28
    assert estimate_example("offload_activations=false", host_memory_gib=66).fits
    assert not estimate_example(host_memory_gib=66).fits


def test_search_keeps_full_recomputation_for_offloaded_inputs(load_example):
    config, cluster = load_example()
    layouts = plan_layouts(config, cluster, 1).to_dict(10**9)["layouts"]
    assert layouts
    for layout in layouts:
        assert fivefold.load_config(config, layout["overrides"]).recompute == "full"
