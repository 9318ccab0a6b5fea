import itertools
import json
import math
import random
import runpy
import shutil
import sys
from pathlib import Path

import fsspec
import jax
import numpy as np
import pytest
import tiny
import torch
from tolerances import find_mismatched_tensors
from training.process_helpers import read_events, read_metrics, replace_output, run_command
from workloads import BenchmarkCase, make_llama_config, make_run_config

import fivefold
from fivefold.backends.xla.xla_backend import XlaBackend
from fivefold.checkpoint import CheckpointStore
from fivefold.utils.errors import UserError

pytestmark = pytest.mark.schedule_first

SHARDED = {"dp": 2, "zero": 1, "tp": 2}


def make_ragged_config(directory, family, lengths, **settings):
    generator = random.Random(0)
    rows = [{"input_ids": [generator.randrange(4, 40) for _ in range(length)]} for length in lengths]
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"train": str(directory / "rows.jsonl"), "packing": False, "seq_len": max(lengths)}
    return tiny.merge_configs(tiny.make_run_config(directory, family, data=data, device="xla", compile=False), settings)


def train_on_pytorch(config, name="pytorch"):
    config = replace_output(config, name, device="cpu") | {"parallel": {}}
    fivefold.train(config)
    return config


def read_tensors(config, kind):
    checkpoint, _ = CheckpointStore(config["output"]).open_latest()
    return {key: torch.from_numpy(checkpoint.read(key)) for key in checkpoint.tensors if key.startswith(f"{kind}/")}


def assert_runs_match(actual, expected):
    for key in ("loss", "grad_norm", "log_z", "lr", "tokens"):
        assert read_metrics(actual, key) == pytest.approx(read_metrics(expected, key), abs=1e-4), key
    # The first moment is a mean of gradients, so it exposes a wrong gradient scale on any one tensor.
    assert not find_mismatched_tensors(read_tensors(actual, "exp_avg"), read_tensors(expected, "exp_avg"), 1e-4)


@pytest.fixture(scope="module")
def sharded_run(tmp_path_factory):
    """GPT-2 has dropout at every site, a merged QKV, and here vocabulary and batch sizes not divisible by tp and dp."""
    settings = {"model": {"overrides": {"scale_attn_by_inverse_layer_idx": False}}, "z_loss": 1e-3, "steps": 10}
    settings |= {"batch": {"global_size": 7, "micro_size": 2}, "checkpoint": {"every": 3, "keep": 9}}
    config = make_ragged_config(tmp_path_factory.mktemp("sharded"), "gpt2", range(3, 61), parallel=SHARDED, **settings)
    backends, original = [], XlaBackend.clear_moments
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(XlaBackend, "clear_moments", lambda backend: (backends.append(backend), original(backend)))
        fivefold.train(config)
    return config, train_on_pytorch(config), backends[0]


def test_four_devices_match_pytorch_with_dropout_and_padding(sharded_run):
    config, expected, backend = sharded_run
    assert backend.model.architecture.attention_dropout == 0.1 and len(set(read_metrics(config, "tokens"))) > 5
    assert_runs_match(config, expected)


def test_each_device_holds_only_its_shard(sharded_run):
    config, _, backend = sharded_run
    for kind, arrays in backend.state.arrays.items():
        for spec_key, array in arrays.items():
            shard_count = 4 if backend.state.specs[spec_key].tp_split else 2
            assert [shard.data.size * shard_count for shard in array.addressable_shards] == [array.size] * 4, (
                kind,
                spec_key,
            )
        element_count = sum(tensor.numel() for tensor in read_tensors(config, kind).values())
        assert element_count <= sum(array.size for array in arrays.values()) < 1.01 * element_count


def test_monitor_signals_match_pytorch(sharded_run):
    actual, expected = (tiny.read_jsonl(Path(config["output"], "signals.jsonl")) for config in sharded_run[:2])
    assert [line.pop("step") for line in actual] == [line.pop("step") for line in expected] == [1, 10]
    for actual_record, expected_record in zip(actual, expected, strict=True):
        assert actual_record == {kind: pytest.approx(values, rel=1e-3) for kind, values in expected_record.items()}


