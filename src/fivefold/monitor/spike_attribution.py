"""Attributes a spike to its batch's source rows, and to the tokens that distinguish it from neighbouring batches."""

from typing import Any

import numpy as np

from fivefold.data import SequenceDataset, load_tokenizer_from_files

_MAX_ROW_RANGES = 1024
_MAX_TOKENS = 12


def find_source_rows(dataset: SequenceDataset, sequences: range) -> list[dict[str, Any]]:
    """Returns the inclusive row ranges of `sequences` in each source. Adjacent or overlapping ranges are merged."""
    source_rows = sorted((path, row) for path, rows in map(dataset.get_provenance, sequences) for row in rows)
    row_ranges: list[dict[str, Any]] = []
    for source, row in source_rows:
        if row_ranges and row_ranges[-1]["source"] == source and row <= row_ranges[-1]["rows"][1] + 1:
            row_ranges[-1]["rows"][1] = row
        else:
            row_ranges.append({"source": source, "rows": [row, row]})
    return row_ranges[:_MAX_ROW_RANGES]


def find_distinctive_tokens(
    dataset: SequenceDataset, sequences: range, neighbours: range, vocab_size: int
) -> list[dict[str, Any]]:
    """Ranks the tokens of `sequences` by TF-IDF, with each sequence of `neighbours` as a document.

    The term frequency is the batch's minus the neighbours', so a common token scores only if it is overrepresented.
    """
    batch_counts, _ = _count_tokens(dataset, sequences, vocab_size)
    neighbour_counts, document_counts = _count_tokens(dataset, neighbours, vocab_size)
    excess_frequency = batch_counts / max(batch_counts.sum(), 1) - neighbour_counts / max(neighbour_counts.sum(), 1)
    inverse_document_frequency = 1 + np.log((1 + len(neighbours)) / (1 + document_counts))
    scores = excess_frequency * inverse_document_frequency
    tokenizer_files = dataset.get_tokenizer_files()
    tokenizer = load_tokenizer_from_files(tokenizer_files) if tokenizer_files else None

    def decode_token(token: int) -> str:
        """Special tokens and partial UTF-8 sequences have no text, and are shown by id."""
        text = tokenizer.decode([token]) if tokenizer else ""
        return text if text and "\ufffd" not in text else f"<{token}>"

    top_tokens = np.argsort(-scores, kind="stable")[:_MAX_TOKENS].tolist()
    return [{"text": decode_token(token), "score": float(scores[token])} for token in top_tokens if scores[token] > 0]


def _count_tokens(dataset: SequenceDataset, sequences: range, vocab_size: int) -> np.ndarray:
    """Returns [2, vocab_size]: each token's occurrence count, and the number of sequences that contain it."""
    counts = np.zeros((2, vocab_size))
    for sequence_index in sequences:
        rows = dataset.read_rows([sequence_index])
        tokens, occurrences = np.unique(rows.input_ids[0, : rows.lengths[0]], return_counts=True)
        counts[0, tokens] += occurrences
        counts[1, tokens] += 1
    return counts
