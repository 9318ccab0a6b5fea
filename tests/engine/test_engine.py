import copy
import json
import math
import random
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from engine import edge_case_model
from torch import nn

import fivefold
from fivefold import DivergedError, UserError
from fivefold.checkpoint import open_checkpoint
from fivefold.distributed.module_sharding.module_spec import NdParameterSpec

FP32 = {"precision": "fp32", "device": "cpu"}
CASES = {
    f"zero{stage}": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": stage}}) for stage in range(4)
} | {
    "sgd": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": 3, "offload": "parameters"}}, "sgd"),
    "adam": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": 1, "offload": "optimizer"}}, "adam"),
    "adagrad": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": 2}}, "adagrad"),
    "full": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": 3}, "recompute": "full"}, "sgd"),
    "selective": partial(
        edge_case_model.compare_with_reference, {"parallel": {"zero": 3}, "recompute": "selective"}, "sgd"
    ),
    "reentrant": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": 3}}, "sgd", reentrant=True),
    "meta": partial(edge_case_model.compare_with_reference, {"parallel": {"zero": 3}}, "sgd", meta=True),
}
FAST_CASES = ("adam", "adagrad", "meta")
CHECKPOINT_OPTIMIZERS = (None, "nadam")


@pytest.fixture(scope="module")
def three_rank_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    work = {name: CASES[name] for name in FAST_CASES}
    work |= {"held": edge_case_model.count_gathered_buckets, "edited": edge_case_model.edit_parameters_under_zero3}
    work["bad"] = edge_case_model.step_with_non_finite_rank
    for name in CHECKPOINT_OPTIMIZERS:
        edge_case_model.resume_and_compare(directory / str(name), {}, name)
        work["resumed", name] = partial(
            edge_case_model.resume_and_compare, directory / str(name), {"parallel": {"zero": 1 if name else 3}}, name
        )
    return edge_case_model.run_on_ranks(3, work), directory


def test_zero_stages_match_pytorch_with_rank_dependent_control_flow(three_rank_run):
    errors = {
        (rank, name): rank_results[name][0]
        for rank, rank_results in enumerate(three_rank_run[0])
        for name in FAST_CASES
    }
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.slow
def test_every_zero_stage_matches_pytorch_with_offload_or_recomputation():
    errors = [
        {name: result[0] for name, result in rank_results.items()}
        for rank_results in edge_case_model.run_on_ranks(3, CASES)
    ]
    assert max(max(rank_results.values()) for rank_results in errors) < 1e-4, errors


