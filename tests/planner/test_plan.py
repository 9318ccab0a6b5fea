"""`estimate`, `plan_layouts` and cluster files."""

import json
import random
import subprocess
import sys

import pytest
import tiny
from planner import planner_helpers
from training.process_helpers import run_command, write_run_file

import fivefold
from fivefold.config import load_config
from fivefold.planner import advice, plan_layouts
from fivefold.planner.cluster import GIB, find_cluster_for_device, list_builtin_clusters, load_builtin_cluster
from fivefold.planner.plans import find_cluster
from fivefold.training import auto_sizing
from fivefold.training.job import Job
from fivefold.utils.errors import UserError


def test_large_plan_needs_no_torch_and_lists_valid_layouts(tmp_path):
    config = planner_helpers.make_run_config(tmp_path, "405b", data={"seq_len": 8192}, batch={"global_size": 2048})
    script = "import sys; sys.modules['torch'] = None; from fivefold.cli import main; main()"
    arguments = [
        "plan",
        write_run_file(config),
        "--cluster",
        "aws-p5",
        "--devices",
        "16384",
        "--tokens",
        "15T",
        "--json",
    ]
    plan = json.loads(subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).stdout)
    speeds = [row["tokens_per_s_per_device"] for row in plan["layouts"]]
    assert len(speeds) > 500 and speeds == sorted(speeds, reverse=True) and "nanotron" in plan["basis"]
    for row in [plan["layouts"][0], *random.Random(0).sample(plan["layouts"], 10)]:
        selected = load_config(config, row["overrides"])
        estimate = fivefold.estimate(selected, cluster="aws-p5")
        assert Job.from_config(selected).layout.world_size == 16384 and estimate.fits
        assert (estimate.peak_bytes, estimate.tokens_per_s_per_device) == (
            row["peak_bytes"],
            row["tokens_per_s_per_device"],
        )
        assert row["days"] == pytest.approx(15e12 / 16384 / row["tokens_per_s_per_device"] / 86400)
        assert row["cost"] == pytest.approx(row["days"] * 24 * 16384 * 3)


def test_state_is_what_the_zero_paper_gives_with_fp32_gradients(tmp_path):
    parameter_count = 8_030_261_248  # Llama 3.1 8B
    for zero, bytes_per_parameter in enumerate([18, 6 + 12 / 64, 2 + 16 / 64, 18 / 64]):
        memory = fivefold.estimate(
            planner_helpers.make_run_config(tmp_path, parallel={"dp": 64, "zero": zero}), "h100"
        ).memory
        assert memory.weights + memory.gradients + memory.optimizer == pytest.approx(
            bytes_per_parameter * parameter_count, rel=1e-6
        )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("8b", "recompute=selective"),
        ("8b", "recompute=full"),
        ("8b", "parallel.zero=3"),
        ("8b", "parallel.offload=optimizer"),
        ("8b", "parallel.tp=2"),
        ("8b", "parallel.cp=2"),
        ("8b", "parallel.pp=2"),
        ("mixtral", "parallel.ep=8"),
        ("bert", "recompute=full"),
    ],
)
def test_each_memory_option_reduces_peak_bytes_and_mfu(tmp_path, name, change):
    config = planner_helpers.make_run_config(tmp_path, name, parallel={"dp": 8, "zero": 1}, batch={"micro_size": 2})
    large_memory_cluster = load_builtin_cluster("h100").apply_overrides(
        {"device": {"memory_gib": 2000}, "software": {"layer_us": 0}}
    )
    before, after = (
        fivefold.estimate(load_config(config, changes), large_memory_cluster) for changes in ([], [change])
    )
    assert after.peak_bytes < before.peak_bytes and 0 < after.mfu < 0.7
    assert after.mfu < before.mfu or name == "mixtral"  # fewer experts per rank give larger matmuls


