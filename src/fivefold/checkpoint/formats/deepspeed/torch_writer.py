"""Streams `torch.save` archives to disk without torch. The shards of many ranks are written in one pass."""

import math
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fivefold.checkpoint.formats.torch_reader import LOCAL_HEADER, STORAGE_TYPES
from fivefold.checkpoint.tensor_ops import get_raw_bytes
from fivefold.utils.errors import UserError

MAX_OPEN_FILES = 128
"""Half the lowest common file descriptor limit, 256. With more ranks, stage 3 reads its source more than once."""
ALIGNMENT = 64  # as torch aligns records, for loading with mmap
ZIP64_FIELD_BYTES = 20


class PickleGlobal(NamedTuple):
    module: str
    name: str


class PickleCall(NamedTuple):
    """Unpickles as `function(*args)`, with `attributes` set on the result."""

    function: PickleGlobal
    args: tuple[Any, ...] = ()
    attributes: dict[str, Any] | None = None


@dataclass(eq=False)
class StreamedTensor:
    """A tensor with the same shape and dtype in every file, whose per-file values are produced during the write.

    `iterate_chunks(file_indices)` yields (file index, element offset, values), in increasing offset order for each
    file. Elements that no chunk covers are zero.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    iterate_chunks: Callable[[range], Iterable[tuple[int, int, np.ndarray]]] = lambda file_indices: ()

    @staticmethod
    def make_replicated(
        shape: tuple[int, ...], dtype: np.dtype[Any], read_values: Callable[[], np.ndarray]
    ) -> "StreamedTensor":
        """A tensor that has the values `read_values()` in every file."""

        def iterate_chunks(file_indices: range) -> Iterator[tuple[int, int, np.ndarray]]:
            values = read_values()
            return ((file_index, 0, values) for file_index in file_indices)

        return StreamedTensor(shape, dtype, iterate_chunks)


def save_torch_file(path: Path, content: Any) -> None:
    save_torch_files([path], lambda _: content)


def save_torch_files(paths: Sequence[Path], get_content: Callable[[int], Any]) -> None:
    """Writes `get_content(i)` to `paths[i]`. All files must have the same `StreamedTensor`s, in the same order."""
    for first_index in range(0, len(paths), MAX_OPEN_FILES):
        file_indices = range(first_index, min(first_index + MAX_OPEN_FILES, len(paths)))
        with ExitStack() as stack:
            archives = {
                file_index: stack.enter_context(zipfile.ZipFile(paths[file_index], "w")) for file_index in file_indices
            }
            storage_keys: dict[StreamedTensor, int] = {}
            for file_index, archive in archives.items():
                pickled = pickle.PROTO + b"\x02" + _encode_pickle(get_content(file_index), storage_keys) + pickle.STOP
                for name, data in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
                    archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
            for tensor, key in storage_keys.items():
                _write_tensor(tensor, f"archive/data/{key}", archives, file_indices)


def _write_tensor(tensor: StreamedTensor, name: str, archives: dict[int, zipfile.ZipFile], file_indices: range) -> None:
    with ExitStack() as stack:
        records = {
            file_index: stack.enter_context(_open_record(archive, name)) for file_index, archive in archives.items()
        }
        end_offsets = dict.fromkeys(file_indices, 0)
        for file_index, offset, values in tensor.iterate_chunks(file_indices):
            _write_zeros(records[file_index], (offset - end_offsets[file_index]) * tensor.dtype.itemsize)
            with np.errstate(over="ignore"):  # as in torch, a weight too large for fp16 becomes infinite
                records[file_index].write(get_raw_bytes(values.astype(tensor.dtype, copy=False)))
            end_offsets[file_index] = offset + values.size
        for file_index, record in records.items():
            _write_zeros(record, (math.prod(tensor.shape) - end_offsets[file_index]) * tensor.dtype.itemsize)


def _open_record(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    info = zipfile.ZipInfo(name)
    assert archive.fp is not None
    padding = -(archive.fp.tell() + LOCAL_HEADER.size + len(name) + 4 + ZIP64_FIELD_BYTES) % ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return archive.open(info, "w", force_zip64=True)


def _write_zeros(record: IO[bytes], byte_count: int) -> None:
    for offset in range(0, byte_count, 1 << 20):
        record.write(bytes(min(1 << 20, byte_count - offset)))


def _encode_pickle(value: Any, storage_keys: dict[StreamedTensor, int]) -> bytes:
    """Returns the pickle opcodes for `value`, and adds its tensors to `storage_keys`.

    The standard pickler is not usable here, because it imports each class that it references.
    """

    def encode_items(items: Iterable[Any]) -> bytes:
        return pickle.MARK + b"".join(_encode_pickle(item, storage_keys) for item in items)

    match value:
        case PickleGlobal(module, name):
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case PickleCall(function, args, attributes):
            call_opcodes = _encode_pickle(function, storage_keys) + _encode_pickle(args, storage_keys) + pickle.REDUCE
            if attributes is not None:
                call_opcodes += _encode_pickle(attributes, storage_keys) + pickle.BUILD
            return call_opcodes
        case StreamedTensor(shape, dtype):
            storage_type = next((name for name, storage_dtype in STORAGE_TYPES.items() if storage_dtype == dtype), None)
            if storage_type is None:
                raise UserError(f"Tensors of type {dtype} cannot be written to a DeepSpeed checkpoint.")
            key = str(storage_keys.setdefault(value, len(storage_keys)))
            persistent_id = ("storage", PickleGlobal("torch", storage_type), key, "cpu", math.prod(shape))
            storage = _encode_pickle(persistent_id, storage_keys)
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            backward_hooks = PickleCall(PickleGlobal("collections", "OrderedDict"))
            other_arguments = encode_items((0, shape, strides, False, backward_hooks)).removeprefix(pickle.MARK)
            rebuild = _encode_pickle(PickleGlobal("torch._utils", "_rebuild_tensor_v2"), storage_keys)
            return rebuild + pickle.MARK + storage + pickle.BINPERSID + other_arguments + pickle.TUPLE + pickle.REDUCE
        case dict():
            return pickle.EMPTY_DICT + encode_items(item for pair in value.items() for item in pair) + pickle.SETITEMS
        case list():
            return pickle.EMPTY_LIST + encode_items(value) + pickle.APPENDS
        case tuple():
            return encode_items(value) + pickle.TUPLE
        case None | bool() | int() | float() | str():
            return pickle.dumps(value, 2)[2:-1]  # without the PROTO and STOP opcodes
    raise TypeError(f"cannot pickle {type(value).__name__}")
