"""The on-disk format of a tokenized source, and the slicing of sequences from it.

A directory with four flat arrays and a JSON summary:
    tokens   the concatenated ids of all documents, in the smallest dtype that holds the vocabulary
    starts   the token offset of each document
    labels   label + LABEL_SHIFT, or 0 where the label is the task's default; empty if all are 0
    types    each token's type id; empty if all are 0
"""

import hashlib
import mmap
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

IGNORE_INDEX = -100
LABEL_SHIFT = 1 - IGNORE_INDEX
MASK_CANDIDATE = -1
"""The target of a token that dynamic masking may select."""
ARRAYS = ("tokens", "starts", "labels", "types")
MAX_RESIDENT_BYTES = 16 << 20  # pages of a larger array are released after each read
# By default each mapping keeps a file descriptor, and a mixture of 600 sources would exceed RLIMIT_NOFILE.
_MMAP_OPTIONS = {"trackfd": False} if sys.version_info >= (3, 13) else {}

CorpusNote = tuple[str, int | None, str]
"""A message for the user, and the row it refers to: the file's index in the source, and a location in that file."""


@dataclass
class SequenceRows:
    """Sequences, as int64. Padding is only at the end."""

    input_ids: np.ndarray
    """[n, seq_len]; 0 on padding."""
    targets: np.ndarray
    """[n, seq_len]; the id that each position must predict, or IGNORE_INDEX."""
    positions: np.ndarray
    """[n, seq_len]; 0 at the start of each document and of each sequence, and on padding."""
    lengths: np.ndarray
    """[n]; token counts, without padding."""
    token_type_ids: np.ndarray | None = None
    """[n, seq_len]; BERT's segments."""

    def select_rows(self, rows: np.ndarray) -> "SequenceRows":
        types = None if self.token_type_ids is None else self.token_type_ids[rows]
        return SequenceRows(self.input_ids[rows], self.targets[rows], self.positions[rows], self.lengths[rows], types)


class TokenChunk(NamedTuple):
    """A slice of the token stream. `starts` are relative to the slice, and a document may continue in the next one."""

    tokens: np.ndarray
    labels: np.ndarray
    """In the stored encoding: label + LABEL_SHIFT, or 0."""
    starts: np.ndarray
    token_type_ids: np.ndarray


def write_corpus(
    directory: Path,
    chunks: Iterable[TokenChunk],
    vocab_size: int,
    shifted: bool,
    get_notes: Callable[[], list[CorpusNote]],
    get_stop_token_ids: Callable[[], list[int]],
) -> int:
    """Return the scored token count. `get_notes` and `get_stop_token_ids` are called after `chunks` is exhausted."""
    dtype = np.min_scalar_type(vocab_size - 1).newbyteorder("<")
    token_count = 0
    scored_count = 0
    with (
        open(directory / "tokens", "w+b") as tokens,
        open(directory / "starts", "w+b") as starts,
        open(directory / "labels", "w+b") as labels,
        open(directory / "types", "w+b") as types,
    ):
        for chunk in chunks:
            tokens.write(chunk.tokens.astype(dtype).data)
            starts.write((chunk.starts + token_count).astype("<i8").data)
            for file, values in ((labels, chunk.labels.astype("<u4")), (types, chunk.token_type_ids)):
                if values.any():
                    file.seek(values.itemsize * token_count)  # the skipped bytes read as zeros
                    file.write(values.data)
            is_scored = chunk.labels != IGNORE_INDEX + LABEL_SHIFT
            scored_count += int(is_scored.sum() - shifted * is_scored[chunk.starts].sum())
            token_count += len(chunk.tokens)
        for file, itemsize in ((labels, 4), (types, 1)):
            file.truncate(itemsize * token_count if file.tell() else 0)
        sizes, digests = zip(*map(_sync_and_hash, (tokens, starts, labels, types)), strict=True)
    digest = combine_digests(digests)
    summary = {"dtype": dtype.str, "sizes": sizes, "digest": digest, "notes": get_notes()}
    summary["stop_token_ids"] = get_stop_token_ids()
    (directory / "summary").write_bytes(to_json(summary))
    return scored_count