def test_a_checkpoint_goes_to_pytorch_and_back_through_object_storage(sharded_run, tmp_path):
    config, expected, _ = sharded_run
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.put(config["data"]["train"], f"{url}/rows.jsonl")
    store.put(f"{config['output']}/checkpoints/step-3/", f"{url}/run/checkpoints/step-3/", recursive=True)
    remote = tiny.merge_configs(config, {"output": f"{url}/run", "data": {"train": f"{url}/rows.jsonl"}})
    fivefold.train(remote | {"device": "cpu", "parallel": {}})
    for step in (9, 10):
        store.rm(f"{url}/run/checkpoints/step-{step}", recursive=True)
    fivefold.train(remote)
    store.get(f"{url}/run/", f"{tmp_path}/run/", recursive=True)
    store.rm(url, recursive=True)
    actual = {"output": str(tmp_path / "run")}
    assert [event["step"] for event in read_events(actual, "resume")] == [3, 6]
    assert [event["step"] for event in read_events(actual, "compile")] == [7]
    assert read_metrics(actual) == pytest.approx(read_metrics(expected)[3:], abs=1e-4)
    assert not find_mismatched_tensors(read_tensors(actual, "exp_avg_sq"), read_tensors(expected, "exp_avg_sq"), 1e-4)


def test_200_ragged_batches_compile_once_for_each_bucket(tmp_path, monkeypatch):
    """With LAMB, clipping, the monitor and an lr that changes at every step. Each step is read by the host once."""
    settings = {"model": {"overrides": {"num_hidden_layers": 1}}, "optimizer": {"name": "lamb"}, "steps": 200}
    config = make_ragged_config(tmp_path, "llama", range(2, 380, 3), batch={"global_size": 2}, **settings)
    log, compute_gradients, device_get = [], XlaBackend.compute_gradients, jax.device_get

    def record_compilation(event, *_, **__):
        log.extend(["compile"] * event.endswith("backend_compile_duration"))

    monkeypatch.setattr(
        XlaBackend, "compute_gradients", lambda *arguments: (log.append("step"), compute_gradients(*arguments))[1]
    )
    monkeypatch.setattr(jax, "device_get", lambda tree: (log.append("read"), device_get(tree))[1])
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        fivefold.train(config)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    lengths = [event["shape"][1] for event in read_events(config, "compile")]
    assert len(set(read_metrics(config, "lr"))) == 200 and len(set(read_metrics(config, "tokens"))) > 50
    assert log[log.index("step") :].count("compile") == len(set(lengths)) == len(lengths) == 4
    assert all(length % 64 == 0 for length in lengths)
    assert log.count("read") == log.count("step") == 200
    assert read_metrics(config)[:20] == pytest.approx(read_metrics(train_on_pytorch(config))[:20], abs=1e-4)


def test_masked_lm_and_its_scores(tmp_path):
    config = make_ragged_config(
        tmp_path, "roberta", range(5, 42), monitor={"enabled": False}, model={"freeze": "*.query.*"}
    )
    config["data"]["validation"] = config["data"]["train"]
    result = fivefold.train(config)
    assert_runs_match(config, train_on_pytorch(config))
    expected = fivefold.evaluate(config | {"device": "cpu"})
    assert result.validation_loss == pytest.approx(expected.loss, abs=1e-5)


