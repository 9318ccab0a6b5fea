"""One path class for local paths and fsspec URLs. I/O errors are converted to messages that name the file.

Local files bypass fsspec: it has no fsync, and importing it would add to the startup time of every conversion.
"""

import errno
import json
import os
import posixpath
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fivefold.utils.errors import UserError
from fivefold.utils.remote_storage import describe_storage_error, get_storage_error_types, has_buckets, open_filesystem


class CorruptCheckpointError(UserError):
    """A stored file is missing, truncated or altered. This is the only error for which resume skips a checkpoint."""


def is_index_file(name: str) -> bool:
    """Whether a file of this name refers to other files, and so must be written after them and deleted before."""
    return name.endswith((".json", "latest", "latest_universal"))


@dataclass(frozen=True)
class StoragePath:
    """A file or a directory."""

    path: str
    fs: Any = None
    """The fsspec file system; None for a local path."""

    @staticmethod
    def from_url(url: str | os.PathLike[str]) -> "StoragePath":
        url = os.fspath(url).removeprefix("file://")
        if "://" not in url:
            return StoragePath(os.path.abspath(os.path.expanduser(url)))
        try:
            fs, path = open_filesystem(url)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot use {url}: {error}") from error
        return StoragePath(path.rstrip("/"), fs)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return self.fs.unstrip_protocol(self.path).replace(":///", "://", 1)

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(posixpath.join(self.path, name), self.fs)

    @property
    def is_local(self) -> bool:
        return self.fs is None

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return StoragePath(posixpath.dirname(self.path), self.fs)

    def get_child(self, name: str) -> "StoragePath":
        """Joins a `name` read from a manifest or an index. It is untrusted input, so path traversal is rejected."""
        if not isinstance(name, str) or name in ("", ".", "..") or any(character in name for character in "/\\\0"):
            raise CorruptCheckpointError(
                f"{self} lists the file {name!r}, which is not a plain name inside that directory."
            )
        return self / name

    def contains(self, other: "StoragePath") -> bool:
        """Whether `other` is this path or a descendant of it, after resolving symbolic links."""
        if self.fs != other.fs:
            return False
        ancestor_path = os.path.realpath(self.path) if self.is_local else self.path
        descendant_path = os.path.realpath(other.path) if self.is_local else other.path
        return f"{descendant_path}/".startswith(ancestor_path.rstrip("/") + "/")

    def _get_uncached_filesystem(self) -> Any:
        # Other processes write to the same location, so a cached listing may be stale.
        self.fs.invalidate_cache()
        return self.fs

    def _get_remote_type(self) -> str | None:
        """None if the path is missing. fsspec's `exists` and `isfile` are not used: they return False on any error."""
        try:
            return self._get_uncached_filesystem().info(self.path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            # S3 answers 403 for a missing key if the credentials may list only a prefix of the bucket.
            if self.list_names():
                return "directory"
            with suppress(PermissionError, FileNotFoundError):
                if self.path in self.fs.ls(self.parent.path, detail=False):
                    return "file"
            return None

    def exists(self) -> bool:
        with self.wrap_io_errors("read"), suppress(FileNotFoundError, NotADirectoryError):
            return (os.lstat(self.path) if self.is_local else self._get_remote_type()) is not None
        return False

    def is_file(self) -> bool:
        with self.wrap_io_errors("read"), suppress(FileNotFoundError, NotADirectoryError):
            return stat.S_ISREG(os.stat(self.path).st_mode) if self.is_local else self._get_remote_type() == "file"
        return False

    def is_symlink(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def get_size(self) -> int:
        with self.wrap_io_errors("read"):
            return os.path.getsize(self.path) if self.is_local else self._get_uncached_filesystem().size(self.path)

    def list_files(self) -> list["StoragePath"]:
        """Returns the files at any depth below this directory. Symbolic links to directories are not followed."""
        with self.wrap_io_errors("read"), suppress(FileNotFoundError):
            if self.is_local:
                return [StoragePath(root) / name for root, _, names in os.walk(self.path) for name in names]
            paths = self._get_uncached_filesystem().find(self.path)
            return [StoragePath(path, self.fs) for path in paths if path != self.path and not path.endswith("/")]
        return []

    def list_names(self) -> list[str]:
        """Returns the directory's entry names, sorted, or [] if the directory does not exist."""
        with self.wrap_io_errors("read"), suppress(FileNotFoundError, NotADirectoryError):
            paths = (
                os.listdir(self.path) if self.is_local else self._get_uncached_filesystem().ls(self.path, detail=False)
            )
            return sorted(posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != self.path)
        return []

    def read_bytes(self) -> bytes:
        with self.wrap_io_errors("read"):
            if not self.is_local:
                return self._get_uncached_filesystem().cat_file(self.path)
            with open(self.path, "rb") as file:
                return file.read()

    def read_json(self) -> dict[str, Any]:
        data = self.read_bytes()
        with self.wrap_parse_errors():
            return {**json.loads(data)}

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` from byte `offset`. Does not use mmap, so file pages do not accumulate in the resident set."""
        bytes_read = 0
        with self.wrap_io_errors("read"):
            if self.is_local:
                with open(self.path, "rb", buffering=0) as file:
                    file.seek(offset)
                    while bytes_read < len(buffer) and (byte_count := file.readinto(buffer[bytes_read:])):
                        bytes_read += byte_count
            elif len(buffer):
                data = self.fs.cat_file(self.path, start=offset, end=offset + len(buffer))
                bytes_read = len(data)
                if bytes_read > len(buffer):
                    raise UserError(f"The server of {self} does not support range requests. Download the file first.")
                buffer[:bytes_read] = data
        if bytes_read < len(buffer):
            raise CorruptCheckpointError(f"{self} is truncated: it ends before byte {offset + len(buffer):,}.")

    def check_size(self, expected_size: int) -> None:
        if (size := self.get_size()) != expected_size:
            condition = "truncated" if size < expected_size else "damaged"
            raise CorruptCheckpointError(
                f"{self} is {condition}: it has {size:,} bytes and should have {expected_size:,}."
            )

    @contextmanager
    def open_for_writing(self, durable: bool = False) -> Iterator[Any]:
        """Yields the file, open for writing. If `durable`, a local file is fsynced when the block exits."""
        with (
            self.wrap_io_errors("write"),
            open(self.path, "wb") if self.is_local else self.fs.open(self.path, "wb") as file,
        ):
            yield file
            if durable and self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def write_bytes(self, data: bytes, durable: bool = False) -> None:
        with self.open_for_writing(durable) as file:
            file.write(data)

    def write_atomically(self, data: bytes, durable: bool = False) -> None:
        """Writes `data` so that a concurrent reader sees either all of it or none of it."""
        if self.is_local:
            temporary_file = self.parent / f"{self.name}.{os.getpid()}.draft"
            try:
                temporary_file.write_bytes(data, durable)
                temporary_file.rename(self)
            finally:
                temporary_file.remove()
            if durable:
                self.parent.sync_directory()
        else:
            with self.wrap_io_errors("write"):
                self.fs.pipe_file(self.path, data)

    def upload(self, local_file: "StoragePath") -> None:
        """Copies a local file to this remote location."""
        self.parent.mkdir()
        with self.wrap_io_errors("write"):
            self.fs.put_file(local_file.path, self.path)

    def mkdir(self, durable: bool = False) -> None:
        """Creates missing parents too, but never a bucket. If `durable`, the new entries are on disk on return."""
        if not self.is_local and any(character in self.path for character in "*?["):
            raise UserError(f"Cannot write to {self}: fsspec would treat its *, ? or [ as a pattern when deleting.")
        if not self.is_local and has_buckets(self.fs):
            return
        needs_sync = durable and self.is_local and not self.exists()
        if needs_sync:
            self.parent.mkdir(durable=True)
        with self.wrap_io_errors("create"):
            (os if self.is_local else self.fs).makedirs(self.path, exist_ok=True)
        if needs_sync:
            self.parent.sync_directory()

    def sync_tree(self) -> None:
        """Makes a file, or a directory and everything below it, durable."""
        if not self.is_local:
            return
        for name in self.list_names():
            (self / name).sync_tree()
        self.sync_directory()

    def sync_directory(self) -> None:
        """Makes a file's content or a directory's entries durable."""
        if not self.is_local:
            return
        with self.wrap_io_errors("write"):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (
                    errno.EINVAL,
                    errno.ENOTSUP,
                ):  # Some network file systems cannot fsync directories
                    raise
            finally:
                os.close(descriptor)

    def rename(self, target: "StoragePath") -> None:
        """Atomic on a local disk. On an object store, every file is copied before any is deleted."""
        with target.wrap_io_errors("write"):
            if self.is_local:
                os.rename(self.path, target.path)
                return
            files = [self] if self.is_file() else self.list_files()
            if not files and not self.exists():
                raise UserError(f"Cannot move {self}: it is missing.")
            files.sort(key=lambda file: is_index_file(file.name))
            try:
                for file in files:
                    file._copy_to(StoragePath(target.path + file.path.removeprefix(self.path), self.fs))
            except NotImplementedError:  # SFTP has a rename, and no copy
                self.fs.mv(self.path, target.path)
                return
            for file in reversed(files):
                if is_index_file(file.name):
                    file.remove()
            self.remove()

    def _copy_to(self, target: "StoragePath") -> None:
        target.parent.mkdir()
        self.fs.cp_file(self.path, target.path)
        if target.get_size() != self.get_size():
            raise UserError(f"Cannot move {self}: its copy {target} has another size.")

    def remove(self) -> None:
        """Removes the file, or the directory recursively. Does nothing if the path does not exist."""
        with self.wrap_io_errors("remove"), suppress(FileNotFoundError):
            if not self.is_local:
                self._get_uncached_filesystem().rm(self.path, recursive=True)
            elif os.path.isdir(self.path) and not os.path.islink(self.path):
                shutil.rmtree(self.path)
            else:
                os.remove(self.path)

    @contextmanager
    def wrap_io_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except get_storage_error_types() as error:
            cause = error if self.is_local else None  # a client's traceback quotes the URL with its credentials
            if operation == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
                raise CorruptCheckpointError(f"{self} is missing.") from cause
            # EIO does not imply corruption: s3fs and network mounts use it for outages.
            raise UserError(f"Cannot {operation} {self}: {describe_storage_error(error)}.") from cause

    @contextmanager
    def wrap_parse_errors(self) -> Iterator[None]:
        """Converts errors raised while parsing into a CorruptCheckpointError that names this file."""
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptCheckpointError(f"{self} is damaged: {type(error).__name__}: {error}.") from error