def combine_digests(digests: Iterable[bytes]) -> str:
    """`Corpus.digest`, from the SHA-256 of each of `ARRAYS`."""
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _sync_and_hash(file: BufferedRandom) -> tuple[int, bytes]:
    file.flush()
    os.fsync(file.fileno())
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").digest()
    return file.tell(), digest


class Corpus:
    """Raises OSError or ValueError if `directory` is missing or damaged."""

    def __init__(self, directory: Path) -> None:
        summary = from_json((directory / "summary").read_bytes())
        if [(directory / name).stat().st_size for name in ARRAYS] != summary["sizes"]:
            raise ValueError(f"{directory} is incomplete")
        self.digest: str = summary["digest"]
        """A hash of the ids, labels and document boundaries. It is independent of the source's file format."""
        self.notes: list[CorpusNote] = summary["notes"]
        self.stop_token_ids: list[int] = summary["stop_token_ids"]
        self._large_mappings: list[mmap.mmap] = []
        self.tokens = self._map_array(directory / "tokens", summary["dtype"])
        self.document_starts = self._map_array(directory / "starts", "<i8")
        self.labels = self._map_array(directory / "labels", "<u4") if summary["sizes"][2] else None
        self.token_type_ids = self._map_array(directory / "types", "u1") if summary["sizes"][3] else None

    def _map_array(self, path: Path, dtype: str) -> np.ndarray:
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, **_MMAP_OPTIONS)
        if len(mapping) > MAX_RESIDENT_BYTES:
            self._large_mappings.append(mapping)
        return np.frombuffer(mapping, dtype)

    def __len__(self) -> int:
        return len(self.document_starts)

    def get_source_rows(self, start: int, length: int) -> range:
        """Return the indices of the documents that overlap the `length` tokens from `start`."""
        first, stop = np.searchsorted(self.document_starts, [start, start + length - 1], side="right").tolist()
        return range(first - 1, stop)

    def locate_document(self, index: int) -> tuple[int, int]:
        """Return the document's token offset and token count."""
        start = int(self.document_starts[index])
        has_next = index + 1 < len(self.document_starts)
        end = int(self.document_starts[index + 1]) if has_next else len(self.tokens)
        return start, end - start

    def read_sequences(self, starts: np.ndarray, lengths: np.ndarray, seq_len: int, shifted: bool) -> SequenceRows:
        """The stream is cyclic. If `shifted`, each target is the next token's label, even at the last position."""
        columns = np.arange(seq_len + 1)
        offsets = np.minimum(columns, lengths[:, None])  # [n, seq_len + 1]
        offsets += starts[:, None]
        offsets %= len(self.tokens)
        tokens = self.tokens[offsets].astype(np.int64)
        labels = tokens if shifted else np.full_like(tokens, MASK_CANDIDATE)
        if self.labels is not None:
            stored_labels = self.labels[offsets].astype(np.int64)
            labels = np.where(stored_labels, stored_labels - LABEL_SHIFT, labels)
        document_indices = np.searchsorted(self.document_starts, offsets, side="right") - 1
        document_positions = offsets - self.document_starts[document_indices]
        type_ids = None if self.token_type_ids is None else self.token_type_ids[offsets[:, :-1]].astype(np.int64)
        for mapping in self._large_mappings:  # otherwise RSS grows by the corpus size over an epoch
            mapping.madvise(mmap.MADV_DONTNEED)
        is_token = columns[:-1] < lengths[:, None]
        targets = np.where(document_positions > 0, labels, IGNORE_INDEX)[:, 1:] if shifted else labels[:, :-1]
        return SequenceRows(
            input_ids=tokens[:, :-1] * is_token,
            targets=np.where(is_token, targets, IGNORE_INDEX),
            positions=np.minimum(document_positions, columns)[:, :-1] * is_token,
            lengths=lengths,
            token_type_ids=None if type_ids is None else type_ids * is_token,
        )
