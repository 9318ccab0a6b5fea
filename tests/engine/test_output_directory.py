"""An engine locks its output, survives a failed save, and deletes only its own checkpoints."""

import os
import uuid
from functools import partial

import pytest
import tiny
import torch
from engine import edge_case_model
from torch import nn

import fivefold
from fivefold import UserError, deepspeed
from fivefold.checkpoint import CheckpointStore
from fivefold.checkpoint.formats import native


def build_engine(output=None, **settings):
    config = {"precision": "fp32", "compile": False, "output": output and str(output)} | settings
    return fivefold.Engine(nn.Linear(4, 4), config)


def build_deepspeed_engine():
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
    return deepspeed.initialize(model=nn.Linear(4, 4), config=config)[0]


def train_steps(engine, step_count=1):
    for _ in range(step_count):
        engine.backward(engine(torch.ones(2, 4)).square().mean())
        engine.step()
    return engine


def fail_to_write(*_, **__):
    raise UserError("No space left on device")


@pytest.fixture(params=["local", "object_store"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def process_group():
    """`deepspeed.initialize` creates one."""
    was_initialized = torch.distributed.is_initialized()
    yield
    if torch.distributed.is_initialized() and not was_initialized:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("failing_function", ["write_rank_file", "write_manifest"])
@pytest.mark.parametrize("step", [1, 2])
def test_failed_save_keeps_checkpoints_of_the_same_and_later_steps(directory, step, failing_function, monkeypatch):
    train_steps(build_engine(), 2).save(directory, extra="first")
    engine = train_steps(build_engine(), step)
    with monkeypatch.context() as patch:
        patch.setattr(native, failing_function, fail_to_write)
        with pytest.raises(UserError, match="No space"):
            engine.save(directory, extra="second")
    assert build_engine().load(directory) == "first"
    engine.save(directory, extra="third")
    assert build_engine().load(directory) == "third"
    assert build_engine().load(f"{directory}/superseded/step-2") == "first"


def test_pruning_preserves_other_runs_and_continues_after_a_load(directory):
    settings = {"checkpoint": {"keep": 1}}
    train_steps(build_engine()).save(directory)
    second = train_steps(build_engine(**settings), 2)
    second.save(directory)
    train_steps(second).save(directory)
    assert CheckpointStore(directory).list_steps() == [1, 3]
    resumed = build_engine(**settings)
    resumed.load(directory)
    train_steps(resumed).save(directory)
    assert CheckpointStore(directory).list_steps() == [1, 4]


def test_output_is_locked_from_the_first_step_until_close(tmp_path):
    first = train_steps(build_engine(tmp_path))
    with pytest.raises(UserError, match="Another job is writing"), CheckpointStore(str(tmp_path)).lock():
        pass
    with pytest.raises(UserError, match="another engine in this process"):
        train_steps(build_engine(tmp_path))
    with pytest.raises(UserError, match="another engine in this process"):
        build_engine().save(tmp_path)
    assert len(tiny.read_jsonl(tmp_path / "metrics.jsonl")) == 1
    first.close()
    train_steps(build_engine(tmp_path))
    assert train_steps(build_engine(tmp_path)).step_count == 1  # the previous engine is unreachable


@pytest.mark.slow
def test_every_rank_is_refused_while_another_process_holds_the_output(tmp_path):
    lock_owner = train_steps(build_engine(tmp_path))
    for results in edge_case_model.run_on_ranks(
        2, {"errors": partial(edge_case_model.get_write_errors, str(tmp_path))}
    ):
        assert ["Another job is writing" in error for error in results["errors"]] == [True, True]
    assert train_steps(lock_owner).step_count == 2


def test_engine_that_loads_the_run_takes_over_its_output(tmp_path):
    first = train_steps(build_engine(tmp_path))
    first.save()
    second = build_engine(tmp_path)
    second.load()
    train_steps(first)  # loading takes no lock
    train_steps(second).save()
    with pytest.raises(UserError, match="has taken over"):
        train_steps(first)
    assert [line["step"] for line in tiny.read_jsonl(tmp_path / "metrics.jsonl")] == [1, 2]


def test_trainers_output_is_refused_and_unchanged(tmp_path):
    config = tiny.make_run_config(tmp_path, steps=1, compile=False)
    fivefold.train(config)
    output_directory = tmp_path / "out"
    before = {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="holds a run of `fivefold train`"):
        train_steps(build_engine(output_directory))
    with pytest.raises(UserError, match="holds a run of `fivefold train`"):
        build_engine().save(output_directory)
    assert {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()} == before


@pytest.mark.usefixtures("process_group")
def test_save_checkpoint_replaces_only_what_it_saved_under_the_tag(tmp_path, monkeypatch):
    tag_directory = tmp_path / "best"
    train_steps(build_engine()).save(tag_directory, extra="not a tag's checkpoint")
    notes_path = tag_directory / "superseded" / "notes.txt"
    notes_path.parent.mkdir()
    notes_path.write_text("notes")
    engine = train_steps(build_deepspeed_engine(), 2)
    engine.save_checkpoint(tmp_path, "best", {"note": "first"})
    with monkeypatch.context() as patch:
        patch.setattr(native, "write_rank_file", fail_to_write)
        with pytest.raises(UserError, match="No space"):
            engine.save_checkpoint(tmp_path, "best", {"note": "second"})
    with CheckpointStore(str(tag_directory)).lock(), pytest.raises(UserError, match="Another job is writing"):
        engine.save_checkpoint(tmp_path, "best")
    assert engine.load_checkpoint(tmp_path)[1]["note"] == "first"
    engine.save_checkpoint(tmp_path, "best", {"note": "third"})
    assert CheckpointStore(str(tag_directory)).list_steps() == [1, 2]
    train_steps(build_deepspeed_engine()).save_checkpoint(tmp_path, "best", {"note": "fourth"})
    assert engine.load_checkpoint(tmp_path)[1]["note"] == "fourth"
    assert sorted(os.listdir(notes_path.parent)) == ["notes.txt", "step-1"]
    assert build_engine().load(notes_path.parent / "step-1") == "not a tag's checkpoint"
