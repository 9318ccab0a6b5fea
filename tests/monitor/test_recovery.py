"""End-to-end runs with loss spikes, divergence and rollback."""

import json
import math
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import fault_injection
from training.process_helpers import read_events, read_metrics, replace_output, run_command, run_training

import fivefold
from fivefold.checkpoint import CheckpointStore, inspection, open_checkpoint
from fivefold.models.transformer import Transformer
from fivefold.monitor.alerts import AlertState
from fivefold.utils.errors import DivergedError, UserError


def read_event_kinds(config, *event_kinds):
    return [(event["step"], event["kind"]) for event in read_events(config) if event["kind"] in event_kinds]


def read_signals(config):
    return tiny.read_jsonl(Path(config["output"], "signals.jsonl"))


@pytest.fixture(scope="module")
def baseline_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    settings = {"optimizer": {"lr": 0.01}, "eval": {"every": 0, "max_sequences": 60}}
    config = tiny.make_run_config(directory, steps=80, data={"validation": str(directory / "text.txt")}, **settings)
    run_training(config)
    return config


def test_stable_run_has_no_alerts_and_is_unchanged_by_monitoring(baseline_config):
    assert read_events(baseline_config) == []
    assert [line["step"] for line in read_signals(baseline_config)] == [1, 20, 40, 60, 80]
    assert set(read_signals(baseline_config)[0]) > {
        "attention_logit",
        "attention_entropy",
        "grad_rms",
        "update_rms",
        "param_rms",
    }
    run_training(unmonitored_config := replace_output(baseline_config, "off", monitor={"enabled": False}))
    assert read_metrics(unmonitored_config) == read_metrics(baseline_config) and read_signals(unmonitored_config) == []


@pytest.mark.parametrize("step_count", [100, pytest.param(400, marks=pytest.mark.slow)])
def test_rare_class_is_trained_on_exactly_as_without_the_monitor(tmp_path, step_count):
    generator = random.Random(0)
    rows = []
    for index in range(2 * step_count):
        word = "".join(generator.choices("abcdefgh", k=6))
        is_rare = index % 66 == 65 or index == 2 * step_count - 1
        rows.append({"prompt": f"{word} {'fraud' if is_rare else 'legit'}:", "completion": "Y" if is_rare else "N"})
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    settings = {"task": "sft", "steps": step_count, "batch": {"global_size": 2}, "optimizer": {"lr": 0.02}}
    settings |= {"data": {"train": str(path), "packing": False, "shuffle": False}, "compile": False}
    config = tiny.make_run_config(tmp_path, model={"overrides": {"num_hidden_layers": 1}}, **settings)
    unmonitored = replace_output(config, "unmonitored", monitor={"enabled": False})
    checkpoints = [open_checkpoint(fivefold.train(run).checkpoint) for run in (config, unmonitored)]
    assert len(read_events(config, "spike")) >= 3
    assert read_metrics(config) == read_metrics(unmonitored)
    assert [key for key, _ in inspection.diff_checkpoints(*checkpoints) if "/" in key] == []


def test_a_huge_loss_on_one_rank_is_skipped_by_all_and_named(baseline_config):
    config = replace_output(
        baseline_config, "huge", steps=32, parallel={"dp": 2, "zero": 2}, checkpoint={"every": 1, "keep": 9}
    )
    run_training(
        config, fault_injection.scale_loss_and_gradient([30], 1, loss=1e6, gradient=1e6), monitor={"skip_spikes": True}
    )
    spike, skip = read_events(config)
    assert (spike["kind"], skip["kind"]) == ("spike", "skip")
    assert "batch 30" in spike["message"] and "100% of the loss is on rank 1, with sequences 3 to 5" in spike["message"]
    store = CheckpointStore(config["output"])
    assert [key for key, _ in inspection.diff_checkpoints(store.open_step(29), store.open_step(30)) if "/" in key] == []
    assert 30 in [line["step"] for line in read_signals(config)]


