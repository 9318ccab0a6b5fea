"""Interleaved forward and backward passes, and parameters frozen during training, against plain PyTorch."""

import itertools
from functools import partial

import pytest
import torch
from engine import edge_case_model
from engine.language_model import (
    FP32,
    OPTIMIZERS,
    build_language_model,
    compare_backward_orders,
    compare_freezing,
    make_batch,
    run_forward_passes,
)
from torch import nn

import fivefold


@pytest.mark.parametrize("fuse", [True, False])
def test_backward_passes_in_any_order_give_the_batch_gradient(fuse):
    assert compare_backward_orders({}, fuse) < 1e-4


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_freezing_and_unfreezing_follow_torch_optim(optimizer_name, tmp_path):
    assert compare_freezing({}, optimizer_name, tmp_path) < 1e-4


@pytest.mark.slow
def test_backward_orders_and_freezing_at_every_zero_stage(tmp_path):
    cases = {}
    for stage in range(4):
        config = {"parallel": {"zero": stage}}
        for fuse, recompute in itertools.product((True, False), ("none", "full")):
            cases[stage, fuse, recompute] = partial(compare_backward_orders, config | {"recompute": recompute}, fuse)
        for name in (None, "nadam"):
            cases[stage, name] = partial(compare_freezing, config, name, tmp_path / f"{stage}-{name}")
    for errors in edge_case_model.run_on_ranks(2, cases):
        assert max(errors.values()) < 1e-4, errors


def test_backward_orders_and_freezing_with_gathered_parameters(tmp_path):
    config = {"parallel": {"zero": 3, "offload": "parameters"}}  # ZeRO 3's code path on one rank
    assert compare_backward_orders(config) < 1e-4
    assert compare_freezing(config, None, tmp_path) < 1e-4


@pytest.mark.parametrize("fuse", [True, False])
def test_derived_losses_are_weighted_by_their_own_forward_passes(fuse):
    reference, batch = build_language_model(), make_batch(0, 4)
    reference(**batch).loss.backward()
    expected = nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()]).item()
    engine = fivefold.Engine(build_language_model(), FP32, fuse=fuse)
    outputs = run_forward_passes(engine, batch)
    engine(input_ids=batch["input_ids"])
    engine.backward((outputs[0].loss + 3 * outputs[1].loss) / 4)
    engine.backward(nn.functional.cross_entropy(outputs[3].logits[0, :-1], batch["labels"][3, 1:]))
    engine.backward(outputs[2].loss.mul_(1))
    step = engine.step()
    assert step.tokens == 16
    assert step.grad_norm == pytest.approx(expected, rel=1e-5)


def test_loss_that_is_not_the_mean_over_its_labels_is_refused():
    engine = fivefold.Engine(build_language_model(), FP32)
    with pytest.raises(fivefold.UserError, match="num_items_in_batch=9"):
        engine.backward(engine(**make_batch(0, 2), num_items_in_batch=9).loss)


def test_backward_after_the_weights_changed_is_refused():
    engine = fivefold.Engine(build_language_model(), FP32)
    first, second = run_forward_passes(engine, make_batch(0, 2))
    engine.backward(first.loss)
    engine.step()
    with pytest.raises(fivefold.UserError, match="before step"):
        engine.backward(second.loss)


@pytest.mark.parametrize("name", ["adamw", "muon", "lamb"])
@pytest.mark.parametrize(("frozen_phase", "is_updated"), [("forward", False), ("backward", False), ("step", True)])
def test_parameter_is_updated_only_if_autograd_gives_it_a_gradient(name, frozen_phase, is_updated):
    engine = fivefold.Engine(build_language_model(), FP32 | {"optimizer": {"name": name}})
    key = "model.layers.1.self_attn.k_proj.weight"
    parameter = engine.module.get_parameter(key)
    for phase in (None, frozen_phase):
        before = engine.state_dict()
        parameter.requires_grad_(phase != "forward")
        loss = engine(**make_batch(0, 2)).loss
        parameter.requires_grad_(phase != "backward")
        engine.backward(loss)
        parameter.requires_grad_(phase != "step")
        engine.step()
    unchanged = [key for key, values in engine.state_dict().items() if torch.equal(values, before[key])]
    assert unchanged == ([] if is_updated else [key])


def test_unfreezing_a_parameter_without_optimizer_state_is_refused():
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    engine = fivefold.Engine(model, FP32)
    model.bias.requires_grad_(True)
    with pytest.raises(fivefold.UserError, match="bias was frozen when the engine was made"):
        engine(torch.ones(2))
