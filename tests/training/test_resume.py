"""A resumed run matches an uninterrupted one under any layout. Resuming a different experiment is rejected."""

import json
import math
import shutil
import signal
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tiny
import torch
from safetensors.numpy import load_file, save_file
from training import fault_injection
from training.process_helpers import (
    count_logged_steps,
    read_events,
    read_metrics,
    replace_output,
    run_command,
    run_training,
    start_command,
    wait_until,
)

import fivefold
from fivefold.checkpoint import CheckpointStore, convert, inspection, open_checkpoint
from fivefold.tools.verification import compute_relative_errors
from fivefold.utils.errors import DivergedError, UserError

pytestmark = pytest.mark.schedule_first


def read_tensors(path, kind="param"):
    checkpoint = open_checkpoint(str(path))
    return {key: torch.tensor(checkpoint.read(key)) for key in checkpoint.tensors if key.startswith(f"{kind}/")}


def have_equal_checkpoints(first_config, second_config):
    return not inspection.diff_checkpoints(
        open_checkpoint(first_config["output"]), open_checkpoint(second_config["output"])
    )


EXACT_RESUME_CASES = {
    "bf16 with dropout": ("gpt2", {"precision": "bf16"}),
    "fp16": ("llama", {"precision": "fp16"}),
    "pp=2": ("gpt2", {"parallel": {"pp": 2}}),
    "muon, frozen, zero 3": (
        "llama",
        {"parallel": {"dp": 2, "zero": 3}, "optimizer": {"name": "muon"}, "model": {"freeze": ["*.0.*"]}},
    ),
}


@pytest.mark.parametrize("name", EXACT_RESUME_CASES)
def test_resumed_run_equals_uninterrupted_run_exactly(tmp_path, name):
    family, settings = EXACT_RESUME_CASES[name]
    reference_config = tiny.make_run_config(tmp_path, family, **settings)
    resumed_config = replace_output(reference_config, "broken")
    run_training(reference_config, fault_injection.overflow_fp16_early())
    assert (
        run_training(resumed_config, fault_injection.overflow_fp16_early(), fault_injection.send_signal_at_step(3)).step
        == 3
    )
    assert run_training(resumed_config).step == 6
    for key in ("step", "loss", "grad_norm", "lr"):
        assert read_metrics(resumed_config, key) == read_metrics(reference_config, key)
    assert have_equal_checkpoints(reference_config, resumed_config)
    assert [event["kind"] for event in read_events(resumed_config)] == ["stop", "resume"]
    scales = [
        open_checkpoint(run["output"]).metadata.trainer_state["loss_scale"]
        for run in (reference_config, resumed_config)
    ]
    assert scales[0] == scales[1]
    assert name != "fp16" or 2**16 < scales[0]["value"] < 2**24


def test_run_resharded_on_every_axis_matches_uninterrupted_run(tmp_path):
    layouts = [
        {"dp": 2, "zero": 1},
        {},
        {"dp": 3, "zero": 3},
        {"tp": 2, "pp": 2},
        {"cp": 2, "ep": 2},
        {"dp": 2, "ep": 2, "pp": 2, "zero": 2},
    ]
    model = {"overrides": {"attention_dropout": 0.1}}
    reference_config = tiny.make_run_config(
        tmp_path, "qwen3-moe", model=model, steps=2 * len(layouts), batch={"global_size": 5}
    )
    resumed_config, recorded_sequences = replace_output(reference_config, "moved"), []
    for run, segments in (
        (reference_config, [(0, {})]),
        (resumed_config, [(2 * index + 2, layout) for index, layout in enumerate(layouts)]),
    ):
        (directory := tmp_path / f"ids-{len(recorded_sequences)}").mkdir()
        for stop_step, layout in segments:
            run_training(
                run,
                fault_injection.record_ids(directory),
                fault_injection.send_signal_at_step(stop_step),
                parallel=layout,
            )
        recorded_sequences.append({line for file in directory.iterdir() for line in file.read_text().splitlines()})
    assert (
        recorded_sequences[0] == recorded_sequences[1] and len(recorded_sequences[0]) == 5 * reference_config["steps"]
    )
    for key in ("step", "loss", "grad_norm"):
        assert read_metrics(resumed_config, key) == pytest.approx(read_metrics(reference_config, key), rel=1e-5)
    for kind in ("param", "exp_avg", "exp_avg_sq"):
        assert (
            max(
                compute_relative_errors(
                    *(read_tensors(run["output"], kind) for run in (resumed_config, reference_config))
                ).values()
            )
            < 1e-5
        )
    assert "The layout was dp=2 zero=1, and is one process" in read_events(resumed_config, "resume")[0]["message"]


