"""`fivefold sweep`: derived metrics, and end-to-end sweeps of a tiny model."""

import json
import math
import os
import signal

import pytest
import tiny
import yaml
from typer.testing import CliRunner

import fivefold
from fivefold.backends.torch_backend import TorchBackend
from fivefold.cli import app
from fivefold.report.sweep_report import ModelSizeResult, SweepResult, Trial
from fivefold.tools.sweep import run_sweep


def run_sweep_command(directory, run, *arguments):
    (directory / "run.yaml").write_text(yaml.safe_dump(run))
    return CliRunner().invoke(app, ["sweep", str(directory / "run.yaml"), *arguments])


def test_sensitivity_uses_the_initial_loss_for_a_diverged_run():
    size = ModelSizeResult("", 1, [Trial(lr, 10, loss, 1, "") for lr, loss in enumerate([math.nan, 4, 2, 50])])
    assert (size.lr_sensitivity, size.best_trial.lr) == ((10 + 4 + 2 + 10) / 4 - 2, 2)


def test_the_fit_is_quadratic_in_the_logarithms():
    compute_logit = lambda n: 10 ** (0.1 * math.log10(n) ** 2 - 0.5 * math.log10(n) + 1)  # noqa: E731
    sizes = [
        ModelSizeResult("", n, [Trial(0.01, 1, 1, compute_logit(n), ""), Trial(0.1, 1, 1, math.nan, "")])
        for n in (1e5, 1e6, 3e6, 1e7)
    ]
    assert SweepResult(sizes, 1e9).predicted_logits == {0.01: pytest.approx(compute_logit(1e9))}
    assert "likely to diverge" in list(SweepResult(sizes, 1e9).build_tables())[-1][1].rows[0][2]
    assert SweepResult(sizes[:2], 1e9).predicted_logits == {}


def test_a_sweep_that_is_interrupted_diverges_and_resumes(tmp_path, monkeypatch):
    run, steps, compute_gradients = (
        tiny.make_run_config(tmp_path, steps=12, monitor={"max_skips": 2}),
        [],
        TorchBackend.compute_gradients,
    )

    def count_and_interrupt(*arguments):
        steps.append(None)
        if len(steps) == 15:
            os.kill(os.getpid(), signal.SIGTERM)
        return compute_gradients(*arguments)

    monkeypatch.setattr(TorchBackend, "compute_gradients", count_and_interrupt)
    assert "stopped at step 3" in str(run_sweep_command(tmp_path, run, "--lr", "1e-2, 1e-3,1e30").exception)
    (size,) = json.loads(run_sweep_command(tmp_path, run, "--lr", "1e-3,1e-2,1e30", "--json").stdout)["sizes"]
    losses = [
        [line["loss"] for line in tiny.read_jsonl(tmp_path / f"out/lr-{lr}/metrics.jsonl")] for lr in (1e-3, 1e-2, 1e30)
    ]
    final_losses = [sum(losses[0][-2:]) / 2, sum(losses[1][-2:]) / 2, losses[2][0]]
    assert size["lr_sensitivity"] == pytest.approx(sum(final_losses) / 3 - min(final_losses))
    assert size["best_lr"] == 1e-2 and size["trials"][2]["final_loss"] is None
    assert json.loads((tmp_path / "out/sweep.json").read_text())["sizes"] == [size]
    assert "diverged" in run_sweep_command(tmp_path, run, "--lr", "1e-3,1e-2,1e30").stdout
    assert len(steps) == sum(map(len, losses))  # no step ran twice
    assert "a different experiment" in str(run_sweep_command(tmp_path, run, "--lr", "1e-3", "seed=1").exception)


def test_sizes_validation_and_the_pages(tmp_path, open_page):
    (tmp_path / "held-out.txt").write_text(tiny.TEXT[:200])
    run = tiny.make_run_config(tmp_path, steps=2, data={"validation": str(tmp_path / "held-out.txt")})
    sizes = ["hidden_size=8,num_hidden_layers=1", "hidden_size=16", run["model"]["source"]]
    arguments = [f"--size={size}" for size in sizes] + ["--lr=1e-3,1e-2", "--extrapolate=1e5"]
    result = run_sweep_command(tmp_path, run, *arguments, f"--html={tmp_path / 'sweep.html'}")
    assert "Extrapolated to 100,000 parameters" in result.stdout
    size_results = json.loads((tmp_path / "out/sweep.json").read_text())["sizes"]
    assert size_results[0]["parameters"] < size_results[1]["parameters"] < size_results[2]["parameters"]
    trial = size_results[2]["trials"][1]
    assert trial["initial_loss"] == pytest.approx(fivefold.evaluate(run).loss)
    assert trial["final_loss"] == pytest.approx(fivefold.evaluate(run | {"output": trial["output"]}).loss)
    assert open_page(tmp_path / "sweep.html").locator("figure").count() == 3
    report = CliRunner().invoke(app, ["report", run["output"], "--html", str(tmp_path / "runs.html")])
    assert report.output.count("After 2 steps") == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rates": [0]}, "above 0"),
        ({"learning_rates": [math.nan]}, "above 0"),
        ({"target": 1e9}, "three sizes"),
        ({"sizes": ["hidden_size=16", "hiden_size=32"]}, "hiden_size"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(arguments, message, tmp_path):
    with pytest.raises(fivefold.UserError, match=message):
        run_sweep(tiny.make_run_config(tmp_path), **arguments)
    assert not (tmp_path / "out").exists()
