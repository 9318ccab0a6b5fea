"""Packs documents into sequences without splitting them, which would separate a chat's reply from its prompt."""

import bisect
from collections import defaultdict

import numpy as np

from fivefold.data.corpus import IGNORE_INDEX, Corpus, SequenceRows


def pack_in_order(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return each document's sequence index. A new sequence starts at the first document that exceeds `capacity`."""
    sequence_indices = np.empty_like(lengths)
    sequence_index = 0
    used_tokens = 0
    for document_index, length in enumerate(lengths.tolist()):
        if used_tokens + length > capacity:
            sequence_index += 1
            used_tokens = 0
        used_tokens += length
        sequence_indices[document_index] = sequence_index
    return sequence_indices


def pack_best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return each document's sequence index: the open sequence with the least free space that fits the document."""
    sequence_indices = np.empty_like(lengths)
    sequence_count = 0
    free_sizes: list[int] = []  # sorted and unique
    sequences_by_free_size: dict[int, list[int]] = defaultdict(list)
    for document_index, length in enumerate(lengths.tolist()):
        size_index = bisect.bisect_left(free_sizes, length)
        if size_index == len(free_sizes):
            free_size = capacity
            sequence_index = sequence_count
            sequence_count += 1
        else:
            free_size = free_sizes[size_index]
            sequence_index = sequences_by_free_size[free_size].pop()
            if not sequences_by_free_size[free_size]:
                del free_sizes[size_index]
        remaining_size = free_size - length
        if not sequences_by_free_size[remaining_size]:
            bisect.insort(free_sizes, remaining_size)
        sequences_by_free_size[remaining_size].append(sequence_index)
        sequence_indices[document_index] = sequence_index
    return sequence_indices


class PackedSequences:
    """The interface of `Corpus`, with packed sequences as its documents. No document of `corpus` exceeds `seq_len`."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int | None) -> None:
        """With a `seed`, the documents are shuffled before packing. With None, they keep their order."""
        self.corpus = corpus
        self.digest = corpus.digest
        self._document_lengths = np.diff(corpus.document_starts, append=len(corpus.tokens))
        if seed is None:
            order = np.arange(len(corpus))
            sequence_indices = pack_in_order(self._document_lengths[order], seq_len)
        else:
            order = np.random.default_rng(seed).permutation(len(corpus))
            sequence_indices = pack_best_fit(self._document_lengths[order], seq_len)
        self._document_indices = order[np.argsort(sequence_indices, kind="stable")]
        self._sequence_offsets = np.append(0, np.bincount(sequence_indices).cumsum())

    def __len__(self) -> int:
        return len(self._sequence_offsets) - 1

    def locate_document(self, index: int) -> tuple[int, int]:
        """Return the index to pass to `read_sequences`, and the sequence's token count."""
        return index, int(self._document_lengths[self.get_source_rows(index, 0)].sum())

    def get_source_rows(self, index: int, length: int) -> list[int]:
        return self._document_indices[self._sequence_offsets[index] : self._sequence_offsets[index + 1]].tolist()

    def read_sequences(self, indices: np.ndarray, lengths: np.ndarray, seq_len: int, shifted: bool) -> SequenceRows:
        arrays = np.zeros((3, len(indices), seq_len), np.int64)
        tokens, targets, positions = arrays
        targets[:] = IGNORE_INDEX
        for row, (index, length) in enumerate(zip(indices, lengths, strict=True)):
            document_indices = self.get_source_rows(index, length)
            document_starts = self.corpus.document_starts[document_indices]
            document_lengths = self._document_lengths[document_indices]
            max_length = int(document_lengths.max())
            padded = self.corpus.read_sequences(document_starts, document_lengths, max_length, shifted)
            is_token = np.arange(max_length) < document_lengths[:, None]
            arrays[:, row, :length] = padded.input_ids[is_token], padded.targets[is_token], padded.positions[is_token]
        return SequenceRows(tokens, targets, positions, lengths)
