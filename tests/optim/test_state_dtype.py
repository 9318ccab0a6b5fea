"""bf16 moments: the rounding is unbiased, the same in every layout, and exact across checkpoints."""

import copy
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from optim.optimizer_state_helpers import (
    OPTIMIZERS,
    assert_states_equal,
    create_rank,
    run_synthetic_updates,
    run_synthetic_updates_on_ranks,
)

import fivefold
from fivefold.backends.xla.supported_features import check_xla_supported
from fivefold.distributed.launch import launch_local_ranks
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim import adamw, sharded_optimizer
from fivefold.optim import stochastic_rounding as rounding

CPU = torch.device("cpu")
LAYOUTS = {
    "transposed-tp-zero3": ("adamw", "gpt2", {"dp": 2, "tp": 2, "zero": 3}),
    "experts": ("adamw", "mixtral", {"dp": 4, "ep": 2, "zero": 1}),
    "shared-kv-heads": ("lamb", "qwen3", {"tp": 4}),
    "tied-pp": ("sgd", "llama", {"dp": 2, "pp": 2, "zero": 2}),
    "muon": ("muon", "gpt2", {"dp": 2, "tp": 2, "zero": 1}),
}


def make_job(name="adamw", family="llama", state_dtype="bf16", **settings):
    return tiny.make_job(family, optimizer=OPTIMIZERS[name] | {"state_dtype": state_dtype}, **settings)


def make_keys(spec, step=0):
    row_keys = rounding.make_row_keys([spec], CPU)
    column_keys = rounding.make_column_keys(rounding.get_row_format(spec), CPU)
    return row_keys, column_keys, torch.tensor([rounding.hash_to_int32(str(step))], dtype=torch.int32)


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_is_unbiased_and_independent_between_moments(sign):
    random_bits = rounding.generate_random_bits(*make_keys(ParameterSpec("weight", (512, 512), range(512), range(512))))
    x = torch.full((512, 512), sign * (1 + 2**-7 / 4))
    first = rounding.round_stochastically(x, random_bits, 0)
    second = rounding.round_stochastically(x, random_bits, 1)
    assert set(first.abs().unique().tolist()) == {1, 1 + 2**-7}
    assert (first.abs() > 1).double().mean() == pytest.approx(1 / 4, abs=0.004)
    assert ((first.abs() > 1) & (second.abs() > 1)).double().mean() == pytest.approx(1 / 16, abs=0.003)


def test_rounding_keeps_bf16_values_and_nan():
    x = torch.tensor([0.0, -0.0, 1.5, -(2.0**-130), torch.inf, -torch.inf, torch.nan, torch.nan])
    x.view(torch.int32)[-1] = 0x7FFFFFFF  # CUDA's NaN
    rounded = rounding.round_stochastically(x, torch.tensor([-1], dtype=torch.int32), 0)
    assert torch.equal(rounded.view(torch.int32), x.view(torch.int32))


def test_transposed_storage_has_the_same_random_bits():
    full_spec = ParameterSpec("weight", (6, 10), range(6), range(10))
    transposed_block = ParameterSpec("weight", (6, 10), range(2, 7), range(1, 4), is_transposed=True)
    expected = rounding.generate_random_bits(*make_keys(full_spec))[transposed_block.region]
    assert torch.equal(rounding.generate_random_bits(*make_keys(transposed_block)).T, expected)


def test_second_moment_follows_a_decay_below_bf16_resolution():
    """Rounding to nearest would leave the second moment at 1."""
    spec = ParameterSpec("weight", (64, 64), range(64), range(64))
    master = torch.zeros(64, 64)
    mean = torch.zeros(64, 64, dtype=torch.bfloat16)
    square = torch.ones(64, 64, dtype=torch.bfloat16)
    hyperparameters = torch.tensor([1, 1, 0, 0.1, 0.001, 1e-8])
    for step in range(200):
        adamw.apply_adamw(master, None, torch.zeros(64, 64), mean, square, hyperparameters, *make_keys(spec, step))
    assert square.double().mean() == pytest.approx(0.999**200, rel=0.002)
    assert square.double().std() < 0.04  # bits that repeat between steps would stall some elements


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_within_bf16_rounding_of_fp32_state(name):
    actual = run_synthetic_updates(make_job(name, precision="bf16"))
    expected = run_synthetic_updates(make_job(name, precision="bf16", state_dtype="fp32"))
    for key, values in actual.items():
        assert np.linalg.norm(values - expected[key]) <= 2**-7 * np.linalg.norm(expected[key]), key
        if not key.startswith("param/"):
            assert not (values.view(np.int32) & 0xFFFF).any()


