"""Compare one training script under DeepSpeed and fivefold. With pytest -s, print the maximum loss errors."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from deepspeed_api import training_script
from tolerances import get_max_error

from fivefold.checkpoint import convert
from fivefold.deepspeed import factories
from fivefold.optim import deepspeed_schedulers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]
FIVEFOLD_MODULE, DEEPSPEED_MODULE = "fivefold.deepspeed", "deepspeed"
ADAM_PARAMS = {"lr": 1e-3, "weight_decay": 0.1, "adam_w_mode": False, "bias_correction": False}
PLAN = {
    f"{family}-{stage}": {"family": family, "config": training_script.make_deepspeed_config(stage)}
    for family in ("llama", "recurrent")
    for stage in range(4)
} | {
    "gpt2": {"family": "gpt2", "config": training_script.make_deepspeed_config(3)},
    "bert": {"family": "bert", "config": training_script.make_deepspeed_config(2)},
    "opt": {"family": "opt", "config": training_script.make_deepspeed_config(3)},
    "client": {"family": "llama", "config": training_script.make_deepspeed_config(2), "client": True},
    "penalty": {
        "family": "recurrent",
        "config": training_script.make_deepspeed_config(1, optimizer={"type": "Adam", "params": ADAM_PARAMS}),
    },
}


def run_training_script(library, world_size, plan, output_directory):
    (output_directory / "plan.json").write_text(json.dumps(plan))
    command = [
        sys.executable,
        training_script.__file__,
        library,
        str(world_size),
        output_directory / "plan.json",
        output_directory,
    ]
    process = subprocess.run(command, capture_output=True, text=True, cwd=output_directory)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return {name: json.loads((output_directory / f"{library}-{name}.json").read_text()) for name in plan}


def test_training_matches_deepspeed(tmp_path):
    actual, expected = (
        run_training_script(library, 2, PLAN, tmp_path) for library in (FIVEFOLD_MODULE, DEEPSPEED_MODULE)
    )
    max_errors = {name: np.abs(np.subtract(actual[name]["losses"], expected[name]["losses"])).max() for name in PLAN}
    print(*(f"{name}: {error:.1e}" for name, error in max_errors.items()), sep="\n")
    assert get_max_error(max_errors.values()) < 1e-5, max_errors
    for name in PLAN:
        assert len(actual[name]["losses"]) == 20 and actual[name]["losses"][-1] < actual[name]["losses"][0] - 0.1
        for key, tolerance in (("rates", 1e-12), ("norms", 1e-4), ("logits", 1e-4), ("random", 0)):
            np.testing.assert_allclose(actual[name][key], expected[name][key], rtol=tolerance, err_msg=f"{name} {key}")


def test_checkpoint_round_trip_between_deepspeed_and_fivefold(tmp_path):
    def make_job(stage, steps, **checkpoint_paths):
        return {
            "family": "llama",
            "config": training_script.make_deepspeed_config(stage),
            "steps": steps,
        } | checkpoint_paths

    expected = run_training_script(
        DEEPSPEED_MODULE, 2, {"whole": make_job(3, 14), "first": make_job(3, 8, save="a")}, tmp_path
    )
    single_rank_result = run_training_script(FIVEFOLD_MODULE, 1, {"alone": make_job(0, 10, load="a")}, tmp_path)[
        "alone"
    ]
    actual = run_training_script(FIVEFOLD_MODULE, 2, {"second": make_job(2, 11, load="a", save="b")}, tmp_path)[
        "second"
    ]
    assert actual["client"] == single_rank_result["client"] == ["kept", [0, 1, 2], True]
    np.testing.assert_allclose(actual["losses"], expected["whole"]["losses"][8:11], atol=1e-5)
    np.testing.assert_allclose(
        single_rank_result["norms"], expected["whole"]["norms"][8:10], rtol=0.1
    )  # micro-batches differ
    convert(tmp_path / "b", tmp_path / "c", "deepspeed")
    round_trip_result = run_training_script(DEEPSPEED_MODULE, 2, {"third": make_job(2, 14, load="c")}, tmp_path)[
        "third"
    ]
    np.testing.assert_allclose(round_trip_result["losses"], expected["whole"]["losses"][11:], atol=1e-5)


def test_schedulers_and_loss_scaler_match_deepspeed(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime import lr_schedules as reference_schedulers
    from deepspeed.runtime.fp16 import loss_scaler

    rng = np.random.default_rng(0)
    for _ in range(40):
        warmup_steps, total_steps, stair_count = (int(rng.integers(1, upper_bound)) for upper_bound in (9, 30, 4))
        warmup_params = {"warmup_num_steps": warmup_steps, "warmup_type": str(rng.choice(["log", "linear"]))}
        cycle_params = {
            "cycle_first_step_size": warmup_steps,
            "cycle_second_step_size": total_steps,
            "cycle_first_stair_count": stair_count - 1,
        }
        cycle_params |= {"decay_step_size": stair_count - 1, "decay_lr_rate": 0.3, "decay_mom_rate": 0.001}
        for name, params in {
            "WarmupLR": warmup_params | {"warmup_min_lr": [1e-4, 0]},
            "WarmupDecayLR": warmup_params | {"warmup_min_lr": 1e-4, "total_num_steps": total_steps},
            "WarmupCosineLR": warmup_params | {"total_num_steps": total_steps, "warmup_min_ratio": 0.1},
            "LRRangeTest": {"lr_range_test_step_size": warmup_steps, "lr_range_test_staircase": stair_count > 1},
            "OneCycle": cycle_params | {"cycle_min_lr": 1e-4, "cycle_max_lr": [1e-2, 1e-3]},
        }.items():
            histories = []
            for module in (deepspeed_schedulers, reference_schedulers):
                optimizer = torch.optim.Adam([{"params": [torch.zeros(1)], "lr": lr} for lr in (0.1, 0.2)])
                scheduler = getattr(module, name)(optimizer, **params)
                histories.append([])
                for _ in range(45):
                    histories[-1].append([(group["lr"], *group["betas"]) for group in optimizer.param_groups])
                    scheduler.step()
            np.testing.assert_allclose(*histories, rtol=1e-9, atol=1e-15, err_msg=f"{name} {params}")

        monkeypatch.setattr(loss_scaler.dist, "get_rank", lambda: 1)
        scaler = factories.HysteresisLossScaler(
            2.0**60, True, 0, warmup_steps, 1, stair_count, total_steps % 2 == 0, stair_count
        )
        reference_scaler = loss_scaler.DynamicLossScaler(2.0**60, warmup_steps, 1, stair_count, total_steps % 2 == 0)
        for overflow in rng.random(60) < 0.3:
            scaler.record_overflow() if overflow else scaler.record_success()
            reference_scaler.update_scale(overflow)
            assert scaler.scale == reference_scaler.cur_scale
