"""Packing, padding and order, compared with reference loops over the documents."""

import random
from collections import Counter

import numpy as np
import pytest

from fivefold.data import corpus, encoding
from fivefold.data.shuffling import get_integer_weights, locate_in_mixture, permute_index
from fivefold.utils.errors import UserError

EOS = 99


def make_random_rows(rng):
    rows = [{"input_ids": [1, 2]}]
    for _ in range(rng.choice([0, 3, 30])):
        ids = [rng.randrange(90, 100) for _ in range(rng.randint(1, 20))]
        labels = [rng.choice([token, token, -100, 0]) for token in ids]
        rows.append({"input_ids": ids, "labels": labels} if rng.random() < 0.3 else {"input_ids": ids})
    return rows


def build_reference_stream(rows, eos):
    """Return (token, target, is_document_start) for every token."""
    stream = []
    for row in rows:
        ids, labels = list(row["input_ids"]), list(row.get("labels", row["input_ids"]))
        if eos is not None and ids[-1] != eos:
            ids.append(eos)
            labels.append(-100 if labels[-1] == -100 else eos)
        stream += zip(ids, [*labels[1:], -100], [True] + [False] * (len(ids) - 1), strict=True)
    return stream


def assert_row_equals(rows, row_index, expected):
    positions = []
    for _, _, is_document_start in expected:
        positions.append(0 if is_document_start or not positions else positions[-1] + 1)
    padding_length = rows.input_ids.shape[1] - len(expected)
    assert rows.lengths[row_index] == len(expected)
    assert rows.input_ids[row_index].tolist() == [item[0] for item in expected] + [0] * padding_length
    assert rows.targets[row_index].tolist() == [item[1] for item in expected] + [-100] * padding_length
    assert rows.positions[row_index].tolist() == positions + [0] * padding_length
    assert {array.dtype for array in vars(rows).values() if array is not None} == {np.dtype(np.int64)}


