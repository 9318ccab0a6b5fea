"""Reads `torch.save` archives without torch. Tensors are read on demand, and no code from a file is executed.

No global that a pickle references is imported. The few that build tensors and containers are implemented here, and
every other one becomes an inert `OpaqueObject`. Files are closed between reads, so the shard count is not limited by
file descriptors.
"""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.utils.errors import UserError

STORAGE_TYPES: dict[str, np.dtype[Any]] = {
    "FloatStorage": np.dtype("float32"),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "HalfStorage": np.dtype("float16"),
    "DoubleStorage": np.dtype("float64"),
    "LongStorage": np.dtype("int64"),
    "IntStorage": np.dtype("int32"),
    "ShortStorage": np.dtype("int16"),
    "CharStorage": np.dtype("int8"),
    "ByteStorage": np.dtype("uint8"),
    "BoolStorage": np.dtype("bool"),
    "ComplexFloatStorage": np.dtype("complex64"),
    "ComplexDoubleStorage": np.dtype("complex128"),
}
LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, length of the name, length of the extra field
_LOCAL_CHUNK_BYTES = 1 << 19  # stays in the CPU cache between the read and the checksum
_REMOTE_CHUNK_BYTES = 1 << 23
_VERIFY_THREADS = 8


def load_torch_file(path: str) -> Any:
    """Like `torch.load`, but verifies checksums. Tensors are read-only arrays, memory-mapped if `path` is local."""
    location = StoragePath.from_url(path)
    file = TorchFile(location)
    file.verify()
    with location.wrap_io_errors("read"):
        file_bytes: np.ndarray
        if location.is_local:
            file_bytes = np.memmap(location.path, np.uint8, "r")
        else:
            file_bytes = np.frombuffer(location.read_bytes(), np.uint8)
    return file.unpickle(lambda tensor: tensor.view(file_bytes))


class OpaqueObject:
    """Placeholder for an instance of an unknown class. It records its pickled state and ignores all other calls."""

    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "OpaqueObject":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __call__ = __setitem__ = append = extend = add = _ignore


class _PickleProtected:
    """Rejects pickle's BUILD opcode, which could set attributes on any reachable object and bypass bounds checks."""

    def __setstate__(self, state: Any) -> NoReturn:
        raise ValueError("the pickle tries to alter a tensor")


class ZipRecord(_PickleProtected):
    """One member of the archive. Its checksum is verified on the first read that has `verify` set."""

    def __init__(self, file: "TorchFile", info: zipfile.ZipInfo) -> None:
        self.file = file
        self.name = info.filename
        self.size = info.file_size
        self.crc = info.CRC
        self.header_offset = info.header_offset
        self.is_verified = False
        if info.compress_type != zipfile.ZIP_STORED or info.compress_size != self.size:
            raise ValueError(f"{self.name} is compressed, which torch.save never does")
        if not 0 <= self.header_offset <= file.size - self.size:
            raise ValueError(f"{self.name} lies outside the file")

    @cached_property
    def data_offset(self) -> int:
        name = self.name.encode()
        header = bytearray(LOCAL_HEADER.size + len(name))
        self.file.location.read_into(memoryview(header), self.header_offset)
        signature, name_length, extra_length = LOCAL_HEADER.unpack_from(header)
        if signature != b"PK\x03\x04" or name_length != len(name) or not header.endswith(name):
            raise CorruptCheckpointError(f"{self.file.path} is damaged: the header of {self.name} is wrong.")
        return int(self.header_offset + len(header) + extra_length)

    def read_into(self, out: np.ndarray, offset: int = 0, verify: bool = True) -> None:
        """Fills the byte array `out`, starting at byte `offset` of the record."""
        if verify and len(out) < self.size:
            self.verify_checksum()
        self.file.location.read_into(out.data, self.data_offset + offset)
        if verify and not self.is_verified:
            self._compare_checksum(zlib.crc32(out.data))

    def read(self) -> bytes:
        out = np.empty(self.size, np.uint8)
        self.read_into(out)
        return out.tobytes()

    def verify_checksum(self) -> None:
        if self.is_verified:
            return
        chunk_size = _LOCAL_CHUNK_BYTES if self.file.location.is_local else _REMOTE_CHUNK_BYTES
        crc = 0
        buffer = np.empty(min(chunk_size, self.size), np.uint8).data
        data_offset = self.data_offset
        for offset in range(0, self.size, chunk_size):
            chunk = buffer[: self.size - offset]
            self.file.location.read_into(chunk, data_offset + offset)
            crc = zlib.crc32(chunk, crc)
        self._compare_checksum(crc)

    def _compare_checksum(self, crc: int) -> None:
        if crc != self.crc and self.file.has_checksums:
            raise CorruptCheckpointError(f"{self.file.path} is damaged: the checksum of {self.name} does not match.")
        self.is_verified = True


