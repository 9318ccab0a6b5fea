"""`fivefold.train(config, callbacks=[...])`."""

import math
import os
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
from training.process_helpers import read_events, read_metrics, replace_output, write_run_file

import fivefold
from fivefold.backends.torch_backend import TorchBackend
from fivefold.checkpoint import CheckpointStore

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "early_stopping_callback.py"


def make_config(tmp_path, **settings):
    config = tiny.make_run_config(tmp_path, compile=False, **settings)
    config["data"]["validation"] = config["data"]["train"]
    return tiny.merge_configs(config, {"eval": {"max_sequences": 4}})


class HookRecorder(fivefold.Callback):
    def __init__(self):
        self.calls = []
        for hook_name in vars(fivefold.Callback):
            if hook_name.startswith("on_"):
                setattr(self, hook_name, self.make_hook(hook_name))

    def make_hook(self, hook_name):
        return lambda context, *_: self.calls.append(f"{hook_name} {context.step}")


class StepCounter(fivefold.Callback):
    def __init__(self, stop_step=None):
        self.stop_step = stop_step
        self.step_count = 0

    def on_step_end(self, context):
        self.step_count += 1
        context.add_metric("step_count", torch.tensor(self.step_count))
        if context.step == self.stop_step:
            context.request_stop()

    def state_dict(self):
        return {"step_count": self.step_count}

    def load_state_dict(self, state):
        self.step_count = state["step_count"]


def test_hooks_are_called_in_the_documented_order(tmp_path):
    recorder = HookRecorder()
    fivefold.train(make_config(tmp_path, steps=2), callbacks=[recorder])
    assert recorder.calls == [
        "on_train_begin 0",
        *["on_step_begin 1", "on_step_end 1", "on_log 1", "on_step_finalize 1"],
        *["on_step_begin 2", "on_step_end 2", "on_evaluate 2", "on_log 2", "on_step_finalize 2"],
        *["on_save_begin 2", "on_save 2", "on_train_end 2"],
    ]


def test_stopped_run_resumes_with_its_callback_state_and_unchanged_losses(tmp_path):
    config = make_config(tmp_path)
    assert fivefold.train(config, callbacks=[StepCounter(stop_step=2)]).step == 2
    assert read_events(config, "stop")[0]["message"].startswith("Stopped by a callback, and saved at step 2.")
    assert fivefold.train(config, callbacks=[HookRecorder(), StepCounter()]).step == 6
    assert read_metrics(config, "step_count") == [1, 2, 3, 4, 5, 6]

    reference_config = replace_output(config, "reference")
    fivefold.train(reference_config)
    assert read_metrics(config) == read_metrics(reference_config)
    assert "callbacks" not in CheckpointStore(reference_config["output"]).open_step(6).metadata.trainer_state


def test_requests_of_one_rank_apply_to_all_ranks(tmp_path):
    class SingleRankRequests(fivefold.Callback):
        """Only rank 1 makes requests."""

        def on_step_end(self, context):
            context.add_metric("rank", context.rank)
            if context.rank == 1 and context.step == 1:
                context.request_evaluation()
            if context.rank == 1 and context.step == 2:
                context.request_save()

        def on_save(self, context):
            CheckpointStore(context.config.output).open_step(context.step).verify()
            assert Path(context.checkpoint_path).name == f"step-{context.step}"
            if context.rank == 1 and context.step == 4:
                context.request_stop()

    config = make_config(tmp_path, parallel={"dp": 2, "zero": 3}, checkpoint={"every": 4})
    assert fivefold.train(config, callbacks=[SingleRankRequests()]).step == 4
    assert CheckpointStore(config["output"]).list_steps() == [2, 4]
    assert [loss is not None for loss in read_metrics(config, "validation_loss")] == [True, False, False, False]
    assert read_metrics(config, "rank") == [0, 0, 0, 0]


@pytest.mark.parametrize(("checkpoint_interval", "rollback_step"), [(0, 0), (2, 2)])
def test_rollback_restores_callback_state(tmp_path, monkeypatch, checkpoint_interval, rollback_step):
    update = TorchBackend.apply_update
    update_count = 0

    def corrupt_fourth_update(backend, lr, norm):
        nonlocal update_count
        update_count += 1
        update(backend, math.nan if update_count == 4 else lr, norm)

    monkeypatch.setattr(TorchBackend, "apply_update", corrupt_fourth_update)
    config = make_config(tmp_path, steps=8, checkpoint={"every": checkpoint_interval}, monitor={"patience": 2})
    recorder = HookRecorder()
    fivefold.train(config, callbacks=[StepCounter(), recorder])
    assert f"on_rollback {rollback_step}" in recorder.calls
    assert read_metrics(config, "step_count") == list(range(1, 9))


def test_example_stops_early_on_two_ranks(tmp_path, monkeypatch, capsys):
    config = make_config(tmp_path, eval={"every": 1}, optimizer={"lr": 1e-6})
    monkeypatch.setattr(
        sys, "argv", [os.fspath(EXAMPLE_PATH), write_run_file(config), "parallel.dp=2", "parallel.zero=3"]
    )
    runpy.run_path(os.fspath(EXAMPLE_PATH), run_name="__main__")
    losses = read_metrics(config, "validation_loss")
    assert read_metrics(config, "validation_bits_per_token") == [loss / math.log(2) for loss in losses]
    assert capsys.readouterr().out == f"Finished at step 3. Best validation loss: {losses[0]:.4f}\n"
    assert CheckpointStore(config["output"]).list_steps() == [3]


def make_callback(**methods):
    return type("Custom", (fivefold.Callback,), methods)()


@pytest.mark.parametrize(
    ("callbacks", "expected_message"),
    [
        (StepCounter(), "callbacks must be a list"),
        ([StepCounter], r"callbacks\[0\] must be an instance"),
        ([make_callback(on_epoch_end=lambda *_: None)], "Custom.on_epoch_end is not a hook"),
        ([make_callback(state_dict=lambda _: {})], "both state_dict and load_state_dict"),
        ([make_callback(state_dict=lambda _: {"x": object()}, load_state_dict=print)], r"Custom.state_dict\(\).*plain"),
        ([make_callback(on_step_end=lambda _, context: context.add_metric("loss", 0))], "built-in metric"),
        ([make_callback(on_step_end=lambda _, context: context.add_metric("x", [1, 2]))], "must be a scalar"),
        ([make_callback(on_log=lambda _, context: context.add_metric("x", 0))], "must be called in on_step_begin"),
        ([make_callback(on_step_end=lambda _, context: context.request_evaluation())], "needs data.validation"),
    ],
)
def test_invalid_callback_is_refused(tmp_path, callbacks, expected_message):
    with pytest.raises(fivefold.UserError, match=expected_message):
        fivefold.train(tiny.make_run_config(tmp_path, compile=False), callbacks=callbacks)
