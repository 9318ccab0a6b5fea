"""Runs stored by 0.1.0 resume with the losses that 0.1.0 gives. write_fixtures.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest
from compatibility import write_fixtures

import fivefold
from fivefold.checkpoint import convert, open_checkpoint

FIXTURE_DIRECTORY = Path(__file__).with_name("v0.1.0")
EXPECTED_LOSSES = json.loads((FIXTURE_DIRECTORY / "expected_losses.json").read_text())
FP32_TOLERANCE = 1e-5


@pytest.fixture(autouse=True)
def fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


@pytest.mark.parametrize("name", write_fixtures.RUN_SETTINGS)
def test_run_resumes_with_the_same_losses(name):
    stored_metrics = Path(name, "metrics.jsonl").read_bytes()
    assert write_fixtures.resume_run(name) == pytest.approx(EXPECTED_LOSSES[name], rel=FP32_TOLERANCE)
    assert Path(name, "metrics.jsonl").read_bytes().startswith(stored_metrics)
    assert fivefold.load_config(f"{name}/run.yaml").steps == open_checkpoint(name).metadata.step


def test_rollback_and_open_warning_survive_a_resume():
    stored_run = open_checkpoint("rollback").metadata.trainer_state
    stored_warning = stored_run["monitor"]["alerts"]["opened"]["attention_logit"]
    assert len(stored_run["rollbacks"]) == 1
    write_fixtures.resume_run("rollback")
    resumed_run = open_checkpoint("rollback").metadata.trainer_state
    assert resumed_run["rollbacks"] == stored_run["rollbacks"]
    assert resumed_run["monitor"]["alerts"]["opened"]["attention_logit"] == stored_warning


def test_engine_resumes_with_the_same_losses():
    engine = write_fixtures.build_engine()
    assert engine.load("engine") == {"epoch": 1}
    losses = write_fixtures.train_engine(engine, write_fixtures.RESUMED_STEP_COUNT)
    assert losses == pytest.approx(EXPECTED_LOSSES["engine"], rel=FP32_TOLERANCE)


def test_lora_run_exports_with_a_moved_base():
    convert("lora", "export", "hf", model="model")
    assert open_checkpoint("export").tensors == open_checkpoint("model").tensors


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("rollback", "model.overrides.rms_norm_eps=0.01"),
        ("rollback", "model.overrides.num_hidden_layers=2"),
        ("rollback", "model.overrides.hidden_act=gelu"),
        ("chat", "model.overrides.attention_dropout=0.1"),
        ("lora", "model.lora.alpha=3"),
    ],
)
def test_changed_model_is_refused(name, override):
    with pytest.raises(fivefold.UserError, match="holds a different experiment"):
        fivefold.train(fivefold.load_config(f"{name}.json", ["steps=100", override]))


def test_engine_with_a_changed_module_is_refused():
    with pytest.raises(fivefold.UserError, match=r"0\.weight"):
        write_fixtures.build_engine(hidden_size=5).load("engine")
