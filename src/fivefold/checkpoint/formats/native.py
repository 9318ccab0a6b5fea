"""The native format: one file of concatenated tensor shards per rank, an index of the shards, and a manifest.

    manifest.json           version, metadata, tensor descriptions, and the other files' sizes or checksums
    index.bin               per tensor, one int64 row per shard: file, offset, checksum, (start, stop) per dimension
    rank-00000-TAG.bin      raw row-major shards without padding, so that a checksum covers every byte
    asset-tokenizer.json    and the other assets

The index is binary and read one tensor at a time, because a large job has millions of shards. Checksums are XXH3-64.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.checkpoint_format import CheckpointFormat
from fivefold.checkpoint.format_version import check_format_version
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.checkpoint.view import (
    METADATA_SCHEMA,
    Checkpoint,
    CheckpointMetadata,
    ProgressCallback,
    Region,
    TensorInfo,
)
from fivefold.utils.errors import UserError

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
INDEX_FILE = "index.bin"

_FILE, _OFFSET, _CHECKSUM, _BOUNDS = range(4)  # the columns of an index row
_INDEX_DTYPE = np.dtype("<i8")
_VERIFY_THREADS = 4


def encode_manifest(manifest: dict[str, Any]) -> bytes:
    """JSON whose first line holds the checksum of the rest.

    Every version must keep this envelope: it distinguishes a newer manifest from one with a corrupt version number.
    """
    body = json.dumps(manifest).encode()[1:] + b"\n"
    return _encode_checksum_line(body) + body


def _encode_checksum_line(body: bytes) -> bytes:
    return b'{"checksum": "%s",\n' % xxhash.xxh3_64_hexdigest(body).encode()


def _verify_checksum(file: StoragePath, data: bytes | memoryview, expected: str) -> None:
    if xxhash.xxh3_64_hexdigest(data) != expected:
        raise CorruptCheckpointError(f"{file} is damaged: its checksum does not match.")


def _make_checksum_error(file: StoragePath, offset: int) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{file} is damaged: the checksum of the piece at byte {offset:,} does not match.")


def _digest_to_int64(digest: xxhash.xxh3_64) -> int:
    return int.from_bytes(digest.digest(), "big", signed=True)


def _get_bounds(rows: np.ndarray) -> np.ndarray:
    return rows[:, _BOUNDS:].reshape(len(rows), (rows.shape[1] - _BOUNDS) // 2, 2)  # [shard, dimension, (start, stop)]


class NativeCheckpoint(Checkpoint):
    """Unless `skips_checksums`, a shard's checksum is verified the first time any part of it is read."""

    format = "native"

    def __init__(self, directory: StoragePath, skips_checksums: bool = False) -> None:
        self.path = str(directory)
        self.notes = []
        self._directory = directory
        self._skips_checksums = skips_checksums
        self._verified_shards: set[tuple[int, int]] = set()
        file = directory / MANIFEST_FILE
        data = file.read_bytes()
        if not data.startswith(_encode_checksum_line(data.partition(b"\n")[2])):
            raise CorruptCheckpointError(f"{file} is damaged: its checksum does not match.")
        with file.wrap_parse_errors():
            manifest = json.loads(data)
            check_format_version(file, manifest["version"], FORMAT_VERSION)
            self.metadata = METADATA_SCHEMA.deserialize(manifest["metadata"])
            self._tensor_entries = manifest["tensors"]
            self.tensors = {key: tensor_ops.parse_tensor_info(entry) for key, entry in self._tensor_entries.items()}
            self._rank_files = [(directory.get_child(name), size) for name, size in manifest["shards"].items()]
            self._index_bytes = manifest["index_bytes"]
            self._assets = {
                name: (_get_asset_path(directory, name), checksum) for name, checksum in manifest["assets"].items()
            }

    @cached_property
    def _remote_index(self) -> bytes:
        # One request, rather than one for each tensor.
        return (self._directory / INDEX_FILE).read_bytes()

    def _read_index_rows(self, key: str) -> np.ndarray:
        entry = self._tensor_entries[key]
        file = self._directory / INDEX_FILE
        start, stop = entry["index"]
        if file.is_local:
            data = memoryview(bytearray(stop - start))
            file.read_into(data, start)
        else:
            data = memoryview(self._remote_index)[start:stop]
        _verify_checksum(file, data, entry["checksum"])
        return np.frombuffer(data, _INDEX_DTYPE).reshape(-1, _BOUNDS + 2 * len(entry["shape"]))

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        info = self.tensors[key]
        region = tensor_ops.resolve_region(region, info.shape)
        out = np.empty(tensor_ops.get_region_shape(region), info.dtype)
        rows = self._read_index_rows(key)
        bounds = _get_bounds(rows)
        origin = np.array([axis_slice.start for axis_slice in region], np.int64)
        overlap_start = np.maximum(bounds[..., 0], origin)
        overlap_stop = np.minimum(bounds[..., 1], [axis_slice.stop for axis_slice in region])
        for index in np.flatnonzero((overlap_start < overlap_stop).all(axis=1)):
            file_index, offset = rows[index, :_CHECKSUM].tolist()
            file, _ = self._rank_files[file_index]
            start, stop = bounds[index].T
            shape = tuple((stop - start).tolist())
            output_region = _make_region(overlap_start[index] - origin, overlap_stop[index] - origin)
            target = out[output_region or ...]  # indexing with an ellipsis gives a view of a scalar too
            shard_region = _make_region(overlap_start[index] - start, overlap_stop[index] - start)
            tensor_ops.read_region(file, offset, shape, shard_region, target)
            if not self._skips_checksums and (file_index, offset) not in self._verified_shards:
                if target.shape != shape:
                    self._verify_spans(self._get_spans(key, rows[index : index + 1]))
                elif _digest_to_int64(xxhash.xxh3_64(tensor_ops.get_raw_bytes(target))) != rows[index, _CHECKSUM]:
                    raise _make_checksum_error(file, offset)
                self._verified_shards.add((file_index, offset))
        return out

    def _get_spans(self, key: str, rows: np.ndarray) -> np.ndarray:
        """Returns one row per tensor shard: file index, byte offset, checksum, and length in bytes."""
        lengths = np.diff(_get_bounds(rows)).prod(axis=(1, 2)) * self.tensors[key].dtype.itemsize
        return np.column_stack([rows[:, :_BOUNDS], lengths])

    def _verify_spans(self, spans: np.ndarray, report_progress: ProgressCallback = lambda _: None) -> None:
        """Verifies adjacent tensor shards of one file in a single pass, to avoid one request per small shard."""
        file, _ = self._rank_files[spans[0, _FILE]]
        end_offset = int(spans[-1, _OFFSET] + spans[-1, -1])
        position = int(spans[0, _OFFSET])
        # A small buffer stays in cache between the read and the hash; a large one needs fewer remote requests.
        chunk_bytes = tensor_ops.CHUNK_BYTES // 16 if file.is_local else tensor_ops.CHUNK_BYTES
        buffer = np.empty(min(end_offset - position, chunk_bytes), np.uint8).data
        unhashed_bytes = buffer[:0]
        for _, offset, checksum, length in spans.tolist():
            digest = xxhash.xxh3_64()
            while length:
                if not len(unhashed_bytes):
                    if position >= end_offset:
                        raise _make_checksum_error(file, offset)
                    unhashed_bytes = buffer[: end_offset - position]
                    file.read_into(unhashed_bytes, position)
                    position += len(unhashed_bytes)
                    report_progress(len(unhashed_bytes))
                chunk = unhashed_bytes[:length]
                unhashed_bytes = unhashed_bytes[length:]
                digest.update(chunk)
                length -= len(chunk)
            if _digest_to_int64(digest) != checksum:
                raise _make_checksum_error(file, offset)

    def read_assets(self) -> dict[str, bytes]:
        assets = {}
        for name, (file, checksum) in self._assets.items():
            assets[name] = file.read_bytes()
            _verify_checksum(file, assets[name], checksum)
        return assets

    def verify(self, report_progress: ProgressCallback = lambda _: None) -> None:
        for file, size in [(self._directory / INDEX_FILE, self._index_bytes), *self._rank_files]:
            file.check_size(size)
        self.read_assets()
        spans_by_tensor = (self._get_spans(key, self._read_index_rows(key)) for key in self.tensors)
        spans = np.concatenate([np.empty((0, 4), _INDEX_DTYPE), *spans_by_tensor])
        spans = spans[np.lexsort((spans[:, _OFFSET], spans[:, _FILE]))]
        file_boundaries = np.flatnonzero(np.diff(spans[:, _FILE])) + 1
        spans_by_file = np.split(spans, file_boundaries) if len(spans) else []
        with ThreadPoolExecutor(_VERIFY_THREADS) as pool:
            list(pool.map(partial(self._verify_spans, report_progress=report_progress), spans_by_file))
        self._skips_checksums = True


