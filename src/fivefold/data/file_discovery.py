"""Expands a path, glob, directory or URL to data files, and determines the format of each."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote

from fivefold.utils.errors import UserError, escape_control_characters
from fivefold.utils.redaction import redact_url
from fivefold.utils.remote_storage import describe_storage_error, get_storage_error_types, open_filesystem

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "xz",
}
FORMATS = {
    ".txt": "text",
    ".jsonl": "json",
    ".jsonlines": "json",
    ".ndjson": "json",
    ".ldjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".parq": "parquet",
}
_SOURCE_TEXT_SUFFIX = re.compile(
    r"\.(text|md|markdown|rst|tex|html?|xml|py|pyi|c|h|cc|cpp|hpp|cu|rs|go|java|kt|cs|js|jsx|ts|tsx|rb|php|sh|sql|css)"
)
_METADATA_FILE_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation)(\.(txt|md|rst))?|(dataset_infos?|sweep)\.json|_success", re.I
)
_HIDDEN_PATH = re.compile(r"(^|/)(\.[^/]|__pycache__(/|$)|__MACOSX(/|$))")
_WILDCARD = re.compile(r"[*?[]")
# What may follow a format's suffix: a shard number, Parquet's column codec, or the .txt that Notepad appends.
_TRAILER = re.compile(r"([-_.](part|shard)?[-_]?\d+(-of-\d+)?|\.txt)$|(?<=\.parquet)\.(snappy|lz4|br|brotli)$")
_RUN_MARKERS = ("run.yaml", "metrics.jsonl", "events.jsonl")
_RUN_ENTRIES = {
    *_RUN_MARKERS,
    "run.resolved.yaml",
    "signals.jsonl",
    "rollbacks.json",
    "checkpoints",
    "superseded",
    "tensorboard",
    "wandb",
}


@dataclass(frozen=True)
class DataFile:
    fs: Any
    path: str
    is_shard: bool = False
    """Whether the source has other files, so that this one may be a table with no rows."""

    def __str__(self) -> str:
        location = self.path if self.is_local else redact_url(str(self.fs.unstrip_protocol(self.path)))
        return escape_control_characters(location, allowed="")

    @property
    def name(self) -> str:
        """The last component of the path, without a URL's query."""
        path = unquote(re.split("[?#]", self.path)[0]) if _is_http(self.fs) else self.path
        return PurePosixPath(path).name

    @property
    def is_local(self) -> bool:
        return bool(getattr(self.fs, "local_file", False)) and "file" in self.fs.protocol

    @property
    def compression(self) -> str:
        name = PurePosixPath(self.name.lower())
        return name.suffix if name.suffix in COMPRESSIONS else ""

    @property
    def format_suffix(self) -> str:
        """The suffix that gives the format, such as .jsonl in train.jsonl-00001-of-00004.gz."""
        name = self.name.lower().removesuffix(self.compression)
        inner_suffix = PurePosixPath(_TRAILER.sub("", name)).suffix
        return inner_suffix if inner_suffix in FORMATS else PurePosixPath(name).suffix

    @property
    def format(self) -> str:
        """A value of `FORMATS`; "source" for markup and code; or "unknown", which the content decides."""
        if self.format_suffix in FORMATS:
            return FORMATS[self.format_suffix]
        if _SOURCE_TEXT_SUFFIX.fullmatch(self.format_suffix):
            return "source"
        name = PurePosixPath(self.name.lower().removesuffix(self.compression))
        return FORMATS.get(PurePosixPath(name.stem).suffix, "unknown")  # as in train.csv.bak

    def get_size(self) -> int:
        with self._translate_storage_errors():
            return int(os.path.getsize(self.path) if self.is_local else self.fs.size(self.path) or 0)

    def get_change_stamp(self) -> tuple[int | str, ...] | None:
        """A cheap value that changes whenever the content does, if the file system offers one."""
        with self._translate_storage_errors():
            if self.is_local:  # an editor or `cp -p` can keep the size and mtime, but not the ctime
                stat = os.stat(self.path)
                return stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
            info = {key.lower(): value for key, value in self.fs.info(self.path).items()}
            return tuple(str(info[key]) for key in ("etag", "generation", "blob_id") if info.get(key)) or None

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the raw bytes, without decompression."""
        with (
            self._translate_storage_errors(),
            open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb") as stream,
        ):
            yield stream

    @contextmanager
    def _translate_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except get_storage_error_types() as error:
            raise UserError(f"{self}: cannot be read: {describe_storage_error(error)}") from error


def find_data_files(source: str) -> tuple[list[DataFile], list[DataFile]]:
    """Return the files to read, sorted by path, and the files skipped because of an unknown suffix."""
    try:
        fs, path = open_filesystem(source)
        fs.invalidate_cache()  # a listing from earlier in this process could hide an edit
        if fs.isfile(path):
            return [DataFile(fs, path)], []
        if _is_http(fs) and ("?" in path or not _WILDCARD.search(path)):
            fs.info(path)  # raises with the status that isfile hides, such as an expired signature's 403
        names = _exclude_run_outputs(fs, sorted(set(_expand_path(fs, path))))
        matched_files = [DataFile(fs, name) for name in names]
    except get_storage_error_types(ImportError, ValueError) as error:  # unknown protocol, no package, no access
        raise UserError(f"cannot open '{redact_url(source)}': {_describe_error(error)}") from None

    files = []
    unknown_files = []
    for file in matched_files:
        # The glob names the suffix, as in *.raw.
        is_requested = file.format_suffix and source.lower().endswith(file.format_suffix + file.compression)
        if file.format_suffix in FORMATS:
            files.append(file)
        elif not (is_requested or _SOURCE_TEXT_SUFFIX.fullmatch(file.format_suffix)):
            unknown_files.append(file)
        elif file.get_size():  # an empty __init__.py is normal, unlike an empty data file
            files.append(file)
    files = [file for file in files if not _METADATA_FILE_NAME.fullmatch(file.name)] or files
    if not files:
        cause = ""
        if matched_files:
            cause = f": {matched_files[0]} is empty or has an ending that is not one of {', '.join(FORMATS)}"
        raise UserError(f"no data file matches '{source}'{cause}")
    files = [replace(file, is_shard=len(files) > 1) for file in files]
    return files, [file for file in unknown_files if not _METADATA_FILE_NAME.fullmatch(file.name)]


def _is_http(fs: Any) -> bool:
    return "http" in fs.protocol


def _describe_error(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):  # wraps any HTTP failure
        error = error.__cause__
    return describe_storage_error(error)


def _exclude_run_outputs(fs: Any, paths: list[str]) -> list[str]:
    """A run's output directory may lie inside its data directory. Its logs and checkpoints are not data."""

    @cache
    def is_run_directory(directory: str) -> bool:
        return all(fs.isfile(f"{directory}/{marker}") for marker in _RUN_MARKERS)

    def is_run_output(path: str) -> bool:
        components = path.split("/")
        return any(
            name in _RUN_ENTRIES and is_run_directory("/".join(components[:index]))
            for index, name in enumerate(components)
        )

    return [path for path in paths if not is_run_output(path)]


def _expand_path(fs: Any, path: str) -> Iterator[str]:
    if fs.isdir(path):  # before globbing, since a real name may hold brackets
        yield from _walk_directory(fs, path)
    elif wildcard := _WILDCARD.search(path):
        literal_prefix_length = path.rfind("/", 0, wildcard.start()) + 1  # an explicit hidden directory is allowed
        for name, info in fs.glob(path, detail=True).items():
            if not _HIDDEN_PATH.search(name[literal_prefix_length:]):
                if not _is_directory(fs, info):
                    yield name
                elif "**" not in path:  # a recursive glob has already listed the directory's files
                    yield from _walk_directory(fs, name)


def _walk_directory(fs: Any, directory: str) -> Iterator[str]:
    for info in fs.ls(directory, detail=True):
        name = info["name"].rstrip("/")
        if name != directory.rstrip("/") and not _HIDDEN_PATH.search(PurePosixPath(name).name):
            if _is_directory(fs, info):
                yield from _walk_directory(fs, name)
            else:
                yield name


def _is_directory(fs: Any, info: dict[str, Any]) -> bool:
    return bool(info["type"] == "directory" or (info.get("islink") and fs.isdir(info["name"])))