def test_step_time_is_reported_beside_pytorch_and_plain_jax(capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "xla.py"))
    case = BenchmarkCase(
        "tiny", make_run_config(make_llama_config(8000, 16, 32, 1, 2, 1), 2, 64, precision="fp32", compile=False), [], 3
    )
    results, table = benchmark["compare"](case), capsys.readouterr().out
    assert list(results) == ["device: xla", "plain JAX", "device: cpu"]
    for name, steps in results.items():
        assert f"| {name} |" in table and all(step["step_s"] > 0 for step in steps)
        assert [s["loss"] for s in steps] == pytest.approx([s["loss"] for s in results["plain JAX"]], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {"parallel": {"pp": 2}}, "parallel.pp"),
        ("llama", {"parallel": {"cp": 2, "offload": "optimizer"}}, "parallel.cp; parallel.offload"),
        ("llama", {"parallel": "auto"}, "parallel: auto"),
        ("llama", {"precision": "fp16"}, "precision: fp16"),
        ("llama", {"optimizer": {"name": "muon"}}, "optimizer.name: muon"),
        ("llama", {"monitor": {"quantiles": [0.5]}}, "monitor.quantiles"),
        ("mixtral", {}, "a mixture of experts"),
        ("bert", {"task": "question_answering"}, "task: question_answering"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(tmp_path, family, settings, name):
    with pytest.raises(UserError, match=f"device: xla does not support {name}$"):
        fivefold.train(tiny.make_run_config(tmp_path, family, device="xla", **settings))


def test_without_jax_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(UserError, match=r"fivefold\[xla\]"):
        fivefold.train(tiny.make_run_config(tmp_path, device="xla"))


@pytest.mark.parametrize("skip_spikes", [True, False])
def test_sft_with_lora_handles_a_spike_like_pytorch(tmp_path, skip_spikes):
    """The compiled step withholds the spike's update. Without `skip_spikes`, the update must then be applied."""
    rows = [list(range(100, 132)) if step == 15 else [5] * 32 for step in range(1, 18)]
    config = make_ragged_config(tmp_path, "qwen3", [32], task="sft", batch={"global_size": 1}, steps=len(rows))
    lines = (json.dumps({"input_ids": ids, "labels": [-100] * 4 + ids[4:]}) for ids in rows)
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    model = {"lora": {"rank": 2, "dropout": 0.1}, "overrides": {"num_hidden_layers": 2}}
    settings = {"data": {"shuffle": False}, "model": model, "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.5}}
    config = tiny.merge_configs(config, settings | {"monitor": {"skip_spikes": skip_spikes, "spike_sigmas": 1}})
    fivefold.train(config)
    expected = train_on_pytorch(config)
    actual_events, expected_events = (
        [(event["step"], event["kind"]) for event in read_events(run_config) if event["kind"] != "compile"]
        for run_config in (config, expected)
    )
    assert actual_events == expected_events == [(15, "spike"), (15, "skip")][: 1 + skip_spikes]
    assert_runs_match(config, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallel", "recompute"),
    list(
        zip(
            [name for name in tiny.MODELS | tiny.ENCODERS if name not in ("mixtral", "qwen3-moe")],
            itertools.cycle(
                [
                    {"dp": 2, "tp": 2, "zero": 3},
                    {"tp": 4},
                    {"dp": 4, "zero": 2, "shard_size": 2},
                    {"dp": 2, "tp": 2, "sequence_parallel": False},
                    {"dp": 3, "zero": 3},
                ]
            ),
            itertools.cycle(["none", "selective", "full"]),
        )
    ),
)
def test_every_gradient_of_every_family(tmp_path, family, parallel, recompute):
    config = make_ragged_config(
        tmp_path, family, range(5, 100), parallel=parallel, recompute=recompute, batch={"micro_size": 1}
    )
    result = fivefold.verify(config)
    assert result.passed, result.errors


@pytest.mark.slow
def test_bf16_error_is_less_than_twice_pytorch_error(tmp_path):
    config = make_ragged_config(tmp_path, "llama", range(5, 60), parallel=SHARDED, precision="bf16", steps=1)
    fivefold.train(config)
    fp32_moments = read_tensors(train_on_pytorch(config | {"precision": "fp32"}, "exact"), "exp_avg")
    xla_error, pytorch_error = (
        math.hypot(
            *((tensor - fp32_moments[name]).norm() for name, tensor in read_tensors(run_config, "exp_avg").items())
        )
        for run_config in (config, train_on_pytorch(config))
    )
    assert 0 < xla_error < 2 * pytorch_error


@pytest.mark.slow
def test_a_resumed_run_is_exact(sharded_run):
    config, resumed_config = sharded_run[0], replace_output(sharded_run[0], "again")
    shutil.copytree(config["output"], resumed_config["output"], ignore=shutil.ignore_patterns("step-9", "step-10"))
    fivefold.train(resumed_config)
    assert read_metrics(resumed_config) == read_metrics(config)
    assert all(
        np.array_equal(tensor, read_tensors(config, "param")[key])
        for key, tensor in read_tensors(resumed_config, "param").items()
    )


@pytest.mark.slow
def test_the_commands_make_the_devices_that_they_need(tmp_path):
    config = tiny.make_run_config(tmp_path, device="xla", parallel={"dp": 3, "tp": 2}, steps=2)
    config["data"]["validation"] = config["data"]["train"]
    result = fivefold.train(config)  # JAX is initialized with 4 devices here, so this runs in a subprocess
    process_result = run_command("eval", config, "--json")
    assert process_result.exit_code == 0 and json.loads(process_result.stdout)["loss"] == pytest.approx(
        result.validation_loss
    )
    assert "does not support fivefold profile" in run_command("profile", config).stderr