def test_a_meta_model_starts_from_the_seed_whatever_the_layout(three_rank_run):
    state = torch.get_rng_state()
    with torch.device("meta"):
        model = edge_case_model.EdgeCaseModel()
    single_rank_state = fivefold.Engine(model, FP32).state_dict()
    assert torch.equal(state, torch.get_rng_state()) and single_rank_state["blocks.0.gain"] == 0.7
    assert model.head.weight is model.embed.weight and not torch.equal(*(b.conv.weight for b in model.blocks))
    for rank_results in three_rank_run[0]:
        torch.testing.assert_close(rank_results["meta"][1], single_rank_state, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", CHECKPOINT_OPTIMIZERS)
def test_checkpoints_reshard_from_one_rank_to_three_and_back(three_rank_run, optimizer):
    results, directory = three_rank_run
    resume_results = [
        results[0]["resumed", optimizer],
        edge_case_model.resume_and_compare(directory / str(optimizer), {}, optimizer),
    ]
    assert [steps for _, steps in resume_results] == [4, 6] and max(error for error, _ in resume_results) < 1e-4
    checkpoint = open_checkpoint(str(directory / str(optimizer)))
    assert (
        checkpoint.metadata.aliases["embed.weight"] == "head.weight" and "buffer/blocks.1.shift" in checkpoint.tensors
    )


def test_zero3_holds_only_a_few_blocks_at_once(three_rank_run):
    weights, gradients, buckets, final_counts = three_rank_run[0][0]["held"]
    assert buckets == 12 and weights <= 2 and gradients <= 2 and final_counts == (0, 0)


def test_gathered_parameters_can_be_read_run_and_changed(three_rank_run):
    for rank, rank_results in enumerate(three_rank_run[0]):
        error_message, before, after, gathered_state, loss, loss_after_close = rank_results["edited"]
        assert "only a slice" in error_message
        before["blocks.1.conv.weight"][0] = 1
        torch.testing.assert_close(after, before, rtol=0, atol=0)  # other parameters keep fp32 precision
        assert all(torch.equal(gathered_state[name], after[name].to(gathered_state[name].dtype)) for name in after)
        assert rank or loss == pytest.approx(loss_after_close, rel=0.03)


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(three_rank_run):
    assert [rank_results["bad"] for rank_results in three_rank_run[0]] == [(True, True, 0, False)] * 3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_matches_fp32(precision):
    engine, reference = edge_case_model.create_engine({"precision": precision}), edge_case_model.build_model()
    engine.loss_scaler.scale *= 2**12 if precision == "fp16" else 1
    losses, norms = edge_case_model.train_reference(
        reference, edge_case_model.build_default_optimizer(reference), range(3)
    )
    attempts = ((edge_case_model.train_engine(engine, [step])[0] for _ in range(20)) for step in range(3))
    step_results = [next(step for step in steps if not step.skipped) for steps in attempts]
    assert (engine.skipped_steps > 0) == (precision == "fp16") and engine.module.embed.weight.dtype == engine.dtype
    assert [result.loss for result in step_results] == pytest.approx(losses, rel=0.01)
    assert [result.grad_norm for result in step_results] == pytest.approx(norms, rel=0.03)


def test_recomputation_counts_a_batch_once_in_running_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)) for _ in range(3)))
    states, x = [], torch.randn(9, 4)
    for recompute in ("none", "full"):
        engine = fivefold.Engine(copy.deepcopy(model), {"precision": "bf16", "recompute": recompute})
        torch.manual_seed(1)
        engine.backward(engine(x).float().exp().mean())
        engine.step()
        states.append(engine.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert states[1]["0.1.num_batches_tracked"] == 1


def test_weights_that_the_user_loads_afterwards_are_trained_on():
    engine, expected = (
        edge_case_model.create_engine({"precision": "bf16", "optimizer": {"lr": 0}}),
        edge_case_model.build_model(9).state_dict(),
    )
    engine.module.load_state_dict(expected)
    edge_case_model.train_engine(engine, [0])
    assert all(
        torch.equal(actual.bfloat16(), expected[name].bfloat16()) for name, actual in engine.state_dict().items()
    )
    engine.module.float()
    with pytest.raises(UserError, match="has been moved, cast or resized"):
        edge_case_model.train_engine(engine, [0])


def test_monitor_writes_logs_and_stops_after_max_skips(tmp_path):
    monitor = {"every": 2, "max_skips": 2, "quantiles": [0.5]}
    engine = edge_case_model.create_engine(
        {"output": str(tmp_path), "monitor": monitor, "batch": {"global_size": 2, "micro_size": 1}}
    )
    reference, step_results = edge_case_model.build_model(), []
    reference(*edge_case_model.make_batch(0)).backward()
    for factor in (1, 1, 1, 1, 1, 1, 1e4, 1e4, math.nan, 1):
        engine.backward(engine(*edge_case_model.make_batch(0)) * factor)
        step_results.append(engine.step())
    assert step_results[::2] == [None] * 5 and [step.skipped for step in step_results[1::2]] == [False] * 4 + [True]
    expected = reference.head.bias.grad.square().mean().sqrt().item()
    assert (
        step_results[1].signals["grad_rms"]["head.bias"] == pytest.approx(expected, rel=1e-5)
        and not step_results[5].signals
    )
    assert step_results[1].signals["update_rms"]["head.bias"] == pytest.approx(3e-3, rel=1e-3)
    assert "0.5" in step_results[1].signals["quantiles"]["blocks.1"]["output"]
    for _ in range(2):
        engine.backward(engine(*edge_case_model.make_batch(0)) * math.inf)
    with pytest.raises(DivergedError, match="2 steps in a row"):
        engine.step()
    assert [line["step"] for line in tiny.read_jsonl(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert [line["kind"] for line in tiny.read_jsonl(tmp_path / "events.jsonl")] == ["spike", "skip", "skip", "stop"]


@pytest.mark.parametrize("monitor", [{}, {"recover": True}, {"skip_spikes": True}])
def test_spike_is_skipped_only_with_skip_spikes(monitor):
    engine = edge_case_model.create_engine({"monitor": monitor})
    for factor in (1, 1, 1e4):
        engine.backward(engine(*edge_case_model.make_batch(0)) * factor)
        step = engine.step()
    assert step.skipped == ("skip_spikes" in monitor)


def test_lr_is_constant_unless_steps_is_set(tmp_path):
    (tmp_path / "engine.yaml").write_text(json.dumps(FP32 | {"steps": 2, "schedule": {"name": "linear"}}))
    for config, expected_lrs in ((FP32, [3e-4, 3e-4]), (tmp_path / "engine.yaml", [3e-4, 0])):
        assert [
            step.lr
            for step in edge_case_model.train_engine(fivefold.Engine(edge_case_model.build_model(), config), range(2))
        ] == expected_lrs


def test_invalid_usage_raises_descriptive_errors(tmp_path):
    for config, message in (
        ({"parallel": {"tp": 2}}, "parallel.tp needs one of the built-in"),
        ({"parallel": {"dp": 2}}, "the job has 1 ranks"),
        ({"schedule": {"name": "cosine"}}, "set steps"),
        ({"zero_optimization": {}}, "fivefold.deepspeed.initialize"),
        ({"model": {"freeze": ["nothing*"]}}, "matches no parameter"),
    ):
        with pytest.raises(UserError, match=message):
            edge_case_model.create_engine(config)
    with torch.device("meta"):
        lists = [nn.ParameterList([torch.randn(3)]) for _ in range(2)]
    with pytest.raises(UserError, match="no reset_parameters"):
        fivefold.Engine(lists[0], FP32)
    assert fivefold.Engine(lists[1], FP32, init=lambda module: module[0].fill_(2)).state_dict()["0"].tolist() == [2] * 3

    previous_engine = edge_case_model.create_engine({})
    engine = fivefold.Engine(
        previous_engine.module, FP32, optimizer=edge_case_model.OPTIMIZERS["sgd"](previous_engine.module)
    )
    with pytest.raises(UserError, match="a newer one has taken its module"):
        previous_engine(*edge_case_model.make_batch(0))
    with pytest.raises(UserError, match="no rank has called backward"):
        engine.step()
    engine(*edge_case_model.make_batch(0)).backward()
    with pytest.raises(UserError, match=r"call engine.backward"):
        engine.step()
    with pytest.raises(UserError, match=r"call engine.step"):
        engine.client_optimizer.step()
    engine.discard_gradients()
    edge_case_model.train_engine(engine, [0])
    with pytest.raises(UserError, match=r"plain data.*Random"):
        engine.save(tmp_path, random.Random())
    engine.save(tmp_path, {"numpy": np.random.get_state()})
    assert np.array_equal(engine.load(tmp_path)["numpy"][1], np.random.get_state()[1])
    with pytest.raises(UserError, match="does not fit this optimizer"):
        edge_case_model.create_engine({}).load(tmp_path)
    with pytest.raises(UserError, match="has no tensor named weight"):
        fivefold.Engine(nn.Linear(2, 2), FP32).load(tmp_path)


def test_flat_range_is_partitioned_into_rectangular_regions():
    rng = random.Random(0)
    for _ in range(300):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(0, 5)))
        full_tensor = np.arange(math.prod(shape)).reshape(shape)
        start, stop = sorted(rng.randint(0, full_tensor.size) for _ in range(2))
        blocks = list(
            NdParameterSpec("", shape, range(math.prod(shape[:1])), range(math.prod(shape[1:]))).iterate_regions(
                start, stop
            )
        )
        assert [n for _, block in blocks for n in np.ravel(full_tensor[block.region])] == list(range(start, stop))
        assert all(offset == np.ravel(full_tensor[block.region])[0] for offset, block in blocks)
