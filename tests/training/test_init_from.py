"""`checkpoint.init_from` with a source run that is still saving, or that has rolled back."""

import shutil
from pathlib import Path

import pytest
import tiny
from training import fault_injection
from training.process_helpers import read_events, read_metrics, replace_output

import fivefold
from fivefold.backends.torch_backend import TorchBackend
from fivefold.training.checkpoint_resolution import resolve_checkpoint


@pytest.fixture
def config(tmp_path):
    settings = {"schedule": {"name": "constant"}, "optimizer": {"lr": 0.01}, "batch": {"global_size": 2}}
    return tiny.make_run_config(tmp_path, model={"overrides": {"num_hidden_layers": 1}}, compile=False, **settings)


def train_model(config, step_count, diverging_batches=()):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("compute_gradients", "apply_update"):
            patch.setattr(TorchBackend, name, getattr(TorchBackend, name))  # restored on exit
        fault_injection.scale_updates(diverging_batches, 1000)()
        fivefold.train(config | {"steps": step_count})


def make_continuation_config(source, name):
    return replace_output(source, name, checkpoint={"init_from": source["output"]})


def test_other_ranks_open_rank_0s_checkpoint_although_a_newer_one_appears(config):
    train_model(config, 2)
    resolved = resolve_checkpoint(config["output"], lambda resolve: resolve())
    train_model(config, 4)
    on_other_rank = resolve_checkpoint(config["output"], lambda resolve: resolved.subdirectory)
    assert resolved.subdirectory == "checkpoints/step-2"
    assert on_other_rank.checkpoint.metadata.step == 2


def test_deepspeed_latest_file_is_resolved_to_its_tag(shared):
    latest_path = next((shared / "deepspeed/checkpoints/z3_ws2_fp32_gpt2").rglob("latest"))
    resolved = resolve_checkpoint(str(latest_path.parent), lambda resolve: resolve())
    assert resolved.subdirectory == latest_path.read_text().strip()


def start_then_advance_source(source):
    """Returns a run that started at the source's step 3. Its only checkpoint, step 16, is too late to roll back to."""
    train_model(source, 3)
    continued = make_continuation_config(source, "continued")
    train_model(continued, 16, diverging_batches=[16])
    train_model(source, 5)
    return continued


def test_rollback_returns_to_the_resolved_checkpoint(config):
    continued = start_then_advance_source(config)
    expected_losses = read_metrics(continued)[:10]
    train_model(continued, 26, diverging_batches=[16])
    assert "to step 3," in read_events(continued, "rollback")[0]["message"]
    assert read_metrics(continued)[:10] == expected_losses


def test_rollback_is_refused_if_the_resolved_checkpoint_was_pruned(config, capsys):
    continued = start_then_advance_source(config)
    shutil.rmtree(Path(config["output"], "checkpoints/step-3"))
    with pytest.raises(fivefold.DivergedError):
        train_model(continued, 26, diverging_batches=[16])
    assert "Cannot roll back to step 3" in capsys.readouterr().err


def test_data_position_survives_a_rollback_a_resume_and_a_chain_of_runs(config):
    train_model(config, 22, diverging_batches=[12])
    second = make_continuation_config(config, "second")
    train_model(second, 24)
    train_model(second, 26)
    third = make_continuation_config(second, "third")
    train_model(third, 28)
    train_model(config, 28)
    assert len(read_events(config, "rollback")) == 1
    assert read_metrics(second) + read_metrics(third) == read_metrics(config)[22:]
