import numpy as np
import pytest

from fivefold.data import SequenceRows
from fivefold.distributed.layout import ParallelLayout
from fivefold.tasks.batching import build_micro_batches


@pytest.mark.parametrize("seed", range(30))
def test_each_token_is_assigned_once_and_micro_batches_respect_the_size_limit(seed):
    rng = np.random.default_rng(seed)
    dp, micro_size, row_count = rng.integers(1, [5, 4, 30]).tolist()
    lengths = rng.integers(1, rng.integers(2, 66), row_count)
    tokens = np.arange(row_count * 64).reshape(row_count, 64)
    read_rows, required_counts = SequenceRows(tokens, tokens, tokens % 64, lengths).select_rows, []

    def build_for_all_ranks(all_reduce_max):
        return [
            build_micro_batches(read_rows, range(row_count), ParallelLayout(dp=dp), dp_rank, micro_size, all_reduce_max)
            for dp_rank in range(dp)
        ]

    by_rows = build_for_all_ranks(None)
    build_for_all_ranks(lambda local_count: required_counts.append(local_count) or local_count)
    by_tokens = build_for_all_ranks(lambda _: max(required_counts))
    assert len(by_tokens[0]) == max(required_counts) <= len(by_rows[0])
    for batches_by_rank in (by_rows, by_tokens):
        non_padding_ids = [
            batch.input_ids[batch.sequence_indices >= 0] for batches in batches_by_rank for batch in batches
        ]
        assert (
            len({len(batches) for batches in batches_by_rank}) == 1
            and max(map(len, non_padding_ids)) <= micro_size * 64
        )
        assert np.array_equal(np.concatenate(non_padding_ids), tokens[np.arange(64) < lengths[:, None]])