def test_corrupt_batches_never_reach_the_weights_and_are_traced_to_their_rows(tmp_path):
    generator, lines = random.Random(0), tiny.TEXT.splitlines()
    rows = [generator.choice(lines)[:32] for _ in range(480)]
    rows[39 * 6 : 45 * 6] = ["".join(generator.choices("<%@~e", [9, 3, 3, 3, 1], k=32)) for _ in range(36)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    data = {"train": str(path), "packing": False, "shuffle": False}
    run_training(
        config := tiny.make_run_config(
            tmp_path, steps=80, data=data, optimizer={"lr": 0.01}, monitor={"skip_spikes": True}
        )
    )
    assert read_event_kinds(config, "skip", "rollback", "shift") == [(step, "skip") for step in range(40, 46)]
    for spike in read_events(config, "spike"):
        assert spike["rows"] == [{"source": str(path), "rows": [6 * spike["step"] - 6, 6 * spike["step"] - 1]}]
        assert spike["tokens"][0]["text"] == "<" and {token["text"] for token in spike["tokens"][:4]} == set("<%@~")


def test_distribution_shift_is_learned_and_not_rolled_back(tmp_path):
    shifted_text = "ΑΒΓ ΔΕΖ ΗΘΙ; " * 500
    (tmp_path / "both.txt").write_text(tiny.TEXT[: 50 * 192] + shifted_text, encoding="utf-8")
    data = {"train": str(tmp_path / "both.txt"), "shuffle": False}
    run_training(
        config := tiny.make_run_config(
            tmp_path, steps=100, data=data, optimizer={"lr": 0.01}, schedule={"name": "constant"}
        )
    )
    assert read_event_kinds(config, "rollback", "shift") == [(58, "shift")]
    assert read_metrics(config)[-1] < 1


DIVERGING_UPDATES = fault_injection.scale_updates(range(40, 46), 300)


def test_divergence_is_rolled_back_with_default_settings_before_any_checkpoint(baseline_config):
    run_training(config := replace_output(baseline_config, "wrecked"), DIVERGING_UPDATES)
    (rollback,) = read_events(config, "rollback")
    assert "from step 48 to step 0, and skipping batches 38 to 48" in rollback["message"]
    assert (
        read_metrics(config, "step") == list(range(1, 81))
        and read_metrics(config)[:37] == read_metrics(baseline_config)[:37]
    )
    assert [line["step"] for line in read_signals(config)] == [1, 20, 40, 60, 80]
    assert read_metrics(config, "validation_loss")[-1] < 1.02 * read_metrics(baseline_config, "validation_loss")[-1]
    assert len(tiny.read_jsonl(Path(config["output"], "superseded/1-metrics.jsonl"))) == 48
    event_accumulator = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    assert [point.value for point in event_accumulator.Scalars("loss")] == pytest.approx(read_metrics(config))


def test_a_recovery_survives_stops_and_kills_under_other_layouts_and_destroys_no_checkpoint(baseline_config):
    run_training(
        reference_config := replace_output(baseline_config, "whole", steps=55, checkpoint={"every": 10, "keep": 1}),
        DIVERGING_UPDATES,
    )
    config = replace_output(reference_config, "pieces")
    run_training(
        config, DIVERGING_UPDATES, fault_injection.send_signal_at_step(44), parallel={"dp": 2, "zero": 3}
    )  # stops during the divergence
    assert CheckpointStore(config["output"]).list_steps() == [
        30,
        40,
        44,
    ]  # the rollback target, the last one before a warning, and the latest
    killed = run_command(
        "train", config, patches=[DIVERGING_UPDATES, fault_injection.send_signal_at_step(50, signal.SIGKILL)]
    )  # just after the rollback
    assert killed.exit_code == -signal.SIGKILL and CheckpointStore(config["output"]).list_steps() == [30]
    run_training(config, DIVERGING_UPDATES, parallel={"pp": 2})
    assert (
        read_events(config, "rollback") == read_events(reference_config, "rollback")
        and len(read_events(reference_config, "rollback")) == 1
    )
    assert read_metrics(config) == pytest.approx(read_metrics(reference_config), rel=1e-4)
    open_checkpoint(f"{config['output']}/superseded/step-44").verify()
    assert CheckpointStore(config["output"]).list_steps() == [55]


def test_all_ranks_roll_back_past_a_corrupt_checkpoint(baseline_config):
    config = replace_output(
        baseline_config, "damaged", steps=50, checkpoint={"every": 10, "keep": 4}, parallel={"dp": 2, "zero": 1}
    )
    run_training(config, DIVERGING_UPDATES, fault_injection.send_signal_at_step(42))
    next(Path(config["output"]).glob("checkpoints/step-30/rank-*")).write_bytes(b"")
    before = read_metrics(config)
    run_training(config, DIVERGING_UPDATES)
    assert "to step 20," in read_events(config, "rollback")[0]["message"] and read_metrics(config)[:37] == before[:37]


def test_divergence_in_the_last_steps_is_rolled_back_before_saving(baseline_config):
    run_training(
        config := replace_output(baseline_config, "late", checkpoint={"every": 70}),
        fault_injection.scale_updates([78], 300),
    )
    assert read_event_kinds(config, "rollback") == [(80, "rollback")]
    assert read_metrics(config, "validation_loss")[-1] < 1.02 * read_metrics(baseline_config, "validation_loss")[-1]


def test_a_run_that_keeps_diverging_stops_with_a_diagnosis(baseline_config):
    config = replace_output(baseline_config, "doomed", checkpoint={"every": 10}, parallel={"dp": 2})
    with pytest.raises(DivergedError, match=r"(?s)even after 3 rollbacks.*model\.qk_norm.*init_from=.*step-\d+"):
        run_training(config, fault_injection.scale_updates(range(40, 999), 300))
    assert [kind for _, kind in read_event_kinds(config, "rollback", "stop")] == ["rollback"] * 3 + ["stop"]
    assert read_events(config, "stop")[0]["diverged"]


def test_first_step_divergence_raises_diverged_error_across_ranks(baseline_config):
    config = replace_output(baseline_config, "absurd", optimizer={"lr": 1e30}, parallel={"dp": 2})
    with pytest.raises(DivergedError, match=r"Lower optimizer\.lr"):
        fivefold.train(config)
    assert read_events(config)[-1]["diverged"]


def test_high_lr_warns_and_pruning_keeps_the_preceding_checkpoint(baseline_config):
    settings = {"optimizer": {"lr": 0.5}, "schedule": {"warmup_steps": 80}, "checkpoint": {"every": 5, "keep": 1}}
    run_training(config := replace_output(baseline_config, "high", monitor={"every": 5, "recover": False}, **settings))
    (warning,) = read_events(config, "attention_logit")
    assert "model.layers." in warning["message"] and "model.qk_norm" in warning["message"]
    first_warning_step = read_event_kinds(config, "attention_logit", "attention_entropy", "log_z", "grad_rms")[0][0]
    assert CheckpointStore(config["output"]).list_steps() == [(first_warning_step - 1) // 5 * 5, 80]
    assert not read_event_kinds(config, "skip", "rollback")


def test_each_warning_names_its_module_and_mitigation_once():
    job, alerts = tiny.make_job("qwen3-moe", {"attention_bias": True}), AlertState()
    query = "model.layers.1.self_attn.q_proj.weight"
    normal_signals = {
        "attention_logit": {"model.layers.0": 30.0, "model.layers.2": math.nan},
        "attention_entropy": {"model.layers.0": 2.0},
        "grad_rms": {query: 1e-4, "model.layers.1.self_attn.k_proj.bias": 1e-12, "model.embed_tokens.weight": 0.0},
        "expert_load": {"model.layers.2": [0.2, 0.05, *[0.125] * 6]},
    }
    abnormal_signals = {
        "attention_logit": {"model.layers.0": 30.0, "model.layers.2": 2000.0},
        "attention_entropy": {"model.layers.0": 0.001, "model.layers.2": 1.0},
        "grad_rms": {query: 1e-8},
        "expert_load": {"model.layers.2": [0, 0.333, 0.333, 0.334, 0, 0, 0, 0]},
    }

    def check_signals(log_z, signals):
        return dict(alerts.check_signals(1, log_z, signals, job.config, Transformer(job.architecture)))

    assert check_signals(5.6, normal_signals) == {}
    warnings = check_signals(-30.0, abnormal_signals)
    expected = {
        "attention_logit": ("model.layers.2", "Lower optimizer.lr"),  # this family has qk-norm already
        "attention_entropy": ("model.layers.0", "optimizer.lr"),
        "log_z": ("lm_head", "z_loss"),
        "grad_rms": (query, "optimizer.eps"),
        "expert_load": ("Expert 3 of model.layers.2", "router_aux_loss_coef"),
    }
    assert warnings.keys() == expected.keys()
    assert all(word in warnings[kind] for kind, words in expected.items() for word in words)
    assert check_signals(-30.0, abnormal_signals) == check_signals(math.nan, {}) == {} and len(alerts.open_alerts) == 5
    assert check_signals(5.0, normal_signals) == {} == alerts.open_alerts


def test_tensorboard_and_wandb_get_the_same_values_quantiles_too(tmp_path, monkeypatch):
    monitor = {"every": 2, "quantiles": [0.01, 0.5], "transforms": ["abs"], "wandb": "trial"}
    config = tiny.make_run_config(tmp_path, "mixtral", steps=3, monitor=monitor)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"fivefold\[wandb\]"):
        fivefold.train(config)
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    fivefold.train(config)
    last, layer = read_signals(config)[-1], "model.layers.1"
    expected = {
        "loss": read_metrics(config)[-1],
        "log_z": read_metrics(config, "log_z")[-1],
        f"attention_logit/{layer}": last["attention_logit"][layer],
        f"expert_load/{layer}/3": last["expert_load"][layer][3],
        f"quantiles/{layer}/gradient_abs/0.5": last["quantiles"][layer]["gradient_abs"]["0.5"],
    }
    event_accumulator = EventAccumulator(f"{config['output']}/tensorboard").Reload()
    assert {tag: event_accumulator.Scalars(tag)[-1].value for tag in expected} == pytest.approx(expected)
    logged = wandb.init.return_value.log.call_args
    assert logged.kwargs["step"] == 3 and expected.items() <= logged.args[0].items()
    assert wandb.init.call_args.kwargs["project"] == "trial" and wandb.init.return_value.__exit__.called