def _make_region(start: np.ndarray, stop: np.ndarray) -> Region:
    return tuple(map(slice, start.tolist(), stop.tolist()))


def _get_asset_path(directory: StoragePath, name: str) -> StoragePath:
    return directory / f"asset-{directory.get_child(name).name}"


class ShardChunks(NamedTuple):
    """A tensor shard to write, as a stream of byte chunks."""

    key: str
    info: TensorInfo
    region: Region
    chunks: Iterable[memoryview]


def write_rank_file(file: StoragePath, shards: Iterable[ShardChunks], durable: bool) -> bytes:
    """Writes one rank's `shards` and returns its receipt, from which `write_manifest` builds the index.

    A receipt has a JSON line that lists the tensors, a JSON line with the file's name, size and column count, and
    index rows. The rows are padded to that column count, and have the tensor's index instead of the file's.
    """
    tensor_indices: dict[tuple[str, TensorInfo], int] = {}
    rows = []
    file_size = 0
    with file.open_for_writing(durable) as out:
        for key, info, region, chunks in shards:
            tensor_index = tensor_indices.setdefault((key, info), len(tensor_indices))
            digest = xxhash.xxh3_64()
            offset = file_size
            for chunk in chunks:
                digest.update(chunk)
                out.write(chunk)
                file_size += len(chunk)
            if file_size > offset:
                row = [tensor_index, offset, _digest_to_int64(digest)]
                for axis_slice in region:
                    row += (axis_slice.start, axis_slice.stop)
                rows.append(row)
    column_count = max(map(len, rows), default=_BOUNDS)
    table = np.array([row + [0] * (column_count - len(row)) for row in rows], _INDEX_DTYPE)
    tensors = [(key, tensor_ops.serialize_tensor_info(info)) for key, info in tensor_indices]
    listing = json.dumps(tensors).encode()
    summary = json.dumps([file.name, file_size, column_count]).encode()
    return b"\n".join([listing, summary, table.tobytes()])