def test_the_search_finds_the_best_of_random_choices(tmp_path):
    config, rng = planner_helpers.make_run_config(tmp_path, "70b"), random.Random(0)
    best, fitting_count = plan_layouts(config, "h100", 128).layouts[0], 0
    for _ in range(400):
        tp, pp, cp = (rng.choice([1, 2, 4, 8]) for _ in range(3))
        parallel = {"tp": tp, "pp": pp, "cp": cp, "dp": 128 // (tp * pp * cp), "zero": rng.randrange(4)}
        parallel["schedule"] = rng.choice(["1f1b", "afab", "interleaved", "zero_bubble", "dualpipev"])
        changes = {"parallel": parallel, "batch": {"micro_size": rng.choice([1, 2, 4])}}
        changes["recompute"] = rng.choice(["none", "selective", "full"])
        if parallel["dp"] and (other := fivefold.estimate(tiny.merge_configs(config, changes), "h100")).fits:
            fitting_count += 1
            assert other.step_s >= 0.98 * best.step_s, other
    assert fitting_count > 50


def test_keys_on_the_command_line_are_not_searched(tmp_path):
    result = run_command(
        "plan",
        planner_helpers.make_run_config(tmp_path),
        "parallel.tp=2",
        "recompute=full",
        "--cluster",
        "a100",
        "--json",
    )
    rows = json.loads(result.stdout)["layouts"]
    assert {(row["tp"], row["recompute"]) for row in rows} == {(2, "full")} and len({row["pp"] for row in rows}) > 1


def test_the_table_and_the_page(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfbase: aws-p5\r\n\r\ndescription: <script>x</script>\r\n")
    page = tmp_path / "new" / "plan.html"
    result = run_command(
        "plan",
        planner_helpers.make_run_config(tmp_path),
        "--cluster",
        tmp_path / "mine.yaml",
        "--devices",
        16,
        "--html",
        page,
    )
    assert result.exit_code == 0 and "activations" in result.stdout and "MFU" in result.stdout, result.stderr
    assert result.stdout.splitlines()[-1].startswith("fivefold train ")
    text = page.read_text()
    assert "<script>x" not in text and "Speed against memory" in text and "pipeline rank" in text


def test_suggested_overrides_fit_when_no_layout_fits(tmp_path):
    config = planner_helpers.make_run_config(tmp_path, "405b")
    result = run_command("plan", config, "--cluster", "a100", "--devices", 8)
    assert result.exit_code == 2 and "Nothing fits" in result.stderr and "Traceback" not in result.stderr
    overrides = next(line for line in result.stderr.splitlines() if "It fits on" in line).split(": ")[1].split()
    assert fivefold.estimate(load_config(config, overrides), "a100").fits


def test_device_count_without_a_valid_layout(tmp_path):
    plan = plan_layouts(
        planner_helpers.make_run_config(tmp_path, "small", batch={"global_size": 2}, data={"seq_len": 64}), "h100", 7
    )
    assert not plan.layouts and "No layout of 7 ranks" in plan.advice[0] and "on 4 devices" in plan.advice[1]


def test_offload_is_selected_only_when_required(tmp_path):
    assert {
        row.candidate.layout.offload
        for row in plan_layouts(planner_helpers.make_run_config(tmp_path), "h100", 8).layouts
    } == {"none"}
    assert (
        plan_layouts(planner_helpers.make_run_config(tmp_path), "h100", 1).layouts[0].candidate.layout.offload != "none"
    )


def test_the_nearest_fit_keeps_the_layout_if_it_can(tmp_path):
    config = planner_helpers.make_run_config(tmp_path, parallel={"dp": 8, "zero": 3}, batch={"micro_size": 32})
    failed = fivefold.estimate(config, "h100")
    fixed = fivefold.estimate(
        load_config(config, advice.describe_nearest_fit(failed).rpartition(": ")[2].split()), "h100"
    )
    assert not failed.fits and fixed.fits and fixed.candidate.layout == failed.candidate.layout


def test_the_automatic_micro_batch_is_the_largest_that_fits(tmp_path):
    job = Job.from_config(load_config(planner_helpers.make_run_config(tmp_path, "bert")))
    sizes = [
        auto_sizing.resolve_micro_size(job.config, job.architecture, job.layout, 2, gib * GIB, False)
        for gib in (3, 8, 12, 400)
    ]
    assert sizes[0] == 1 < sizes[1] < sizes[2] < sizes[3] == 2**25 // 768 // 512
    cluster = load_builtin_cluster("a100").apply_overrides({"device": {"memory_gib": 8}})
    selected = fivefold.estimate(job.config, cluster)
    larger = fivefold.estimate(load_config(job.config, [f"batch.micro_size={sizes[1] + 2}"]), cluster)
    assert selected.candidate.micro_size == sizes[1] and selected.memory_utilization <= 0.9 < larger.memory_utilization


def test_every_builtin_cluster_has_layouts_and_states_its_basis(tmp_path):
    for name in list_builtin_clusters():
        assert plan_layouts(planner_helpers.make_run_config(tmp_path, "small"), name, 2).layouts
        assert any(word in load_builtin_cluster(name).basis for word in ("calibrated", "round figures"))
    device_names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA H200 NVL",
        "NVIDIA B200",
    ]
    assert [find_cluster_for_device(name).name for name in device_names] == [
        "h100",
        "h100-pcie",
        "a100-40gb",
        "h200-nvl",
        "b200",
    ]
    assert find_cluster_for_device("Tesla T4") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a cluster file"),
        ("base: h101", "must be one of"),
        ("base: [h100]", "must be one of"),
        ("base: h100\nnode: {device: 4}", "the nearest known one is 'devices'"),
        ("base: h100\nnetwork: {gb_s: 0}", "network.gb_s: should be greater than 0"),
        ("base: h100\nversion: 2", "version"),
        ("device: {name: x}", "device.memory_gib: is required"),
        ("base: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_a_bad_cluster_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        find_cluster(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cluster", "h1000"], "neither a file nor one of"),
        (["--cluster", "h100", "--devices", "0"], "from 1 to"),
        (["--cluster", "h100", "--devices", "10000000000"], "from 1 to"),
        (["--cluster", "h100", "--tokens", "lots"], "such as 300B"),
        (["--cluster", "h100", "parallel.tp=5"], "No layout of 8 ranks"),
    ],
)
def test_bad_options(tmp_path, arguments, message):
    result = run_command("plan", planner_helpers.make_run_config(tmp_path), *arguments)
    assert result.exit_code == 2 and message in result.stderr and "Traceback" not in result.stderr