def verify_records(records: Iterable[ZipRecord]) -> None:
    """Verifies the checksums of `records` in parallel threads: file reads and zlib both release the GIL."""
    unverified_records = [record for record in records if not record.is_verified]
    if len(unverified_records) > 1 and sum(record.size for record in unverified_records) > 16 * _LOCAL_CHUNK_BYTES:
        with ThreadPoolExecutor(_VERIFY_THREADS) as pool:
            list(pool.map(ZipRecord.verify_checksum, unverified_records))
    for record in unverified_records:
        record.verify_checksum()


@dataclass(eq=False)
class FileTensor(_PickleProtected):
    """A lazily read, strided view of a record. `offset` and `strides` are in elements."""

    record: ZipRecord
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if not all(type(value) is int and value >= 0 for value in (self.offset, *self.shape, *self.strides)):
            raise ValueError("a tensor has an offset, size or stride that is not a non-negative integer")
        if self.size and (self.offset + self.extent) * self.dtype.itemsize > self.record.size:
            raise ValueError(f"a tensor reaches past the end of {self.record.name}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))

    def read_into(self, out: np.ndarray, start: int = 0, verify: bool = True) -> None:
        """Fills the 1-D array `out` with the elements from `start` on, in row-major order."""
        if start + len(out) > self.size:
            raise CorruptCheckpointError(
                f"{self.record.file.path} holds a tensor that is shorter than the model needs."
            )
        if not len(out):
            return
        is_contiguous = all(
            length == 1 or self.strides[axis] == math.prod(self.shape[axis + 1 :])
            for axis, length in enumerate(self.shape)
        )
        if is_contiguous and out.dtype == self.dtype:
            self.record.read_into(out.view(np.uint8), (self.offset + start) * self.dtype.itemsize, verify)
            return
        first_index = start if is_contiguous else 0
        element_count = len(out) if is_contiguous else self.extent
        raw_bytes = np.empty(element_count * self.dtype.itemsize, np.uint8)
        self.record.read_into(raw_bytes, (self.offset + first_index) * self.dtype.itemsize, verify)
        if is_contiguous:
            out[:] = raw_bytes.view(self.dtype)
        else:
            out[:] = self._make_strided_view(raw_bytes, 0).reshape(-1)[start : start + len(out)]

    def view(self, file_bytes: np.ndarray) -> np.ndarray:
        """Returns this tensor as a view of `file_bytes`, the content of the entire archive."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        return self._make_strided_view(file_bytes, self.record.data_offset + self.offset * self.dtype.itemsize)

    def item(self) -> Any:
        out = np.empty(1, self.dtype)
        self.read_into(out)
        return out.item()

    def _make_strided_view(self, buffer: np.ndarray, offset: int) -> np.ndarray:
        return np.ndarray(
            self.shape, self.dtype, buffer, offset, [stride * self.dtype.itemsize for stride in self.strides]
        )


class TorchFile(_PickleProtected):
    """One `torch.save` archive. `unpickle()` returns its content, with a `FileTensor` for each tensor."""

    def __init__(self, location: StoragePath) -> None:
        self.location = location
        self.path = str(location)
        self.size = location.get_size()
        self.unknown_globals: set[str] = set()
        """Globals that were replaced by `OpaqueObject`, excluding those of torch and DeepSpeed."""
        try:
            with zipfile.ZipFile(_SeekableReader(location, self.size)) as archive:
                self.records = {info.filename.partition("/")[2]: ZipRecord(self, info) for info in archive.infolist()}
            self.has_checksums = self.records["data.pkl"].crc != 0  # torch has an option to write zeros instead
        except (zipfile.BadZipFile, ValueError, KeyError, NotImplementedError, struct.error) as error:
            raise CorruptCheckpointError(
                f"{location} is truncated, damaged or not a torch.save zip archive: {error}."
            ) from error
        if "byteorder" in self.records and self.records["byteorder"].read() != b"little":
            raise UserError(f"{location} was written on a big-endian machine, which is not supported.")

    @contextmanager
    def wrap_parse_errors(self) -> Iterator[None]:
        """Converts errors caused by unexpected content into a CorruptCheckpointError that names this file."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            if self.unknown_globals:
                cause += f". It names {', '.join(sorted(self.unknown_globals))}, and code from a file is never run"
            raise CorruptCheckpointError(f"{self.path} does not hold what a checkpoint needs: {cause}.") from error

    def unpickle(self, convert: Callable[[FileTensor], Any] = lambda tensor: tensor) -> Any:
        try:
            return _Unpickler(self, self.records["data.pkl"].read(), convert).load()
        except UserError:
            raise
        except Exception as error:  # a malformed pickle can raise almost any exception
            raise CorruptCheckpointError(
                f"{self.path} holds a pickle that cannot be read safely: {error!r}."
            ) from error

    def verify(self) -> None:
        verify_records(self.records.values())


class _Unpickler(pickle._Unpickler):
    """Extends the pure-Python unpickler: in the C implementation, a corrupt memo index allocates up to 64 GB."""

    # A bytearray is read as bytes, because the bytearray loader allocates the declared length before reading.
    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]}

    def __init__(self, file: TorchFile, data: bytes, convert: Callable[[FileTensor], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.file = file
        self.convert = convert

    def persistent_load(self, pid: Any) -> tuple[ZipRecord, str]:
        _, storage_type, key, _, _ = pid
        return self.file.records[f"data/{key}"], storage_type

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can mutate the returned object, so return only strings, built-in types and newly created objects.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "collections", "Counter":
                return dict
            case "torch", "Size":
                return tuple
            case "torch", _ if name in STORAGE_TYPES:
                return name
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *args: self._rebuild_tensor(*args[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, _type, args, _state: rebuild(*args)
        if not module.startswith("deepspeed.") and module != "torch":
            self.file.unknown_globals.add(f"{module}.{name}")
        return type(f"{module}.{name}", (OpaqueObject,), {})

    def _rebuild_tensor(self, storage: tuple[ZipRecord, str], offset: int, shape: Any, strides: Any) -> Any:
        record, storage_type = storage
        if not isinstance(record, ZipRecord) or len(shape) != len(strides):
            raise ValueError("a tensor has no storage, or not one stride for each dimension")
        return self.convert(FileTensor(record, STORAGE_TYPES[storage_type], offset, tuple(shape), tuple(strides)))


class _SeekableReader(io.RawIOBase):
    """The subset of the file interface that zipfile needs to list an archive."""

    def __init__(self, location: StoragePath, size: int) -> None:
        self.location = location
        self.size = size
        self.position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        remaining_bytes = max(0, self.size - self.position)
        data = bytearray(remaining_bytes if size < 0 else min(size, remaining_bytes))
        self.location.read_into(memoryview(data), self.position)
        self.position += len(data)
        return bytes(data)