def test_each_layer_keeps_its_own_values_across_pipeline_sizes(tmp_path):
    config = tiny.make_run_config(
        tmp_path, optimizer={"lr": 0.0}, steps=1, model={"overrides": {"num_hidden_layers": 5}}
    )
    run_training(config)
    convert(config["output"], str(tmp_path / "start.safetensors"), "safetensors")
    marked = {key: array for key, array in load_file(tmp_path / "start.safetensors").items() if "param/" in key}
    for key in filter(lambda key: ".layers." in key, marked):
        marked[key] = np.full_like(marked[key], int(key.split(".")[2]))
    save_file(marked, tmp_path / "marked.safetensors")
    config = replace_output(config, "marked", checkpoint={"init_from": str(tmp_path / "marked.safetensors")})
    for steps, parallel in enumerate([{}, {"pp": 2}, {"pp": 3, "schedule": "interleaved"}, {}], 1):
        run_training(config, steps=steps, parallel=parallel)
        assert all(np.array_equal(tensor, marked[key]) for key, tensor in read_tensors(config["output"]).items())


@pytest.fixture(scope="module")
def completed_config(tmp_path_factory):
    config = tiny.make_run_config(tmp_path_factory.mktemp("finished"), checkpoint={"every": 2})
    fivefold.train(config)
    return config


@pytest.fixture
def copied_config(completed_config, tmp_path):
    return completed_config | {"output": str(shutil.copytree(completed_config["output"], tmp_path / "copy"))}


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"seed": 1}, "seed: was 0, is 1"),
        ({"optimizer": {"lr": 0.1}}, "optimizer.lr: was 0.003, is 0.1"),
        ({"batch": {"global_size": 4}}, "batch.global_size"),
        ({"precision": "bf16"}, "precision"),
        ({"model": {"overrides": {"rms_norm_eps": 0.1}}}, "norm_eps"),
        ({"model": {"freeze": ["*.0.*"]}}, "model.freeze"),
        ({"data": "other text"}, "data.train"),
    ],
)
def test_different_experiment_is_rejected_and_output_is_unchanged(copied_config, change, expected_message, tmp_path):
    if "data" in change:
        (tmp_path / "other.txt").write_text(tiny.TEXT + "!")
        change = {"data": {"train": str(tmp_path / "other.txt")}}

    def read_output_files():
        return {path: path.read_bytes() for path in Path(copied_config["output"]).rglob("*") if path.is_file()}

    before = read_output_files()
    with pytest.raises(UserError, match=rf"(?s)different experiment.*{expected_message}.*init_from"):
        fivefold.train(tiny.merge_configs(copied_config, change | {"steps": 9}))
    assert read_output_files() == before


def test_more_steps_moved_files_and_performance_settings_are_accepted(copied_config, tmp_path):
    assert fivefold.train(copied_config).loss is None
    resumed_config = tiny.make_run_config(
        tmp_path, steps=8, recompute="full", batch={"micro_size": 2}, output=copied_config["output"]
    )
    assert fivefold.train(resumed_config).step == 8
    assert read_metrics(copied_config, "step") == list(range(1, 9))
    assert (
        "With 8 steps, not 6, the learning rate goes from 0.0003 to"
        in read_events(copied_config, "resume")[0]["message"]
    )
    assert fivefold.load_config(Path(copied_config["output"], "run.yaml")) == fivefold.load_config(resumed_config)


