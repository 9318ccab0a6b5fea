"""Files with valid checksums and mutated contents: reading returns tensors or raises UserError, and terminates."""

import pickle
import random
import tracemalloc

import pytest
import torch
from checkpoint.formats.deepspeed.deepspeed_helpers import (
    export_deepspeed,
    export_universal,
    make_synthetic_checkpoint,
    read_all_tensors,
    replace_pickle,
)

from fivefold.checkpoint.formats import torch_reader
from fivefold.utils.errors import UserError

FUZZ_VALUES = [None, -1, 0, 2**62, 1.5, "text", [], [None], {}, {"x": 1}, (1, 2), True, torch.zeros(3), torch.zeros(())]
KINDS = [0, 2, 3, "universal"]


def list_entries(tree):
    """Return (container, key) for every entry of the nested dicts and lists in `tree`."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else []
    return [entry for key in keys for entry in ((tree, key), *list_entries(tree[key]))]


def mutate_value(file, rng):
    root = [torch.load(file, weights_only=False)]  # trusted: written by this test
    container, key = rng.choice(list_entries(root))
    if container is not root and rng.random() < 0.3:
        del container[key]
    else:
        container[key] = rng.choice(FUZZ_VALUES)
    torch.save(root[0], file)


def mutate_bytes(file, rng):
    def splice_random_bytes(data):
        offset = rng.randrange(len(data))
        return data[:offset] + rng.randbytes(rng.randrange(3)) + data[offset + rng.randrange(3) :]

    replace_pickle(file, splice_random_bytes)


def measure_rejection_rate(kind, directory, seeds):
    source = (
        export_universal(make_synthetic_checkpoint(), directory)
        if kind == "universal"
        else export_deepspeed(make_synthetic_checkpoint(), directory, 2, kind)
    )
    files, rejected_count = sorted(source.rglob("*.pt")), 0
    for seed in seeds:
        rng = random.Random(seed)
        (file,) = rng.choices(files, [file.stat().st_size for file in files])
        original_bytes = file.read_bytes()
        rng.choice([mutate_value, mutate_bytes])(file, rng)
        try:
            read_all_tensors(source)
        except UserError:
            rejected_count += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}, {file.name}") from error
        file.write_bytes(original_bytes)
    return rejected_count / len(seeds)


@pytest.mark.parametrize("kind", KINDS)
def test_mutated_pickle_raises_only_user_error(kind, tmp_path):
    assert measure_rejection_rate(kind, tmp_path / "source", range(100)) > 0.2


def test_large_memo_index_has_bounded_memory(tmp_path):
    torch.save(7, file := tmp_path / "a.pt")
    replace_pickle(file, lambda data: data[:-1] + pickle.LONG_BINPUT + (2**24).to_bytes(4, "little") + pickle.STOP)
    tracemalloc.start()
    try:
        assert torch_reader.load_torch_file(str(file)) == 7
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_large_bytearray_length_has_bounded_memory(tmp_path):
    torch.save(7, file := tmp_path / "a.pt")
    replace_pickle(file, lambda data: data[:-1] + pickle.BYTEARRAY8 + (2**28).to_bytes(8, "little") + pickle.STOP)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="cannot be read safely"):
            torch_reader.load_torch_file(str(file))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_mutated_pickle_raises_only_user_error_with_more_seeds(kind, tmp_path):
    assert measure_rejection_rate(kind, tmp_path / "source", range(100, 3000)) > 0.2