def test_rounding_depends_on_the_seed_but_not_on_the_chunk_length(monkeypatch):
    expected = run_synthetic_updates(make_job())
    other_seed = run_synthetic_updates(make_job(seed=1))
    key = "exp_avg/model.embed_tokens.weight"
    assert not np.array_equal(other_seed[key], expected[key])
    monkeypatch.setattr(sharded_optimizer, "_MAX_CPU_UPDATE_ELEMENTS", 100)
    assert_states_equal(run_synthetic_updates(make_job()), expected)


def test_kernel_count_does_not_grow_with_the_expert_count():
    def count_chunks(expert_count):
        worker = create_rank(make_job(family="mixtral", overrides={"num_local_experts": expert_count}))
        return sum(len(chunks) for chunks in worker.backend.optimizer._updates.values())

    assert count_chunks(16) == count_chunks(2)


def test_moments_are_bitwise_equal_in_every_layout():
    jobs = {case: make_job(name, family, parallel=parallel) for case, (name, family, parallel) in LAYOUTS.items()}
    results = launch_local_ranks(
        partial(run_synthetic_updates_on_ranks, jobs),
        4,
        ("optim.optimizer_state_helpers", "torch.distributed.pipelining"),
    )
    for case, (name, family, _) in LAYOUTS.items():
        assert_states_equal(results[case], run_synthetic_updates(make_job(name, family)), "exp_avg")


def test_run_resumes_exactly_and_may_change_state_dtype(tmp_path):
    def train(output, steps, state_dtype):
        run = tiny.make_run_config(
            tmp_path, "gpt2", optimizer={"state_dtype": state_dtype}, schedule={"name": "constant"}
        )
        return fivefold.train(run | {"output": str(tmp_path / output), "steps": steps}).loss

    expected = train("uninterrupted", 6, "bf16")
    train("resumed", 3, "bf16")
    assert train("resumed", 6, "bf16") == expected
    train("changed", 2, "fp32")
    train("changed", 4, "bf16")
    assert train("changed", 6, "fp32") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("has_client_optimizer", [False, True])
def test_engine_keeps_bf16_moments_and_follows_torch(has_client_optimizer):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(3, 5, 2), torch.nn.Flatten(), torch.nn.Linear(15, 1))
    reference = copy.deepcopy(model)
    options = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.0}
    reference_optimizer = torch.optim.AdamW(reference.parameters(), **options)
    client = torch.optim.AdamW(model.parameters(), **options) if has_client_optimizer else None
    settings = {"device": "cpu", "precision": "fp32", "optimizer": options | {"state_dtype": "bf16", "clip_norm": 0}}
    engine = fivefold.Engine(model, settings, optimizer=client)
    for x in torch.randn(4, 8, 3, 4):
        engine.backward(engine(x).square().mean())
        engine.step()
        reference_optimizer.zero_grad()
        reference(x).square().mean().backward()
        reference_optimizer.step()
    assert {buffer.dtype for buffer in engine.optimizer.moments["exp_avg"].values()} == {torch.bfloat16}
    torch.testing.assert_close(engine.state_dict(), reference.state_dict(), rtol=0, atol=4 * 0.01 * 2**-7)
    engine.close()


def test_unsupported_optimizers_refuse_bf16_state():
    model = torch.nn.Linear(2, 2)
    settings = {"device": "cpu", "optimizer": {"state_dtype": "bf16"}}
    with pytest.raises(fivefold.UserError, match=r"optimizer\.state_dtype: bf16 cannot apply to this RMSprop"):
        fivefold.Engine(model, settings, optimizer=torch.optim.RMSprop(model.parameters()))
    job = make_job()
    with pytest.raises(fivefold.UserError, match=r"xla does not support optimizer\.state_dtype: bf16"):
        check_xla_supported(job.config, job.architecture, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "lamb", "sgd"])
def test_compiled_kernels_round_like_eager_ones(name):
    """A fused multiply-add may move a value across a rounding threshold, which is rare."""
    actual = run_synthetic_updates(make_job(name, "gpt2", compile=True))
    expected = run_synthetic_updates(make_job(name, "gpt2"))
    differences = [(actual[key] != expected[key]).ravel() for key in expected if key.startswith("exp_avg")]
    assert np.concatenate(differences).mean() < 0.005
