"""Opens a stored data file as a stream of decompressed bytes, and recognizes content that is not data."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from fivefold.data.file_discovery import COMPRESSIONS, DataFile
from fivefold.utils.errors import UserError

PARQUET_MAGIC = b"PAR1"
HEAD_BYTES = 1 << 16

_COMPRESSION_MAGICS = {b"\x1f\x8b": ".gz", b"\x28\xb5\x2f\xfd": ".zst", b"\xfd7zXZ\0": ".xz"}
_UNSUPPORTED_MAGICS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Extract it, or save it as CSV",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive. Extract it",
    b"Rar!\x1a\x07": "a RAR archive. Extract it",
    b"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it",
    b"ARROW1\0": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Save it as Parquet, as with Dataset.to_parquet",
    b"%PDF-": "a PDF file. Extract its text",
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer. Run `git lfs pull`",
}
_TAR_MAGICS = (b"ustar\0", b"ustar  \0")
_TAR_MAGIC_OFFSET = 257
_ZSTD_MAX_WINDOW_LOG = 31  # `zstd --long=31`; the library's default limit is 27


@contextmanager
def open_decompressed(file: DataFile, raw_stream: BinaryIO) -> Iterator[tuple[BinaryIO, bytes]]:
    """Yield the content and its first `HEAD_BYTES`, which are not consumed. Parquet content is seekable."""
    raw_head = raw_stream.read(HEAD_BYTES)
    stream: Any = _prepend_bytes(raw_head, raw_stream)
    head = raw_head
    # In a name such as frame.parquet.gzip, the suffix is the codec of the columns.
    is_compressed = bool(file.compression) and not raw_head.startswith(PARQUET_MAGIC)
    if is_compressed:
        decompressed = _open_codec(COMPRESSIONS[file.compression], stream)
        head = decompressed.read(HEAD_BYTES)
        stream = _prepend_bytes(head, decompressed)
    _reject_unsupported_content(file, head)
    is_parquet = file.format == "parquet" or (file.format == "unknown" and head.startswith(PARQUET_MAGIC))
    if not is_parquet:
        yield stream, head
    elif not is_compressed and file.is_local:
        yield raw_stream, head
    else:  # a decompressor cannot seek, nor can every server
        with tempfile.TemporaryFile() as temporary_file:
            shutil.copyfileobj(stream, temporary_file)
            yield temporary_file, head


def get_codec_errors(file: DataFile) -> tuple[type[Exception], ...]:
    """The exceptions that mean a damaged stream."""
    if COMPRESSIONS.get(file.compression) == "zstd":
        from compression.zstd import ZstdError

        return OSError, EOFError, ZstdError
    return OSError, EOFError, zlib.error, lzma.LZMAError


def _open_codec(codec: str, stream: BinaryIO) -> Any:
    if codec == "zstd":
        from compression import zstd

        return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: _ZSTD_MAX_WINDOW_LOG})
    module: Any = {"gzip": gzip, "bz2": bz2, "xz": lzma}[codec]
    return module.open(stream)


def _reject_unsupported_content(file: DataFile, head: bytes) -> None:
    if head.startswith(_TAR_MAGICS, _TAR_MAGIC_OFFSET):
        raise UserError(f"{file} is a tar archive. Extract it, and name the directory")
    for magic, description in _UNSUPPORTED_MAGICS.items():
        if head.startswith(magic):
            raise UserError(f"{file} is {description}")
    for magic, suffix in _COMPRESSION_MAGICS.items():
        if head.startswith(magic):
            raise UserError(f"{file} is compressed, and its name does not say so. Decompress it, or append {suffix}")


class _PrefixedReader(io.RawIOBase):
    def __init__(self, prefix: bytes, stream: BinaryIO) -> None:
        self._prefix = io.BytesIO(prefix)
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._prefix.read(len(buffer)) or self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _prepend_bytes(prefix: bytes, stream: BinaryIO) -> BinaryIO:
    return io.BufferedReader(_PrefixedReader(prefix, stream), HEAD_BYTES)