@pytest.mark.parametrize("seed", range(25))
def test_sequences_match_the_reference_loop(data, monkeypatch, seed):
    monkeypatch.setattr(encoding, "ENCODE_BATCH_SIZE", 200)
    monkeypatch.setattr(corpus, "MAX_RESIDENT_BYTES", 100)
    rng = random.Random(seed)
    documents, seq_len, eos = make_random_rows(rng), rng.choice([2, 5, 16]), rng.choice([EOS, EOS, None])
    path, stream = data.write_file("a.jsonl", documents), build_reference_stream(documents, eos)
    settings = {"seq_len": seq_len, "eos": eos, "size": rng.choice([100, 1000, 100_000]), "model": "/no/tokenizer"}

    validation = data.open_validation(path, **settings)
    assert len(validation) == -(-len(stream) // seq_len)
    rows = validation.read_rows(np.arange(len(validation)))
    for sequence_index in range(len(validation)):
        assert_row_equals(rows, sequence_index, stream[sequence_index * seq_len : (sequence_index + 1) * seq_len])

    indices = [*range(40), 10**9, 2**62]
    rows = data.open_train(path, shuffle=False, **settings).read_rows(np.array(indices))
    for row_index, sequence_index in enumerate(indices):
        assert_row_equals(
            rows, row_index, [stream[(sequence_index * seq_len + i) % len(stream)] for i in range(seq_len)]
        )

    rows = data.open_validation(path, packing=False, truncate=True, **settings).read_rows(range(len(documents)))
    for row_index, document in enumerate(documents):
        assert_row_equals(
            rows, row_index, build_reference_stream([{key: value[:seq_len] for key, value in document.items()}], None)
        )


def write_numbered_rows(data, name, first_id, row_count):
    return data.write_file(name, [{"input_ids": [n, n]} for n in range(first_id, first_id + row_count)])


@pytest.mark.parametrize("epoch", [0, 1, 10**15])
def test_a_packed_epoch_permutes_the_sequences_that_start_in_it(data, epoch):
    path = data.write_file("a.jsonl", [{"input_ids": list(range(250))}])
    indices = [n for n in range(epoch * 250 // 7, epoch * 250 // 7 + 50) if n * 7 // 250 == epoch]
    starts = data.open_train(path, seq_len=7).read_rows(indices).input_ids[:, 0].tolist()
    assert sorted(starts) == [n * 7 % 250 for n in indices] != starts


def test_data_shorter_than_a_sequence_repeats(data):
    rows = data.open_train(data.write_file("a.txt", "ab"), seq_len=8).read_rows([0, 1, 2**62])
    assert rows.input_ids[0].tolist() == [97, 98, 256, 97, 98, 256, 97, 98]
    assert rows.targets[1].tolist() == [-100, 98, 256, -100, 98, 256, -100, 98]
    assert rows.lengths.tolist() == [8, 8, 8]


def test_unpacked_epochs_are_new_permutations_fixed_by_the_seed(data):
    path = write_numbered_rows(data, "a.jsonl", 0, 50)
    order, same_seed_order, other_seed_order = (
        data.open_train(path, seed, packing=False).read_rows(range(100)).input_ids[:, 0] for seed in (1, 1, 2)
    )
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order.tolist() == same_seed_order.tolist() != other_seed_order.tolist()
    assert order[:50].tolist() != order[50:].tolist()


def test_permutation_is_stable_across_versions():
    """Changing `permute_index` would change the data order of every resumed run."""
    assert [permute_index(n, 10, 7) for n in range(10)] == [5, 4, 9, 2, 1, 3, 7, 0, 8, 6]


def test_step_rows_are_independent_of_world_size(data):
    sources = [write_numbered_rows(data, "a.jsonl", 0, 20), write_numbered_rows(data, "b.jsonl", 100, 9)]
    expected = data.open_train(sources, packing=False).read_rows(range(20)).input_ids[:, 0].reshape(5, 4)
    for step, world_size in enumerate([2, 2, 2, 1, 3]):
        indices_by_rank = np.array_split(np.arange(4 * step, 4 * step + 4), world_size)
        ids = [
            data.open_train(sources, packing=False).read_rows(indices).input_ids[:, 0] for indices in indices_by_rank
        ]
        assert np.concatenate(ids).tolist() == expected[step].tolist()
    assert data.open_train(sources).read_rows([]).input_ids.shape == (0, 64)


def test_large_index_reads_only_the_requested_rows(data, monkeypatch):
    read_sizes, read_sequences = [], corpus.Corpus.read_sequences
    monkeypatch.setattr(
        corpus.Corpus,
        "read_sequences",
        lambda self, offsets, *arguments: read_sizes.append(len(offsets)) or read_sequences(self, offsets, *arguments),
    )
    data.open_train(write_numbered_rows(data, "a.jsonl", 0, 50)).read_rows(range(10**9, 10**9 + 4))
    assert read_sizes == [4]


def test_mixture_follows_the_weights_and_covers_every_row(data):
    first_path, second_path = write_numbered_rows(data, "a.jsonl", 0, 30), write_numbered_rows(data, "b.jsonl", 100, 10)
    mixture = data.open_train(
        [{"path": first_path, "weight": 0.3}, {"path": second_path, "weight": 0.1}], packing=False
    )
    ids = mixture.read_rows(range(4 * 10**9, 4 * 10**9 + 40)).input_ids[:, 0]
    assert sorted(ids) == [*range(30), *range(100, 110)]
    assert (ids.reshape(10, 4) >= 100).sum(1).tolist() == [1] * 10
    assert data.read_token_stream([second_path, first_path], packing=False)[::2] == [*range(100, 110), *range(30)]


@pytest.mark.parametrize("seed", range(10))
def test_interleave_preserves_source_order_and_proportions(seed):
    rng = random.Random(seed)
    weights = [rng.choice([rng.random(), 1, 1e-3]) for _ in range(rng.randint(1, 8))]
    sample_counts, integer_weights = [0] * len(weights), get_integer_weights(weights)
    for index in range(500):
        source_index, index_in_source = locate_in_mixture(index, integer_weights)
        assert index_in_source == sample_counts[source_index]
        sample_counts[source_index] += 1
        assert np.abs(np.array(sample_counts) - (index + 1) * np.array(weights) / sum(weights)).max() <= 1.5


def test_permute_is_a_bijection_and_uniform():
    for size in [*range(1, 40), 1000, 1025]:
        assert sorted(permute_index(n, size, size) for n in range(size)) == list(range(size))
    counts = Counter(tuple(permute_index(n, 4, key) for n in range(4)) for key in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 49.7  # chi-squared, 23 degrees, p = 0.001


def test_unpacked_text_gets_no_eos_and_long_rows_are_rejected(data):
    path = data.write_file("a.jsonl", [{"text": "abc"}, {"text": "abcde"}])
    assert data.read_token_stream(path, packing=False, seq_len=5) == list(b"abcabcde")
    assert data.read_token_stream(path, packing=False, seq_len=4, truncate=True) == list(b"abcabcd")
    with pytest.raises(UserError, match=r"a.jsonl, line 2: 5 tokens, but data.seq_len is 4"):
        data.read_token_stream(path, packing=False, seq_len=4)
    assert data.read_token_stream(
        data.write_file("b.txt", "ab " * 99_999), packing=False, seq_len=4, truncate=True
    ) == list(b"ab a")


def test_eos_token_precedence(data):
    text_path, ids_path = data.write_file("a.txt", "a"), data.write_file("a.jsonl", [{"input_ids": [1, 2]}])
    assert data.read_token_stream(text_path, eos=7) == [97, 256]
    assert data.read_token_stream(text_path, size=256) == [97, 0]
    assert data.read_token_stream(ids_path, eos=7) == [1, 2, 7]
    assert data.read_token_stream(ids_path, eos=7, tokenizer="bytes") == [1, 2, 256]
    with pytest.raises(UserError, match="eos_token_id 300 is outside"):
        data.read_token_stream(ids_path, eos=300)
