"""End-to-end CUDA steps on the simulated GPU of benchmarks/gpu_model.py, which requires a separate process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_model.py"
SETTINGS = "compile=true batch.micro_size=2"
CASES = ["tiny", "tiny-packed", "tiny-bert", "tiny-moe", "tiny precision=fp8", "tiny-moe precision=fp8"]
SYNCHRONIZING_CASE = "tiny-moe precision=fp16 cuda_graphs=false compile=false"


def format_case_name(case, has_graphs):
    return f"{case} {SETTINGS} cuda_graphs={str(has_graphs).lower()}"


@pytest.fixture(scope="module")
def results():
    names = [format_case_name(case, has_graphs) for case in CASES for has_graphs in (False, True)]
    command = [sys.executable, SCRIPT, "--json", *names, SYNCHRONIZING_CASE]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert "RuntimeWarning" not in process.stderr
    return {result["case"]: result for result in map(json.loads, process.stdout.splitlines())}


@pytest.mark.parametrize("has_graphs", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_host_waits_once_in_a_step(results, case, has_graphs):
    result = results[format_case_name(case, has_graphs)]
    assert len(result["synchronizations"]) == 1, result["synchronizations"]
    assert result["graph_replay_count"] == int(has_graphs)


@pytest.mark.parametrize("case", CASES)
def test_a_graph_replays_the_uncaptured_steps_arithmetic(results, case):
    uncaptured = results[format_case_name(case, False)]
    replayed = results[format_case_name(case, True)]
    assert replayed["flop_count"] == uncaptured["flop_count"] > 0
    assert replayed["host_launch_count"] < uncaptured["host_launch_count"] / 5


def test_the_simulator_sees_uncompiled_experts_read_their_group_sizes(results):
    assert len(results[SYNCHRONIZING_CASE]["synchronizations"]) > 1
