import itertools
import json
import math
import random

import numpy as np
import pytest
import tiny
import torch

import fivefold
from fivefold.backends.xla.static_batch import pack_static_batch
from fivefold.config.monitor_config import MonitorConfig
from fivefold.data import IGNORE_INDEX
from fivefold.monitor.spike_detector import SpikeDetectorState
from fivefold.tasks.batching import collate_rows
from fivefold.tools.verification import make_ragged_rows
from fivefold.training.monitored_step import MonitoredStepRunner
from fivefold.utils.errors import UserError


@pytest.mark.parametrize("seed", range(20))
def test_no_other_buckets_pad_less(seed):
    rng = random.Random(seed)
    lengths, batch_size, max_bucket_count = (
        [rng.randint(1, 500) for _ in range(7)],
        rng.randint(1, 3),
        rng.randint(1, 4),
    )
    max_lengths = [max(batch) for batch in itertools.product(lengths, repeat=batch_size)]

    def count_padded_tokens(buckets):
        return sum(map(buckets.find_bucket, max_lengths))

    chosen = fivefold.Buckets.choose(lengths, batch_size, 512, max_bucket_count)
    alternatives = [
        fivefold.Buckets((*bucket_lengths, 512))
        for bucket_lengths in itertools.combinations(range(64, 512, 64), max_bucket_count - 1)
    ]
    assert (
        len(chosen.lengths) <= max_bucket_count
        and chosen.lengths[-1] == 512
        and count_padded_tokens(chosen) == min(map(count_padded_tokens, alternatives))
    )


def test_oversized_or_empty_input_is_rejected():
    buckets = fivefold.Buckets((64,))
    for call in (
        lambda: buckets.find_bucket(65),
        lambda: buckets.pad(torch.ones(3, 5), rows=2),
        lambda: buckets.choose([]),
    ):
        with pytest.raises(UserError):
            call()


def test_buckets_keep_torch_compile_from_recompiling():
    lengths, graphs = random.Random(0).choices(range(1, 500), k=200), []
    buckets = fivefold.Buckets.choose(lengths)
    compiled_sum = torch.compile(
        lambda x: x.sum(), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    for length in lengths:
        assert compiled_sum(buckets.pad(torch.ones(1 + length % 2, length, 3), rows=2)) == (1 + length % 2) * length * 3
    assert len(graphs) == 4


@pytest.mark.parametrize("seed", range(20))
def test_packing_never_splits_a_sequence_and_masks_padding(seed):
    job, indices = tiny.make_job(data={"packing": False}, seed=seed), np.arange(1 + seed)
    rows = make_ragged_rows(job, indices)
    tokens, used_count = pack_static_batch(
        collate_rows(rows, indices), job.architecture, seed, 3, 24, min_micro_batches=7
    )
    assert (
        tokens.input_ids.shape == (7, 3, 24)
        and tokens.is_token[used_count - 1].any()
        and not tokens.is_token[used_count:].any()
    )
    assert tokens.is_token.sum() == rows.lengths.sum() and (tokens.targets[tokens.is_token == 0] == IGNORE_INDEX).all()
    packed_rows = np.stack([tokens.input_ids, tokens.targets, tokens.positions], -1).reshape(-1, 24, 3).astype(np.int64)
    for sequence, length in zip(
        np.stack([rows.input_ids, rows.targets, rows.positions], -1), rows.lengths, strict=True
    ):
        assert any(sequence[:length].tobytes() in row.tobytes() for row in packed_rows)


@pytest.mark.parametrize("seed", range(20))
def test_a_step_within_the_limits_is_always_updated(seed):
    """The XLA program applies an update below the thresholds before `classify_step` is called."""
    rng, detector_state, config, below_threshold_count = random.Random(seed), SpikeDetectorState(), MonitorConfig(), 0
    for step in range(1, 200):
        loss, norm = (base * math.exp(rng.gauss(0, 2 if rng.random() < 0.2 else 0.05)) for base in (3, 1))
        loss_threshold, norm_threshold = detector_state.get_thresholds(config)
        scored = []
        decision = detector_state.classify_step(
            config, step, step, loss, norm, lambda batch, to=scored: to.append(batch) or 9.0
        )
        if loss < loss_threshold and norm < norm_threshold:
            below_threshold_count += 1
            assert decision.should_update and not decision.spike_scores and not scored
    assert below_threshold_count > 100


@pytest.mark.slow
def test_the_pytorch_path_compiles_nothing_after_step_3_of_ragged_batches(tmp_path, monkeypatch):
    rows = [{"input_ids": [5 + i % 50 for i in range(length)]} for length in range(20, 200, 7)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"train": str(tmp_path / "rows.jsonl"), "packing": False, "seq_len": 200}
    graphs, counts, run_step = [], [], MonitoredStepRunner.run_step
    monkeypatch.setattr(
        MonitoredStepRunner, "run_step", lambda *arguments: (run_step(*arguments), counts.append(len(graphs)))[0]
    )
    with torch.compiler.set_stance(force_backend=lambda graph, _, **__: graphs.append(graph) or graph):
        fivefold.train(tiny.make_run_config(tmp_path, data=data, steps=20, compile=True, optimizer={"name": "lamb"}))
    assert counts[0] > 0 and counts[2:] == [counts[2]] * 18
