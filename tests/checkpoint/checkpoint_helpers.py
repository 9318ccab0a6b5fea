"""Helpers for checkpoint tests: saving from simulated ranks and corrupting files."""

import numpy as np

from fivefold.checkpoint import CheckpointMetadata, TensorShard
from fivefold.checkpoint.tensor_ops import get_full_region

ASSETS = {"tokenizer.json": b"{}"}


def make_tensors(step):
    return {"param/w": np.arange(24, dtype=np.float32).reshape(4, 6) + step, "buffer/n": np.array(step)}


def split_into_shards(tensors, world_size):
    """Return one list of TensorShard views per rank, split along the last dimension."""
    shards_by_rank = [[] for _ in range(world_size)]
    for key, array in tensors.items():
        if array.ndim == 0:
            shards_by_rank[-1].append(TensorShard(key, (), (), array))
            continue
        size = array.shape[-1]
        for rank, shards in enumerate(shards_by_rank):
            region = (
                *get_full_region(array.shape[:-1]),
                slice(size * rank // world_size, size * (rank + 1) // world_size),
            )
            shards.append(TensorShard(key, array.shape, region, array[region]))
    return shards_by_rank


def start_save(store, step, shards, rank=0, world_size=1, **options):
    defaults = {
        "job_token": "job",
        "metadata": CheckpointMetadata(step=step),
        "assets": ASSETS,
        "keep_count": 3,
        "timeout_s": 20,
    }
    return store.save(step, shards, rank=rank, world_size=world_size, **defaults | options)


def save_from_ranks(store, step, shards_by_rank=None, **options):
    shards_by_rank = shards_by_rank or split_into_shards(make_tensors(step), 2)
    saves = [
        start_save(store, step, shards, rank, len(shards_by_rank), **options)
        for rank, shards in enumerate(shards_by_rank)
    ]
    for pending_save in reversed(saves):
        pending_save.wait()
    return saves[0].path


def assert_checkpoint_contains(checkpoint, tensors):
    assert checkpoint.tensors == {key: (array.shape, array.dtype) for key, array in tensors.items()}
    for key, array in tensors.items():
        assert checkpoint.read(key).tobytes() == array.tobytes(), key


def flip_bit(path, byte_offset, bit=0):
    data = bytearray(path.read_bytes())
    data[byte_offset] ^= 1 << bit
    path.write_bytes(data)
