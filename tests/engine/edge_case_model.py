"""A module with ZeRO edge cases, trained by an Engine and by plain PyTorch on the global batch."""

import copy
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tolerances import get_max_error
from torch import nn
from torch.utils.checkpoint import checkpoint
from training.process_helpers import ChildProcess

import fivefold
from fivefold.tools.verification import compute_relative_errors

VOCAB, HIDDEN_SIZE, SEQ_LEN, ROWS = 23, 10, 6, 7


class EdgeCaseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.LayerNorm(HIDDEN_SIZE), nn.Conv2d(HIDDEN_SIZE, 7, (3, 5), padding="same")
        self.out, self.gain = nn.Linear(7, HIDDEN_SIZE), nn.Parameter(torch.empty(()))
        self.side = nn.Linear(HIDDEN_SIZE, 3)
        self.register_buffer("shift", torch.empty(HIDDEN_SIZE))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.gain, 0.7)
        nn.init.normal_(self.shift)

    def forward(self, x):
        mixed = self.conv(self.norm(x).mT.unflatten(2, (2, -1))).flatten(2).mT
        y = x + self.gain * self.out(mixed.tanh()) + self.shift
        self.penalty = self.side(y).float().square().mean(2)  # its gradient does not come through the output
        return y


class EdgeCaseModel(nn.Module):
    """Tied, unused and frozen parameters; experts that get no rows on some ranks; a weight read from outside."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.head = nn.Linear(HIDDEN_SIZE, VOCAB)  # registered first, executed last
        self.embed, self.unused = nn.Embedding(VOCAB, HIDDEN_SIZE), nn.Linear(3, 3)
        self.blocks = nn.ModuleList([EdgeCaseBlock(), EdgeCaseBlock()])
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.ReLU(inplace=True)) for _ in range(5)
        )
        self.head.weight, self.reentrant = self.embed.weight, reentrant
        self.blocks[1].out.weight = self.blocks[0].out.weight
        self.blocks[0].norm.weight.requires_grad_(False)

    def forward(self, ids, targets):
        x, penalty = self.embed(ids), 0
        for block in (*self.blocks, self.blocks[0]):
            x = block(x)
            penalty = penalty + block.penalty
        rows = []
        for row, first_token_id in zip(x, ids[:, 0].tolist(), strict=True):
            expert = self.experts[first_token_id % 4]
            rows.append(checkpoint(expert, row, use_reentrant=True) if self.reentrant else expert(row))
        logits = self.head(F.linear(torch.stack(rows), self.experts[4][0].weight))
        return (F.cross_entropy(logits.float().mT, targets, reduction="none") + 0.1 * penalty)[targets >= 0].mean()


def build_model(seed=0, **options):
    torch.manual_seed(seed)
    return EdgeCaseModel(**options)


def make_batch(step):
    generator = torch.Generator().manual_seed(step)
    ids, targets = torch.randint(VOCAB, (2, ROWS, SEQ_LEN), generator=generator)
    targets[torch.rand(ROWS, SEQ_LEN, generator=generator) < torch.rand(ROWS, 1, generator=generator)] = -100
    targets[0, 0], targets[3] = 1, -100
    return ids, targets


def train_engine(engine, steps):
    """A row is a micro-batch, so ranks make unequal numbers of passes, and one pass has no labels."""
    step_results = []
    for step in steps:
        for ids, targets in list(zip(*make_batch(step), strict=True))[engine.rank :: engine.world_size]:
            engine.backward(engine(ids[None], targets[None]), tokens=(targets >= 0).sum())
        step_results.append(engine.step())
    return step_results


def build_default_optimizer(model):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda model: torch.optim.Adam(model.parameters(), 3e-3, weight_decay=0.1),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.02, initial_accumulator_value=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), 3e-3),
}


def train_reference(model, optimizer, steps):
    losses, norms = [], []
    for step in steps:
        for parameter in model.parameters():  # an unused parameter gets a zero gradient
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        (loss := model(*make_batch(step))).backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    return losses, norms


def create_engine(config, optimizer=None, meta=False, seed=None, **options):
    with torch.device("meta" if meta else "cpu"):
        model = build_model(seed or (dist.get_rank() if dist.is_initialized() else 0), **options)
    settings = {"precision": "fp32", "device": "cpu", "optimizer": {"lr": 3e-3}} | config
    return fivefold.Engine(model, settings, optimizer=optimizer and OPTIMIZERS[optimizer](model))


def compute_max_error(engine, reference, step_results, reference_metrics, initial_state):
    """The maximum relative error of a loss, a norm, or a tensor's total change."""
    actual_deltas, expected_deltas = (
        {name: (state[name] - initial_state[name]) for name in initial_state}
        for state in (engine.state_dict(), reference.state_dict())
    )
    pairs = zip(
        [result.loss for result in step_results] + [result.grad_norm for result in step_results],
        reference_metrics[0] + reference_metrics[1],
        strict=True,
    )
    return get_max_error(
        [*compute_relative_errors(actual_deltas, expected_deltas).values(), *(abs(a - b) / b for a, b in pairs)]
    )


