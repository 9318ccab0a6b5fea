"""Compares the lr schedules with `torch.optim.lr_scheduler`, and checks their peak and final values."""

import random

import pytest
import torch
from torch.optim import lr_scheduler

from fivefold.config import load_config
from fivefold.optim.lr_schedule import get_learning_rate


def compute_learning_rates(steps, **schedule):
    config = load_config(
        {"model": {"source": "unused"}, "optimizer": {"lr": 2.0}, "steps": steps, "schedule": schedule}
    )
    return [get_learning_rate(config, step) for step in range(1, steps + 1)]


def compute_reference_learning_rates(step_count, scheduler, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.0)
    scheduler, learning_rates = scheduler(optimizer, **options), []
    for _ in range(step_count):
        optimizer.step(), scheduler.step()
        learning_rates += scheduler.get_last_lr()
    return learning_rates


@pytest.mark.parametrize(
    ("name", "constant_steps", "scheduler", "options"),
    [
        ("constant", 0, lr_scheduler.ConstantLR, {"factor": 1}),
        ("cosine", 0, lr_scheduler.CosineAnnealingLR, {"T_max": 46, "eta_min": 0.2}),
        ("linear", 0, lr_scheduler.LinearLR, {"start_factor": 1, "end_factor": 0, "total_iters": 46}),
        ("wsd", 41, lr_scheduler.LinearLR, {"start_factor": 1, "end_factor": 0, "total_iters": 5}),
        ("exponential", 0, lr_scheduler.ExponentialLR, {"gamma": 0.1 ** (1 / 46)}),
    ],
)
def test_against_torch(name, constant_steps, scheduler, options):
    expected = (
        [0.5, 1, 1.5, 2]
        + [2] * constant_steps
        + compute_reference_learning_rates(46 - constant_steps, scheduler, **options)
    )
    assert compute_learning_rates(50, name=name, warmup_steps=4) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cosine", "linear", "wsd", "exponential"])
def test_rises_to_the_peak_and_falls_to_the_final_rate(name):
    rng = random.Random(name)
    for _ in range(50):
        steps, warmup_steps, final_ratio = rng.randint(1, 40), rng.choice([0, 1, 5, 60]), rng.choice([0, 0.3, 1])
        learning_rates = compute_learning_rates(
            steps, name=name, warmup_steps=warmup_steps, final_ratio=final_ratio, decay_fraction=rng.uniform(0.5, 1)
        )
        peak_step = max(warmup_steps, 1)
        assert learning_rates[:peak_step] == pytest.approx(
            [2 * step / peak_step for step in range(1, peak_step + 1)][:steps]
        )
        assert learning_rates[peak_step - 1 :] == sorted(learning_rates[peak_step - 1 :], reverse=True)
        assert steps <= peak_step or learning_rates[-1] == pytest.approx(2 * final_ratio)