def test_corrupt_checkpoint_is_skipped_and_preserved(completed_config, copied_config):
    output = Path(copied_config["output"])
    shard = next(output.glob("checkpoints/step-6/rank-*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    fivefold.train(copied_config)
    assert shard.name in read_events(copied_config, "resume")[0]["message"]
    assert read_metrics(copied_config) == read_metrics(completed_config) and have_equal_checkpoints(
        copied_config, completed_config
    )
    assert (output / "superseded/step-6" / shard.name).exists()
    assert [line["step"] for line in tiny.read_jsonl(output / "superseded/1-metrics.jsonl")] == [5, 6]


def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(completed_config):
    config = replace_output(completed_config, "killed", checkpoint={"keep": 1})
    assert run_command("train", config, patches=[fault_injection.crash_during_save(4)]).exit_code == -signal.SIGKILL
    assert CheckpointStore(config["output"]).list_steps() == [2]
    result = run_command("train", config)
    assert "Ignored the checkpoint of step 4: its save did not finish" in result.stderr
    assert read_metrics(config) == read_metrics(completed_config) and have_equal_checkpoints(config, completed_config)
    assert [path.name for path in Path(config["output"], "checkpoints").iterdir()] == ["step-6"]


def test_a_second_job_on_one_output_is_refused(completed_config):
    config = replace_output(completed_config, "busy")
    with start_command("train", config, patches=[fault_injection.hang_at_step(4, 0)]):
        wait_until(lambda: count_logged_steps(config) == 3)
        second = run_command("train", config)
        assert second.exit_code == 2 and "Another job is writing" in second.stderr
        assert count_logged_steps(config) == 3
    assert run_command("train", config).exit_code == 0
    assert read_metrics(config) == read_metrics(completed_config)


def test_an_output_on_an_object_store(completed_config, tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/run"
    config = tiny.merge_configs(
        completed_config, {"output": url, "data": {"validation": completed_config["data"]["train"]}}
    )
    fivefold.train(config)
    store.rm(f"{url}/checkpoints/step-6", recursive=True)
    result = fivefold.train(config)
    assert result.checkpoint == f"{url}/checkpoints/step-6"
    assert [json.loads(line)["loss"] for line in store.cat(f"{url}/metrics.jsonl").splitlines()] == read_metrics(
        completed_config
    )
    assert have_equal_checkpoints(config, completed_config) and store.glob(f"{url}/tensorboard/events*")
    assert fivefold.evaluate(config).loss == result.validation_loss
    store.rm(url, recursive=True)


def test_a_step_that_is_not_finite_on_one_rank_changes_nothing(tmp_path):
    config = tiny.make_run_config(tmp_path, parallel={"dp": 2, "zero": 1}, checkpoint={"every": 1, "keep": 9})
    run_training(
        config,
        fault_injection.scale_loss_and_gradient([3], 1, gradient=math.inf),
        fault_injection.scale_loss_and_gradient([4], 1, loss=math.nan),
    )
    store = CheckpointStore(config["output"])
    assert [key for key, _ in inspection.diff_checkpoints(store.open_step(2), store.open_step(4)) if "/" in key] == []
    assert store.open_step(6).metadata.update_count == 4
    gradient, loss = read_events(config, "skip")
    assert (gradient["step"], loss["step"]) == (3, 4)
    assert "gradient of batch 3 is not finite" in gradient["message"] and "on rank 1" in loss["message"]
    assert read_metrics(config, "grad_norm")[2] is None and read_metrics(config)[3] is None


def test_consecutive_non_finite_steps_stop_the_run_across_a_resume(tmp_path):
    config = tiny.make_run_config(tmp_path, parallel={"dp": 2}, steps=30)
    infinite_gradient_patch = fault_injection.scale_loss_and_gradient(range(3, 99), 1, gradient=math.inf)
    run_training(config, infinite_gradient_patch, fault_injection.send_signal_at_step(7))
    with pytest.raises(DivergedError, match="10 steps in a row"):
        run_training(config, infinite_gradient_patch)
    assert [event["step"] for event in read_events(config, "skip")] == list(range(3, 13))
    assert read_events(config)[-1] | {"message": ""} == {"step": 12, "kind": "stop", "message": "", "diverged": True}


@pytest.mark.parametrize("case", ["z3_ws2_fp32_gpt2", "z2_ws3_bf16_llama_roundrobin"])
def test_resumed_deepspeed_run_matches_transformers(shared, tmp_path, case):
    import transformers

    source, rows = shared / "deepspeed/checkpoints" / case, np.random.default_rng(0).integers(3, 128, (6, 4, 12))
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in rows.reshape(-1, 12).tolist()))
    data = {"train": str(tmp_path / "rows.jsonl"), "tokenizer": None, "seq_len": 12, "packing": False, "shuffle": False}
    config = tiny.make_run_config(tmp_path, data=data, batch={"global_size": 4}, parallel={"dp": 3, "zero": 2})
    config |= {"model": {"source": str(source)}, "checkpoint": {"init_from": str(source)}}
    run_training(config, optimizer={"lr": 0.01}, schedule={"name": "constant"})

    expected = {key: torch.tensor(array) for key, array in load_file(source / "expected.safetensors").items()}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source)).float()
    groups = [{"params": [parameter], "weight_decay": 0.1 * (parameter.ndim > 1)} for parameter in model.parameters()]
    adamw, losses = torch.optim.AdamW(groups, 0.01, (0.9, 0.95)), []
    for name, parameter in model.named_parameters():
        parameter.data = expected[f"param/{name}"]
        adamw.state[parameter] = {"step": torch.tensor(3.0)} | {
            k: expected[f"{k}/{name}"] for k in ("exp_avg", "exp_avg_sq")
        }
    for ids in torch.tensor(rows[3:]):
        adamw.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        losses.append(loss.item())
    assert read_metrics(config, "step") == [4, 5, 6]
    assert read_metrics(config) == pytest.approx(losses, rel=1e-5)

    renamed = {key.replace("/", "/module.", 1): tensor.numpy() for key, tensor in expected.items()}
    save_file(renamed, tmp_path / "renamed.safetensors")
    with pytest.raises(UserError, match="has no weight named"):
        run_training(replace_output(config, "renamed", checkpoint={"init_from": str(tmp_path / "renamed.safetensors")}))


def test_loading_needs_no_more_memory_than_training(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "vocab_size": 20000}
    config = tiny.make_run_config(
        tmp_path, model={"overrides": shape}, batch={"global_size": 2}, parallel={"dp": 2, "zero": 3}
    )
    run_training(config, fault_injection.record_peak_memory(tmp_path), steps=2)
    run_training(config, fault_injection.record_peak_memory(tmp_path), steps=3)
    for rank in range(2):
        training_peak, loading_peak = (int((tmp_path / f"peak-{rank}-{step}").read_text()) for step in (2, 3))
        assert loading_peak < 1.1 * training_peak