def _merge_receipts(
    directory: StoragePath, receipts: Sequence[bytes]
) -> tuple[dict[str, int], dict[str, Any], list[np.ndarray]]:
    """Returns the rank files' sizes, the tensors' descriptions, and each tensor's index rows."""
    file_sizes: dict[str, int] = {}
    tensors: dict[str, Any] = {}
    tensor_indices: dict[str, int] = {}
    # Most ranks hold the same tensors, so each distinct list is parsed once.
    global_indices_by_listing: dict[bytes, np.ndarray] = {}
    tables = []
    tensor_indices_by_file = []
    for file_index, receipt in enumerate(receipts):
        listing, summary, data = receipt.split(b"\n", 2)
        name, size, column_count = json.loads(summary)
        file_sizes[name] = size
        if listing not in global_indices_by_listing:
            entries = json.loads(listing)
            for key, entry in entries:
                if tensors.setdefault(key, entry) != entry:
                    raise UserError(f"Cannot save {directory}: {key} is both {tensors[key]} and {entry}.")
            indices = [tensor_indices.setdefault(key, len(tensor_indices)) for key, _ in entries]
            global_indices_by_listing[listing] = np.array(indices, np.int64)
        tables.append(np.frombuffer(data, _INDEX_DTYPE).reshape(-1, column_count))
        tensor_indices_by_file.append(global_indices_by_listing[listing][tables[file_index][:, _FILE]])
    column_counts = [_BOUNDS + 2 * len(entry["shape"]) for entry in tensors.values()]
    row_tensor_indices = np.concatenate(tensor_indices_by_file)
    rows = np.zeros((len(row_tensor_indices), max(column_counts, default=_BOUNDS)), _INDEX_DTYPE)
    start = 0
    for file_index, table in enumerate(tables):
        rows[start : start + len(table), : table.shape[1]] = table
        rows[start : start + len(table), _FILE] = file_index
        start += len(table)
    row_counts = np.bincount(row_tensor_indices, minlength=len(tensors))
    row_indices_by_tensor = np.split(np.argsort(row_tensor_indices, kind="stable"), row_counts.cumsum())
    rows_by_tensor = []
    for row_indices, column_count in zip(row_indices_by_tensor, column_counts, strict=False):
        rows_by_tensor.append(rows[row_indices, :column_count])
    return file_sizes, tensors, rows_by_tensor