def compare_with_reference(config, optimizer=None, meta=False, **options):
    engine, reference = create_engine(config, optimizer, meta, **options), build_model()
    initial_state = engine.state_dict()
    if meta:
        reference.load_state_dict(initial_state)
    expected = train_reference(reference, OPTIMIZERS.get(optimizer, build_default_optimizer)(reference), range(3))
    return compute_max_error(engine, reference, train_engine(engine, range(3)), expected, initial_state), initial_state


def resume_and_compare(directory, config, optimizer=None):
    """Resumes from `directory` if it exists, trains two steps, saves, and compares with an uninterrupted run."""
    engine, reference = create_engine(config, optimizer, seed=5 if os.path.exists(directory) else None), build_model()
    extra = engine.load(directory) if os.path.exists(directory) else {"steps": 0}
    steps, initial_state = range(extra["steps"], extra["steps"] + 2), copy.deepcopy(reference.state_dict())
    expected = train_reference(
        reference, OPTIMIZERS.get(optimizer, build_default_optimizer)(reference), range(steps.stop)
    )
    max_error = compute_max_error(
        engine, reference, train_engine(engine, steps), [values[-2:] for values in expected], initial_state
    )
    engine.save(directory, {"steps": engine.step_count})
    return max_error, engine.step_count


def _run_rank(work, rank, world_size, store):
    if hasattr(os, "SCHED_BATCH"):  # as for local ranks: with few cores, gloo's thread otherwise spins
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
    results = {name: call() for name, call in work.items()}
    dist.barrier()
    dist.destroy_process_group()
    return results


def run_on_ranks(world_size, work):
    """Every rank's results of the named calls."""
    with tempfile.TemporaryDirectory() as directory:
        children = [
            ChildProcess(partial(_run_rank, work, rank, world_size, Path(directory, "store").as_uri()))
            for rank in range(world_size)
        ]
        try:
            results = [child.get_result() for child in children]
        finally:
            for child in children:
                child.process.kill()
    assert not any(isinstance(result, Exception) for result in results), results
    return results


def count_gathered_buckets():
    """Returns the peak counts of buckets with full parameters and full gradients, the total, and the final counts."""
    torch.manual_seed(0)
    model, counts = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)) for _ in range(12))), []
    engine = fivefold.Engine(model, {"precision": "fp32", "parallel": {"zero": 3}})

    def record_counts(*_):
        buckets = engine.state.buckets
        gathered_count = sum(bucket.full_parameters.untyped_storage().nbytes() > 0 for bucket in buckets)
        counts.append((gathered_count, sum(bucket._full_gradient is not None for bucket in buckets)))

    for block in model:
        block[0].register_forward_hook(record_counts)
        block[0].weight.register_hook(record_counts)
    for _ in range(2):
        engine.backward(engine(torch.randn(2, 3, 8)).square().mean())
        engine.step()
    max_counts = [max(column) for column in zip(*counts, strict=True)]
    record_counts()
    return *max_counts, len(engine.state.buckets), counts[-1]


def edit_parameters_under_zero3():
    engine = create_engine({"parallel": {"zero": 3}, "precision": "bf16"})
    model, before = engine.module, engine.state_dict()
    try:
        error_message = model.state_dict()
    except fivefold.UserError as error:
        error_message = str(error)
    with engine.gathered(model.blocks[1].parameters(), modifier_rank=1), torch.no_grad():
        model.blocks[1].conv.weight[0] = engine.rank
    with engine.gathered():
        gathered_state = model.state_dict()
        loss = engine(*make_batch(0)).item() if engine.rank == 0 else None  # no other rank is needed
    after = engine.state_dict()
    engine.close()
    return error_message, before, after, gathered_state, loss, model(*make_batch(0)).item()


def step_with_non_finite_rank():
    engine = create_engine({"parallel": {"zero": 2}})
    before = engine.state_dict()
    engine.backward(engine(*make_batch(0)) * (torch.inf if engine.rank == 1 else 1))
    skipped = engine.step().skipped
    is_unchanged = all(torch.equal(before[name], values) for name, values in engine.state_dict().items())
    return skipped, is_unchanged, engine.optimizer.update_count, train_engine(engine, [0])[0].skipped


def get_write_errors(output_directory):
    """The messages of the errors that a step and a save raise."""
    engine = create_engine({"output": output_directory})
    messages = []
    for write in (partial(train_engine, engine, [0]), engine.save):
        try:
            write()
        except fivefold.UserError as error:
            messages.append(str(error))
    return messages
