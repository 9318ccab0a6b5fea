"""The native format: any region is readable from any tiling, and corruption errors name the file."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoint.checkpoint_helpers import (
    ASSETS,
    assert_checkpoint_contains,
    flip_bit,
    make_tensors,
    save_from_ranks,
    split_into_shards,
    start_save,
)

from fivefold.checkpoint import CheckpointMetadata, CheckpointStore, TensorShard, open_checkpoint, tensor_ops
from fivefold.checkpoint.formats import native
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.utils.errors import UserError


def make_random_tiling(rng, region, depth=4):
    if not region or depth == 0 or rng.random() < 0.15:
        return [region]
    axis = rng.integers(len(region))
    split_index = int(rng.integers(region[axis].start, region[axis].stop + 1))
    halves = [slice(region[axis].start, split_index), slice(split_index, region[axis].stop)]
    return [
        tile
        for half in halves
        for tile in make_random_tiling(rng, (*region[:axis], half, *region[axis + 1 :]), depth - 1)
    ]


def make_random_region(rng, shape):
    return tuple(slice(*sorted(rng.integers(size + 1, size=2).tolist())) for size in shape)


@pytest.mark.parametrize("seed", range(8))
def test_any_region_is_readable_from_any_tiling(output, seed, monkeypatch):
    if seed % 2:  # Lower the thresholds so that tensors are chunked and rows are read individually.
        monkeypatch.setattr(tensor_ops, "CHUNK_BYTES", 64)
        monkeypatch.setattr(tensor_ops, "_SHORT_ROW_BYTES", 32)
    rng = np.random.default_rng(seed)
    tensors, shards_by_rank = {}, [[] for _ in range(rng.integers(1, 7))]
    for index, dtype in enumerate([np.float32, ml_dtypes.bfloat16, np.float16, np.int64, bool] * 3):
        shape = tuple(rng.integers(0 if index == 7 else 1, 9, size=index % 4).tolist())
        array = tensors[f"param/{index}"] = rng.normal(0, 50, shape).astype(dtype)
        for region in make_random_tiling(rng, tensor_ops.get_full_region(shape)):
            shards_by_rank[rng.integers(len(shards_by_rank))].append(
                TensorShard(f"param/{index}", shape, region, array[(*region, ...)])
            )
    checkpoint = open_checkpoint(save_from_ranks(CheckpointStore(output), 1, [*shards_by_rank, []]))
    for key, array in tensors.items():
        for region in [make_random_region(rng, array.shape) for _ in range(8)]:
            np.testing.assert_array_equal(checkpoint.read(key, region), array[region], strict=True)
    assert_checkpoint_contains(checkpoint, tensors)
    checkpoint.verify()


def test_tiling_check_agrees_with_counting():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.integers(1, 5, size=rng.integers(0, 4)).tolist())
        regions = make_random_tiling(rng, tensor_ops.get_full_region(shape))
        regions = regions[rng.integers(2) :] + [make_random_region(rng, shape)] * rng.integers(2)
        coverage_counts = np.zeros(shape)
        for region in regions:
            coverage_counts[region] += 1
        bounds = np.array([[(s.start, s.stop) for s in region] for region in regions], np.int64)
        assert (
            tensor_ops.covers_exactly_once(bounds.reshape(len(regions), len(shape), 2), shape)
            == (coverage_counts == 1).all()
        )


def test_inconsistent_shards_are_not_committed(output):
    store = CheckpointStore(output)
    first_rank_shards, _ = split_into_shards({"param/w": np.zeros((4, 6))}, 2)
    with pytest.raises(UserError, match="param/w overlap or leave a gap"):
        save_from_ranks(
            store, 1, [first_rank_shards, first_rank_shards]
        )  # The element count is correct, but the regions overlap.
    with pytest.raises(UserError, match="param/w is both"):
        save_from_ranks(
            store, 2, [first_rank_shards, split_into_shards({"param/w": np.zeros((4, 6), np.float32)}, 2)[1]]
        )
    with pytest.raises(ValueError, match="its box is"):
        start_save(store, 3, [first_rank_shards[0]._replace(data=np.zeros(3))]).wait()
    assert store.list_steps() == []


def test_read_accesses_only_the_required_shards_and_rows(tmp_path, monkeypatch):
    array = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    save_from_ranks(CheckpointStore(str(tmp_path)), 1, split_into_shards({"param/w": array}, 8))
    checkpoint, reads, read_into = CheckpointStore(str(tmp_path)).open_step(1), [], StoragePath.read_into

    def record_read(file, buffer, offset):
        reads.append((file.name[:10], len(buffer)))
        read_into(file, buffer, offset)

    monkeypatch.setattr(StoragePath, "read_into", record_read)
    np.testing.assert_array_equal(checkpoint.read("param/w", np.s_[10:12, 8:16]), array[10:12, 8:16])
    assert [read for read in reads if read[0] != native.INDEX_FILE] == [("rank-00001", 2 * 8 * 4)]
    with pytest.raises(ValueError, match="not a block"):
        checkpoint.read("param/w", np.s_[0:65, 0:64])


def test_any_bit_flip_raises_an_error_naming_the_file(tmp_path):
    directory = Path(save_from_ranks(CheckpointStore(str(tmp_path)), 1))

    def read_corners(checkpoint):
        checkpoint.read_assets()
        for key, region in [("param/w", np.s_[:1, :1]), ("param/w", np.s_[3:, 5:]), ("buffer/n", None)]:
            checkpoint.read(key, region)

    for file in sorted(directory.iterdir()):
        for byte_offset in range(file.stat().st_size):
            flip_bit(file, byte_offset, byte_offset % 8)
            for operation in (native.NativeCheckpoint.verify, read_corners):
                with pytest.raises(UserError, match=re.escape(str(file))):
                    operation(open_checkpoint(str(directory)))
            flip_bit(file, byte_offset, byte_offset % 8)


@pytest.mark.parametrize("corrupt", [lambda data: data[:-1], lambda data: b"", lambda data: data + b"0", None])
def test_truncated_extended_or_missing_file_error_names_the_file(tmp_path, corrupt):
    directory = Path(save_from_ranks(CheckpointStore(str(tmp_path)), 1))
    for file in sorted(directory.iterdir()):
        data = file.read_bytes()
        file.write_bytes(corrupt(data)) if corrupt else file.unlink()
        with pytest.raises(UserError, match=re.escape(str(file))):
            open_checkpoint(str(directory)).verify()
        file.write_bytes(data)


def rewrite_manifest(directory, **changes):
    file = Path(directory) / native.MANIFEST_FILE
    manifest = json.loads(file.read_text()) | changes
    del manifest["checksum"]
    file.write_bytes(native.encode_manifest(manifest))


def test_newer_format_version_raises_instead_of_being_skipped(tmp_path):
    store = CheckpointStore(str(tmp_path))
    save_from_ranks(store, 1)
    rewrite_manifest(save_from_ranks(store, 2), version=native.FORMAT_VERSION + 1)
    with pytest.raises(UserError, match="Upgrade"):
        store.open_latest()


@pytest.mark.parametrize("change", [{"shards": {"../outside.bin": 1}}, {"assets": {"/outside": ""}}])
def test_manifest_path_traversal_is_rejected(tmp_path, change):
    rewrite_manifest(directory := save_from_ranks(CheckpointStore(str(tmp_path)), 1), **change)
    with pytest.raises(UserError, match="not a plain name"):
        open_checkpoint(directory)


def test_a_version_1_checkpoint_still_opens():
    checkpoint = open_checkpoint(str(Path(__file__).parent / "format-v1"))
    checkpoint.verify()
    assert_checkpoint_contains(checkpoint, make_tensors(7) | {"exp_avg/w": np.ones((4, 6), ml_dtypes.bfloat16)})
    assert checkpoint.metadata == CheckpointMetadata(
        step=7, update_count=6, aliases={"head": "w"}, trainer_state={"position": 224}
    )
    assert checkpoint.read_assets() == ASSETS