def write_manifest(
    directory: StoragePath,
    receipts: Sequence[bytes],
    metadata: CheckpointMetadata,
    assets: Mapping[str, bytes],
    durable: bool,
) -> None:
    """Writes the index, the assets and then the manifest, which commits the checkpoint on an object store."""
    file_sizes, tensors, tables = _merge_receipts(directory, receipts)
    index_bytes = 0
    with (directory / INDEX_FILE).open_for_writing(durable) as index_file:
        for (key, entry), rows in zip(tensors.items(), tables, strict=True):
            if not tensor_ops.covers_exactly_once(_get_bounds(rows), tuple(entry["shape"])):
                raise UserError(f"Cannot save {directory}: the ranks' pieces of {key} overlap or leave a gap.")
            data = rows.tobytes()
            index_file.write(data)
            entry |= {"index": [index_bytes, index_bytes + len(data)], "checksum": xxhash.xxh3_64_hexdigest(data)}
            index_bytes += len(data)
    for name, data in assets.items():
        _get_asset_path(directory, name).write_bytes(data, durable)
    manifest = encode_manifest(
        {
            "format": "fivefold",
            "version": FORMAT_VERSION,
            "metadata": METADATA_SCHEMA.serialize(metadata),
            "assets": {name: xxhash.xxh3_64_hexdigest(data) for name, data in assets.items()},
            "shards": file_sizes,
            "index_bytes": index_bytes,
            "tensors": tensors,
        }
    )
    if directory.is_local:
        (directory / MANIFEST_FILE).write_bytes(manifest, durable)
    else:
        (directory / MANIFEST_FILE).write_atomically(manifest)


def write_native(source: Checkpoint, directory: StoragePath, report_progress: ProgressCallback) -> None:
    """Writes `source` as a native checkpoint with a single rank file."""

    def iterate_shards() -> Iterable[ShardChunks]:
        arrays = tensor_ops.stream_tensors(source, [(key, info.dtype) for key, info in source.tensors.items()])
        for (key, info), array in zip(source.tensors.items(), arrays, strict=True):
            yield ShardChunks(key, info, tensor_ops.get_full_region(info.shape), [tensor_ops.get_raw_bytes(array)])
            report_progress(array.nbytes)

    receipt = write_rank_file(directory / "rank-00000.bin", iterate_shards(), durable=False)
    write_manifest(directory, [receipt], source.metadata, source.read_assets(), durable=False)


def _detect_native(path: StoragePath) -> bool:
    return any(name == INDEX_FILE or name.startswith("rank-00000") for name in path.list_names())


FORMAT = CheckpointFormat(
    detect=_detect_native,
    read=NativeCheckpoint,
    write=lambda request: write_native(request.source, request.destination, request.report_progress),
    priority=-2,
)
