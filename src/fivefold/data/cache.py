"""The cache of tokenized sources, keyed by content. One process builds an entry under a lock, then renames it."""

import ctypes
import hashlib
import os
import re
import shutil
import time
from collections.abc import Generator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic_core import to_json

from fivefold.config import DataConfig
from fivefold.data.chat_labels import ChatLabeler
from fivefold.data.corpus import ARRAYS, Corpus, CorpusNote, combine_digests, write_corpus
from fivefold.data.encoding import DocumentEncoder
from fivefold.data.file_discovery import DataFile, find_data_files
from fivefold.data.readers import ColumnSpec, Document, read_documents
from fivefold.data.tokenizer import VocabularySpec, find_tokenizer
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger
from fivefold.utils.redaction import redact_url

logger = get_logger(__name__)

VERSION = 4  # increment whenever the same files would produce different arrays
MIN_MEMOIZED_HASH_BYTES = 1 << 20  # a smaller local file is hashed about as fast as its hash is looked up
MTIME_RESOLUTION_NS = 2 * 10**9  # on the coarsest file system, two edits within this interval can share a timestamp
_PLAIN_TEMPLATE_NOTE = 'The tokenizer has no chat template, so turns are written "User: ..." and "Assistant: ...".'


def compute_digest(*values: Any) -> str:
    return hashlib.sha256(to_json(values)).hexdigest()[:32]


def open_corpus(
    source: str, config: DataConfig, vocabulary: VocabularySpec, template: dict[str, str] | None, progress: bool
) -> tuple[Corpus, list[str]]:
    """Return the corpus and its notes for the user. `template` replaces the tokenizer's chat template."""
    files, skipped_files = find_data_files(source)
    source = redact_url(source)
    corpus = _load_or_build_corpus(source, files, skipped_files, config, vocabulary, template, progress)
    notes = []
    for text, file_index, location in corpus.notes:
        first_occurrence = "" if file_index is None else f" The first is at {files[file_index]}, {location}."
        notes.append(f"{source}: {text}{first_occurrence}")
    return corpus, notes


def _load_or_build_corpus(
    source: str,
    files: list[DataFile],
    skipped_files: list[DataFile],
    config: DataConfig,
    vocabulary: VocabularySpec,
    template: dict[str, str] | None,
    progress: bool,
) -> Corpus:
    root = _get_cache_root(config)
    stamps = [file.get_change_stamp() for file in files]
    file_keys = [(file.format, _get_content_hash(file, stamp, root)) for file, stamp in zip(files, stamps, strict=True)]
    encoding_settings = (
        config.text_column,
        config.tokenizer is None,
        vocabulary.vocab_size,
        vocabulary.eos_id,
        vocabulary.task,
        template,
    )
    length_settings = (
        config.seq_len if vocabulary.task == "sft" else config.packing or (config.seq_len, config.truncate)
    )
    key = compute_digest(file_keys, encoding_settings, vocabulary.type_vocab_size, length_settings)
    if corpus := _find_cached_corpus(root, key, vocabulary):
        return corpus
    staging_directory = root / f"{key}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{key}.lock"):
            if corpus := _find_cached_corpus(root, key, vocabulary):
                return corpus
            if skipped_files:
                logger.warning(f"{source}: skipped {len(skipped_files)} file(s) of unknown kind, as {skipped_files[0]}")
            shutil.rmtree(staging_directory, ignore_errors=True)  # left by a process that was killed
            staging_directory.mkdir()
            try:
                scored_count, unscored_reason, tokenizer_digest = _tokenize_files(
                    files, staging_directory, config, vocabulary, template, progress
                )
                _release_freed_memory()
                if not scored_count:
                    raise UserError(f"{source}: no token is scored: {unscored_reason}")
                if stamps != [file.get_change_stamp() for file in files]:
                    raise UserError(f"{source} changed while it was being read. Run again once it is written")
                entry = _get_entry_path(root, key, tokenizer_digest)
                shutil.rmtree(entry, ignore_errors=True)  # an existing entry failed verification
                return Corpus(staging_directory.rename(entry))
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"cannot write tokenized data to {root}: {error.strerror or error}. "
            "Set data.cache_dir or FIVEFOLD_CACHE to a writable directory with free space"
        ) from error


