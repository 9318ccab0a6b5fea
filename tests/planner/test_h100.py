"""The planner's `h100` against steps that were measured on one."""

import pytest
from planner_h100 import MEASURED_STEP_MS, estimate_step, get_measured_cluster

from fivefold.planner.cluster import load_builtin_cluster


@pytest.mark.parametrize("case", MEASURED_STEP_MS, ids=" ".join)
def test_a_measured_step_is_predicted_within_ten_percent(case):
    assert 1e3 * estimate_step(*case, get_measured_cluster()).step_s == pytest.approx(MEASURED_STEP_MS[case], rel=0.1)


def test_graphs_remove_launch_overhead_at_a_small_batch_size():
    with_graphs = estimate_step("qwen3-0.6b", "bf16", load_builtin_cluster("h100"))
    without_graphs = estimate_step(
        "qwen3-0.6b", "bf16", load_builtin_cluster("h100").apply_overrides({"software": {"graph_layer_us": None}})
    )
    assert with_graphs.seconds.launch < 0.01 * with_graphs.step_s
    assert without_graphs.seconds.launch > 0.5 * without_graphs.step_s


def test_fp8_holds_two_bytes_for_each_matrix_parameter_and_one_for_the_head():
    bf16, fp8 = (
        estimate_step("llama-1b3", precision, load_builtin_cluster("h100")).memory for precision in ("bf16", "fp8")
    )
    matrix_parameter_count = 16 * (4 * 2048 * 2048 + 3 * 2048 * 8192)
    assert fp8.weights - bf16.weights == 2 * matrix_parameter_count + 131072 * 2048
