"""`profile`, `doctor` and the `local_cluster` cluster."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import tiny
from training.fault_injection import imitate_gpu_host
from training.process_helpers import ChildProcess, run_command

from fivefold.distributed.rank_info import RankInfo
from fivefold.planner import local_cluster
from fivefold.tools.doctor import cluster_checks, machine_checks
from fivefold.tools.doctor.finding import Finding


@pytest.fixture(scope="module")
def doctor_result():
    """Run `doctor`, which caches the hardware measurements that later tests read."""
    return run_command("doctor", "--json")


def test_doctor_passes_here(doctor_result):
    findings = {finding["check"]: finding for finding in json.loads(doctor_result.stdout)["findings"]}
    assert doctor_result.exit_code == 0 and {
        "python",
        "torch",
        "gpu",
        "bf16",
        "compiler",
        "disk",
        "local ranks",
    } <= set(findings)
    assert all(bool(finding["fix"]) == (finding["level"] != "ok") for finding in findings.values())


def test_the_local_cluster_is_cached_and_a_damaged_cache_is_measured_again(doctor_result, monkeypatch):
    (path,) = (local_cluster.get_cache_directory() / "clusters").glob("*.json")
    rates, calls = json.loads(path.read_text()), []
    monkeypatch.setattr(local_cluster, "_measure_rates", lambda device: calls.append(device) or rates)
    cluster = local_cluster.load_local_cluster()
    assert not calls and cluster.device.tflops["fp32"] > 1e-4 and cluster.basis == "measured on this machine"
    for corrupt_text in ("", "[]", '{"gpu": null}'):
        path.write_text(corrupt_text)
        assert local_cluster.load_local_cluster() == cluster
    assert len(calls) == 3


@pytest.mark.parametrize("parallel", [{}, {"pp": 2}])
def test_profile(doctor_result, tmp_path, parallel):
    """Attention exceeds `MAX_VENDOR_CPU_PRODUCT`: below that, the kernel and its memory depend on the batch."""
    config = tiny.make_run_config(
        tmp_path, parallel=parallel, data={"seq_len": 256}, batch={"micro_size": 2}, compile=False
    )
    process = run_command("profile", config, "--json", "--steps", 1)
    profile = json.loads(process.stdout)
    assert profile["predicted"]["peak_bytes"] == pytest.approx(profile["peak_bytes"], rel=0.1)
    assert sum(profile["seconds"].values()) == pytest.approx(6 * 256 / profile["tokens_per_s"])
    assert all(profile["seconds"][phase] > 0 for phase in ("data", "forward", "head and loss", "backward", "optimizer"))
    assert len(profile["traces"]) == len(profile["ranks"]) == parallel.get("pp", 1)
    assert "backward" in {event["name"] for event in json.loads(Path(profile["traces"][0]).read_text())["traceEvents"]}
    assert "predicted peak" in Path(profile["page"]).read_text() and os.listdir(config["output"]) == ["profile"]
    if not parallel:
        assert run_command("train", config, "steps=1").exit_code == 0


def test_profile_prints_only_json_without_plotly_and_beside_native_output(doctor_result, tmp_path):
    process = run_command(
        "profile", tiny.make_run_config(tmp_path, compile=False), "--json", "--steps", 1, patches=[imitate_gpu_host]
    )
    result = json.loads(process.stdout)
    assert result["page"] is None
    assert result["seconds"]["backward"] > 0
    assert all(text in process.stderr for text in ("NCCL version", "CUPTI warning", "plotly"))


def test_profile_needs_no_data_and_rejects_an_unwritable_directory(doctor_result, tmp_path):
    config = tiny.make_run_config(tmp_path, "bert", data={"train": None})
    assert "peak of tensors" in run_command("profile", config, "--steps", 1).stdout
    process = run_command("profile", config, "--out", tmp_path / "text.txt")
    assert process.exit_code == 2 and "cannot write" in process.stderr


SMI = "| NVIDIA-SMI 535.104   Driver Version: 535.104.05   CUDA Version: 12.2 |"


@pytest.mark.parametrize(
    ("driver", "built_for", "names", "level", "expected_text"),
    [
        ((True, SMI), "12.8", ["H100"] * 8, "ok", "8 x H100; driver 535.104.05"),
        (None, None, [], "ok", "CPU"),
        ((True, SMI), None, [], "warning", "has no CUDA"),
        ((True, SMI), "13.0", [], "error", "needs CUDA 13.0"),
        ((True, SMI), "12.8", [], "warning", "CUDA_VISIBLE_DEVICES"),
        ((False, "Failed to initialize NVML: Driver/library version mismatch"), "12.8", [], "warning", "mismatch"),
    ],
)
def test_driver_and_torch_must_agree(driver, built_for, names, level, expected_text):
    finding = machine_checks.check_gpu(driver, built_for, names)
    assert finding.level == level and expected_text in finding.detail and bool(finding.fix) == (level != "ok")


def test_a_missing_or_broken_compiler_and_an_unwritable_cache(tmp_path, monkeypatch):
    for compiler, level in (("no-such-compiler", "warning"), ("false", "error")):
        monkeypatch.setenv("CXX", compiler)
        assert [f.level for f in machine_checks.check_hardware() if f.check == "compiler" and "g++" in f.fix] == [level]
    (tmp_path / "file").touch()
    monkeypatch.setenv("FIVEFOLD_CACHE", str(tmp_path / "file" / "cache"))
    assert "FIVEFOLD_CACHE" in next(
        finding.fix for finding in machine_checks.check_storage() if finding.check == "cache"
    )


def test_ranks_check_each_other(tmp_path):
    rank_infos = [RankInfo(rank, 2, rank, 2, (tmp_path / "store").as_uri()) for rank in range(2)]
    children = [ChildProcess(partial(cluster_checks.check_cluster, rank_info, [])) for rank_info in rank_infos]
    first, second = (child.get_result() for child in children)
    assert [finding.check for finding in first] == ["reachability", "agreement", "bandwidth", "slowest rank"]
    assert first[0].level == first[1].level == "ok" and second == []


def test_outlier_host_is_reported():
    def make_report(host, flops=6e14, version="2.11.0", *extra_findings):
        return cluster_checks.RankReport(
            host, "NVIDIA H100 80GB HBM3", flops, [Finding("torch", version), *extra_findings]
        )

    disk_finding = Finding("disk", "0.1 GiB free", "warning", "make room")
    reports = [make_report("a"), make_report("a"), make_report("b", 3e14, "2.12.0", disk_finding), make_report("b")]
    problem_details = {
        finding.check: finding.detail
        for finding in cluster_checks.analyze_rank_reports(reports, 1.0, 50)
        if finding.level != "ok"
    }
    assert set(problem_details) == {"disk", "agreement", "bandwidth", "slowest rank"}
    assert problem_details["disk"].startswith("on b") and problem_details["slowest rank"].startswith("rank 2 on b")
    assert {
        finding.level for finding in cluster_checks.analyze_rank_reports([make_report("a"), make_report("b")], 40, 50)
    } == {"ok"}
