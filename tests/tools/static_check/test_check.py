import inspect
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import fivefold
from fivefold.backends.xla.static_batch import StaticBatch, pack_static_batch
from fivefold.backends.xla.static_model import StaticInputs, StaticModel, precompute_rotary_table
from fivefold.models.reference_model import ReferenceModel
from fivefold.models.transformer import Transformer
from fivefold.tasks.batching import collate_rows
from fivefold.tools.verification import load_initial_tensors, make_ragged_rows
from fivefold.utils.errors import UserError


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dx):
        return dx / max(dx.norm().tolist(), 1)  # host read


class ViolatingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(4)

    def forward(self, ids):
        x = Clipped.apply(self.embedding(ids))
        if x.isnan().any():  # branch
            x = x * 0
        if x.max().item() > 99:  # branch
            x = x / 2
        x = x if torch.rand(()) < 2 else -x  # branch
        for _ in range(ids.max() // 9):  # branch
            x = x + 1
        x = x[:, : (ids >= 0).sum(1).max()]  # shape
        x = x + torch.zeros(int(ids.min() * 0 + 1))  # shape
        self.used = ids.unique()  # shape
        self.classes = F.one_hot(ids)  # shape
        self.indices = torch.where(ids > 3)  # shape
        self.mean = x.mean().item()  # host read
        self.text = f"{x.sum():.2f}"  # host read
        self.array = ids.cpu()  # host read
        self.counts = np.asarray(ids)  # host read
        self.listed = torch.tensor([ids[0, 0], ids[0, 1]])  # host read
        return self.norm(x[ids >= 0]).square().sum()  # shape


class StaticShapeModel(nn.Module):
    """Uses operations that resemble static-shape violations but are valid."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, ids, labels):
        x = self.layer(self.embedding(ids), src_key_padding_mask=ids == 0).to(ids.device)
        if x.shape[1] > 2 and torch.tensor(2.0).sqrt().item() > 1:
            x = x[:, torch.arange(x.shape[1]).flip(0)].repeat_interleave(2, 2)[..., :9].clone()
        x[ids == 0] = 0
        return {"loss": F.cross_entropy((x + F.one_hot(ids, 9)).flatten(0, 1), labels.flatten())}


def make_ids(length, rows=2):
    return torch.randint(1, 9, (rows, length), generator=torch.Generator().manual_seed(length))


def test_every_violation_is_reported_with_its_line_number():
    model = ViolatingModel()
    report = fivefold.check_static(model, [make_ids(5)])
    lines = enumerate(inspect.getsource(sys.modules[ViolatingModel.__module__]).splitlines(), 1)
    rules = ("branch", "shape", "host read")
    expected_violations = [
        (rule, __file__, line_number) for line_number, line in lines for rule in rules if line.endswith(f"  # {rule}")
    ]
    assert [violation[:3] for violation in report.breaches] == expected_violations and len(expected_violations) == 16
    assert not report.passed and f"{__file__}:{expected_violations[1][2]}" in str(report) and "x.isnan()" in str(report)


def test_model_and_rng_state_are_unchanged():
    model = ViolatingModel()
    model.norm.bias.grad = gradient = torch.ones(4)
    initial_state, rng_state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    fivefold.check_static(model, [make_ids(5), make_ids(6)])
    assert all(torch.equal(x, initial_state[name]) for name, x in model.state_dict().items())
    assert model.norm.bias.grad is gradient and gradient.tolist() == [1] * 4 and model.norm.weight.grad is None
    assert torch.equal(rng_state, torch.get_rng_state())


def test_compilations_are_counted_and_buckets_reduce_them():
    rows = [make_ids(length) for length in (10, 70, 10, 20, 100, 30)] + [make_ids(10, rows=1)]
    report = fivefold.check_static(StaticShapeModel(), ({"ids": x, "labels": x} for x in rows))
    assert report.passed and report.compilations == 6 and report.buckets == fivefold.Buckets((64, 128))
    assert report.causes[-1][:2] == (6, ((1, 10), (1, 10))) and "batch 1: [2, 70], [2, 70]" in str(report)
    padded = [(report.buckets.pad(x, rows=2), report.buckets.pad(x, -100, rows=2)) for x in rows]
    assert fivefold.check_static(StaticShapeModel(), padded).compilations == 2


def test_a_python_number_that_changes_is_a_compilation():
    scales = iter([0.1, 0.2, 0.2])

    def step(x):
        return x.float().sum() * next(scales)

    report = fivefold.check_static(step, [make_ids(4)] * 3)
    assert not report.passed and not report.breaches and report.compilations == 2
    assert report.causes[1].location == (__file__, step.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("batches", [[], make_ids(3), {"ids": make_ids(3)}])
def test_batches_must_be_several(batches):
    with pytest.raises(UserError, match="batches"):
        fivefold.check_static(ViolatingModel(), batches)


@pytest.mark.parametrize("family", ["qwen2", "roberta"])
def test_static_step_passes_and_the_reference_fails(family):
    job = tiny.make_job(family, data={"packing": False})
    model = Transformer(job.architecture)
    tensors = {name: x.requires_grad_() for name, x in load_initial_tensors(job, model, torch.device("cpu")).items()}
    reference = ReferenceModel(model, tensors)
    static = StaticModel(model, reference._get_parameter, precompute_rotary_table(model, 24))

    def step(*tokens):
        inputs = StaticInputs(StaticBatch(*tokens), training=True)
        x, signals = static.run_embedding(inputs), []
        for index in range(job.architecture.num_layers):
            x, query_and_key = static.run_layer_with_qk(inputs, x, index)
            signals.append(static.compute_attention_signals(inputs, *(y.detach() for y in query_and_key), index))
        return static.compute_loss_sums(inputs, x), signals

    batches = [collate_rows(make_ragged_rows(job, indices), indices) for indices in np.arange(12).reshape(3, 4)]
    static_batches = [
        [torch.from_numpy(x[0]) for x in pack_static_batch(batch, job.architecture, 0, 4, 64)[0]] for batch in batches
    ]
    report = fivefold.check_static(step, static_batches)
    assert report.passed and report.compilations == 1, str(report)
    report = fivefold.check_static(
        lambda *tokens: reference.compute_losses(StaticInputs(StaticBatch(*tokens), True)),
        [[x.long() if i == 1 else x for i, x in enumerate(static_batches[0])]],
    )
    assert [violation.rule for violation in report.breaches] == ["shape"]


@pytest.mark.slow
def test_it_needs_no_xla():
    code = "import sys; sys.modules['jax'] = None; import fivefold, torch"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert fivefold.check_static(abs, [torch.ones(2)]).passed"], check=True
    )
