"""`register_optimizer`: a rule in plain PyTorch against torch.optim, resharded state, and unregistered names."""

import pytest
import tiny
import torch
from engine import edge_case_model
from optim import reference_optimizers

import fivefold
from fivefold.checkpoint import open_checkpoint
from fivefold.config import OptimizerConfig
from fivefold.config.registries import BUILTIN_OPTIMIZERS, OPTIMIZERS
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.optim import sharded_optimizer
from fivefold.optim.base_optimizer import BaseOptimizer
from fivefold.planner.workload import get_moment_count
from fivefold.utils.errors import UserError

SETTINGS = {"name": "test_adamw", "lr": 0.01, "base_width": 6, "clip_norm": 0.5}


def make_rule_type():
    """A local class, so that the ranks receive it by value."""

    class PlainAdamW(fivefold.UpdateRule):
        state_keys = ("first_moment", "second_moment")

        def update(self, parameter, gradient, state, context):
            beta1, beta2 = self.config.betas
            mean = state["first_moment"].lerp_(gradient, 1 - beta1) / (1 - beta1**context.step)
            variance = state["second_moment"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2**context.step)
            parameter.mul_(context.decay_factor).sub_(context.lr * mean / (variance.sqrt() + self.config.eps))

    return PlainAdamW


@pytest.fixture(autouse=True)
def registered_optimizer():
    fivefold.register_optimizer("test_adamw", make_rule_type())
    yield
    for name in set(OPTIMIZERS) - set(BUILTIN_OPTIMIZERS):
        OPTIMIZERS.unregister(name)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_rule_matches_torch_optim(precision, monkeypatch):
    monkeypatch.setattr(sharded_optimizer, "_MAX_CPU_UPDATE_ELEMENTS", 1000)
    job = tiny.make_job("gpt2", optimizer=SETTINGS, steps=3, precision=precision)
    error, _ = reference_optimizers.compare_with_reference(job, DistributedContext(RankInfo(), torch.device("cpu")))
    assert error < 1e-4


def test_engine_runs_the_rule():
    config = {"optimizer": {"name": "test_adamw", "lr": 3e-3}}
    error, _ = edge_case_model.compare_with_reference(config)
    assert error < 1e-4


def test_state_is_saved_under_zero3_and_resumed_in_one_process(tmp_path):
    run_config = tiny.make_run_config(tmp_path, optimizer=SETTINGS, schedule={"name": "constant"}, compile=False)
    builtin_changes = {"optimizer": SETTINGS | {"name": "adamw"}, "output": str(tmp_path / "builtin")}
    expected = fivefold.train(run_config | builtin_changes)
    fivefold.train(run_config | {"steps": 3, "parallel": {"dp": 2, "zero": 3}})
    assert fivefold.train(run_config).loss == pytest.approx(expected.loss, rel=1e-5)
    key_prefixes = {key.partition("/")[0] for key in open_checkpoint(run_config["output"]).tensors}
    assert key_prefixes == {"param", "first_moment", "second_moment"}


@pytest.mark.parametrize("momentum", [None, 0.9])
@pytest.mark.parametrize("name", [*BUILTIN_OPTIMIZERS, "test_adamw"])
def test_planner_counts_the_state_that_the_rule_declares(name, momentum):
    config = OptimizerConfig(name=name, momentum=momentum)
    assert get_moment_count(config) == len(BaseOptimizer(config).get_state_keys(None))


def test_name_without_an_implementation_is_rejected(tmp_path):
    message = "optimizer 'adafactor' is not registered"
    with pytest.raises(UserError, match=message):
        fivefold.load_config(tiny.make_run_config(tmp_path, optimizer={"name": "adafactor"}))
    unvalidated_config = OptimizerConfig().model_copy(update={"name": "adafactor"})
    for consumer in (BaseOptimizer, get_moment_count):
        with pytest.raises(UserError, match=message):
            consumer(unvalidated_config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": SETTINGS, "device": "xla"}, "xla does not support optimizer.name: test_adamw"),
        ({"optimizer": SETTINGS | {"state_dtype": "bf16"}}, "'test_adamw' does not support optimizer.state_dtype"),
    ],
)
def test_unsupported_setting_is_rejected(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        fivefold.train(tiny.make_run_config(tmp_path, compile=False, **settings))


def test_state_assignment_is_rejected(tmp_path):
    class AssigningRule(fivefold.UpdateRule):
        state_keys = ("velocity",)

        def update(self, parameter, gradient, state, context):
            state["velocity"] = 0.9 * state["velocity"] + gradient

    fivefold.register_optimizer("assigning", AssigningRule)
    with pytest.raises(UserError, match=r"must modify state\['velocity'\] in place"):
        fivefold.train(tiny.make_run_config(tmp_path, optimizer={"name": "assigning"}, compile=False))


@pytest.mark.parametrize(
    ("rule_type", "message"),
    [
        (torch.optim.Adagrad, "must be a subclass of fivefold.UpdateRule"),
        (fivefold.UpdateRule, "exactly one of update and update_chunk"),
        (type("Rule", (make_rule_type(),), {"state_keys": ("param",)}), "state_keys must be"),
        (type("Rule", (make_rule_type(),), {"state_keys": "sum"}), "state_keys must be"),
    ],
)
def test_invalid_registration_is_rejected(rule_type, message):
    with pytest.raises(UserError, match=message):
        fivefold.register_optimizer("rejected", rule_type)