def _get_cache_root(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fivefold")
    return Path(config.cache_dir or os.environ.get("FIVEFOLD_CACHE") or default).expanduser() / f"data-v{VERSION}"


def _get_entry_path(root: Path, key: str, tokenizer_digest: str | None) -> Path:
    return root / f"{key}-{tokenizer_digest or 'ids'}"


def _find_cached_corpus(root: Path, key: str, vocabulary: VocabularySpec) -> Corpus | None:
    """Try the entries for token ids and for text, since only reading the files would tell which they contain."""
    if corpus := _open_verified_entry(_get_entry_path(root, key, None), root):
        return corpus
    tokenizer = find_tokenizer(vocabulary.tokenizer_source, vocabulary.vocab_size)
    return _open_verified_entry(_get_entry_path(root, key, tokenizer.digest), root) if tokenizer else None


def _open_verified_entry(entry: Path, root: Path) -> Corpus | None:
    """None if the entry is missing or its arrays have changed. A large array is hashed again only after a write."""
    from fsspec.implementations.local import LocalFileSystem

    try:
        corpus = Corpus(entry)
        arrays = [DataFile(LocalFileSystem(), os.path.abspath(entry / name)) for name in ARRAYS]
        digests = [bytes.fromhex(_get_content_hash(array, array.get_change_stamp(), root)) for array in arrays]
    except (OSError, ValueError, KeyError, TypeError, UserError):
        return None
    return corpus if combine_digests(digests) == corpus.digest else None


def _get_content_hash(file: DataFile, stamp: tuple[int | str, ...] | None, root: Path) -> str:
    def compute_hash() -> str:
        digest = hashlib.sha256()
        with file.open() as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    if stamp is None or (file.is_local and not _should_memoize_hash(os.stat(file.path))):
        return compute_hash()
    # The query may select the file, and str(file) redacts it.
    hash_path = root / "hashes" / compute_digest(ascii((str(file), file.path.partition("?")[2])), stamp)
    if stored_hash := _read_stored_hash(hash_path):
        return stored_hash
    with suppress(OSError):  # in a read-only cache, hash every time
        hash_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(hash_path.with_suffix(".lock")):  # so that only one rank reads the file
            if not (stored_hash := _read_stored_hash(hash_path)):
                stored_hash = compute_hash()
                hash_path.write_text(stored_hash)
            return stored_hash
    return compute_hash()


def _read_stored_hash(path: Path) -> str | None:
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{64}", content := path.read_bytes()):
            return content.decode()
    return None


def _should_memoize_hash(stat: os.stat_result) -> bool:
    return stat.st_size >= MIN_MEMOIZED_HASH_BYTES and time.time_ns() - stat.st_ctime_ns >= MTIME_RESOLUTION_NS


def _tokenize_files(
    files: list[DataFile],
    directory: Path,
    config: DataConfig,
    vocabulary: VocabularySpec,
    template: dict[str, str] | None,
    progress: bool,
) -> tuple[int, str, str | None]:
    """Return the scored token count, the reason to report if it is 0, and the tokenizer's digest if one was used."""
    is_sft = vocabulary.task == "sft"
    # SFT rows are stored unsplit, and packed when they are read.
    encoder_config = config.model_copy(update={"packing": False}) if is_sft else config
    encoder = DocumentEncoder(encoder_config, vocabulary)
    labeler = ChatLabeler(lambda: encoder.tokenizer, template, config.seq_len if is_sft else None)

    def build_notes() -> list[CorpusNote]:
        notes: list[CorpusNote] = []
        for text, location in labeler.truncation_stats.build_notes(config.seq_len):
            notes.append((text, files.index(location.file), f"{location.unit} {location.number}"))
        if labeler.used_plain_template:
            notes.append((_PLAIN_TEMPLATE_NOTE, None, ""))
        return notes

    with closing(_iterate_documents(files, ColumnSpec(config.text_column, vocabulary.task), progress)) as documents:
        chunks = encoder.encode_chunks(labeler.label_documents(documents))
        shifted = not vocabulary.is_masked_lm
        scored_count = write_corpus(
            directory, chunks, vocabulary.vocab_size, shifted, build_notes, labeler.get_stop_token_ids
        )
    if is_sft:
        unscored_reason = " ".join(note[0] for note in build_notes())
    else:
        unscored_reason = "each document is a single token, or has only -100 for labels"
    tokenizer_digest = encoder.tokenizer.digest if encoder.used_tokenizer else None
    return scored_count, unscored_reason, tokenizer_digest


def _release_freed_memory() -> None:
    """glibc retains memory freed by the tokenizer's threads in per-thread arenas, where training cannot reuse it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _iterate_documents(
    files: list[DataFile], column_spec: ColumnSpec, progress: bool
) -> Generator[Document, None, None]:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    is_displayed = progress and console.is_terminal
    bar = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=console, transient=True, disable=not is_displayed
    )
    task = bar.add_task("Tokenizing", total=sum(file.get_size() for file in files) if is_displayed else None)
    has_documents = False
    with bar if is_displayed else nullcontext():
        for file in files:
            with file.open() as raw_stream:
                # Parquet is read by seeking, which rich's reader would report as the entire task's progress.
                is_tracked = is_displayed and file.format not in ("parquet", "unknown")
                stream = bar.wrap_file(raw_stream, task_id=task) if is_tracked else raw_stream
                for document in read_documents(file, stream, column_spec):
                    has_documents = True
                    yield document
                if is_displayed and not is_tracked:
                    bar.advance(task, file.get_size())
    if not has_documents:
        raise UserError(f"{files[0]} is empty, as are the other {len(files) - 1} file(s) of its source")
