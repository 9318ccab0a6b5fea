"""Encodes documents into one validated stream of token ids, in batches of bounded size."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fivefold.config import DataConfig
from fivefold.data.corpus import IGNORE_INDEX, LABEL_SHIFT, TokenChunk
from fivefold.data.readers import Document, SourceLocation
from fivefold.data.text_splitting import SEGMENT_CHARACTERS, split_text
from fivefold.data.tokenizer import Tokenizer, VocabularySpec, load_tokenizer
from fivefold.utils.errors import UserError

# In characters or ids. It gives each core many segments.
ENCODE_BATCH_SIZE = 16 * SEGMENT_CHARACTERS * min(max(os.cpu_count() or 1, 4), 32)
_ROW_OVERHEAD = 64  # added to each row's size, so that a batch of tiny rows is bounded too


class TextSegment(NamedTuple):
    document: Document
    text: str | None = None
    overlap_token_count: int = 0
    is_last: bool = True


class DocumentEncoder:
    """Adds BOS and EOS, and rejects ids and lengths that the model cannot take. Each stream needs its own instance."""

    def __init__(self, config: DataConfig, vocabulary: VocabularySpec) -> None:
        self.config = config
        self.vocabulary = vocabulary
        self._document_length = 0  # tokens already emitted of a document that continues in the next segment

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.vocabulary.tokenizer_source, self.vocabulary.vocab_size)

    @property
    def used_tokenizer(self) -> bool:
        return "tokenizer" in vars(self)

    def encode_chunks(self, documents: Iterable[Document]) -> Iterator[TokenChunk]:
        # The tokenizer releases the GIL, so with two batches under way no core waits for reading or writing.
        # The tokenizer releases the GIL, so with two batches in flight no core waits for reading or writing.
        with ThreadPoolExecutor(2) as pool:
            pending: deque[tuple[list[TextSegment], Future[list[np.ndarray]]]] = deque()
            for batch in self._iterate_batches(documents):
                pending.append((batch, pool.submit(self._tokenize_batch, batch)))
                if len(pending) > 1:
                    oldest_batch, future = pending.popleft()
                    yield self._build_chunk(oldest_batch, future.result())
            for last_batch, future in pending:
                yield self._build_chunk(last_batch, future.result())

    def _iterate_batches(self, documents: Iterable[Document]) -> Iterator[list[TextSegment]]:
        batch: list[TextSegment] = []
        batch_cost = 0
        for document in documents:
            segments = [(None, 0, True)] if document.text is None else split_text(document.text, self.tokenizer)
            for text, overlap_token_count, is_last in segments:
                batch.append(TextSegment(document, text, overlap_token_count, is_last))
                content_size = len(text or "") if document.input_ids is None else len(document.input_ids)
                batch_cost += _ROW_OVERHEAD + content_size
                if batch_cost >= ENCODE_BATCH_SIZE:
                    yield batch
                    batch = []
                    batch_cost = 0
        if batch:
            yield batch

    def _tokenize_batch(self, batch: list[TextSegment]) -> list[np.ndarray]:
        texts = [segment.text for segment in batch if segment.text is not None]
        encoded_texts = iter(self.tokenizer.encode_without_special_tokens(texts) if texts else ())
        segment_ids = []
        for segment in batch:
            if segment.document.input_ids is None:
                segment_ids.append(next(encoded_texts)[segment.overlap_token_count :])
            else:
                segment_ids.append(segment.document.input_ids)
        return segment_ids

    def _build_chunk(self, batch: list[TextSegment], encoded: list[np.ndarray]) -> TokenChunk:
        segment_ids = []
        starts = []
        label_spans = []
        offset = 0
        for segment, ids in zip(batch, encoded, strict=True):
            if self.config.packing:
                ids, labels = self._encode_packed(segment, ids)
            else:
                ids, labels = self._encode_unpacked(segment, ids)
            if len(ids) and not self._document_length:
                starts.append(offset)
            if labels is not None:
                label_spans.append((offset, labels))
            segment_ids.append(ids)
            offset += len(ids)
            self._document_length = 0 if segment.is_last else self._document_length + len(ids)

        tokens = np.concatenate(segment_ids, dtype=np.int64)
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.vocabulary.vocab_size:
            for segment, ids in zip(batch, segment_ids, strict=True):
                origin = "token id" if segment.text is None else f"the tokenizer '{self.tokenizer.name}' gave an id:"
                self._check_range(segment.document.location, origin, ids)
        stored_labels = np.zeros_like(tokens)
        for offset, labels in label_spans:
            stored_labels[offset : offset + len(labels)] = labels + LABEL_SHIFT
        if label_spans and not self.vocabulary.is_masked_lm:  # a decoder's default label is the token itself
            stored_labels[stored_labels == tokens + LABEL_SHIFT] = 0
        return TokenChunk(tokens, stored_labels, np.array(starts, np.int64), self._build_type_ids(batch, segment_ids))

    def _build_type_ids(self, batch: list[TextSegment], segment_ids: list[np.ndarray]) -> np.ndarray:
        """An appended EOS gets its document's last type id. All are 0 if `type_vocab_size` is below 2."""
        type_count = self.vocabulary.type_vocab_size
        type_ids = np.zeros(sum(map(len, segment_ids)), np.uint8)
        if type_count <= 1:
            return type_ids
        end = 0
        for segment, ids in zip(batch, segment_ids, strict=True):
            start = end
            end += len(ids)
            row_type_ids = segment.document.token_type_ids
            if row_type_ids is None:
                continue
            invalid_ids = row_type_ids[(row_type_ids < 0) | (row_type_ids >= min(type_count, 256))]
            if len(invalid_ids):
                location = segment.document.location
                raise UserError(f"{location}: token type {invalid_ids[0]} is not one of the model's {type_count}")
            type_ids[start:end] = np.append(row_type_ids, row_type_ids[-1])[: len(ids)]
        return type_ids

    def _add_prefix(self, segment: TextSegment, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        labels = segment.document.labels
        if labels is not None:
            self._check_range(segment.document.location, "label", labels[labels != IGNORE_INDEX])
        prefix = self.tokenizer.prefix_ids if segment.text is not None and not self._document_length else []
        if prefix and ids[: len(prefix)].tolist() != prefix:  # text from a chat template has it already
            ids = np.concatenate([prefix, ids])
        return ids, labels

    def _encode_packed(self, segment: TextSegment, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the ids and labels under `data.packing`, where each document must end with EOS."""
        ids, labels = self._add_prefix(segment, ids)
        eos = self._token_row_eos if segment.text is None else self._text_row_eos
        if not segment.is_last or eos is None or self._ends_with(segment, ids, int(eos[0])):
            return ids, labels
        if labels is not None:
            ignores_eos = labels[-1] == IGNORE_INDEX or self.vocabulary.is_masked_lm
            labels = np.append(labels, IGNORE_INDEX if ignores_eos else eos)
        return np.concatenate([ids, eos]), labels

    def _ends_with(self, segment: TextSegment, ids: np.ndarray, token: int) -> bool:
        """Trailing white space in text is ignored, since a chat template may write a line break after `token`."""
        if segment.text is None:
            return bool(ids[-1] == token)
        last_ids = ids[-3:].tolist()
        return token in last_ids and not self.tokenizer.decode(last_ids[last_ids.index(token) + 1 :]).strip()

    def _encode_unpacked(self, segment: TextSegment, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the ids and labels without `data.packing`, where each document must fit in `data.seq_len`."""
        ids, labels = self._add_prefix(segment, ids)
        suffix = self.tokenizer.suffix_ids if self.vocabulary.is_masked_lm and segment.text is not None else []
        if suffix and ids[-len(suffix) :].tolist() == suffix:
            ids = ids[: -len(suffix)]
        capacity = max(0, self.config.seq_len - self._document_length - len(suffix))
        if len(ids) > capacity and not self.config.truncate:
            qualifier = "" if segment.is_last else "over "
            token_count = self._document_length + len(ids) + len(suffix)
            raise UserError(
                f"{segment.document.location}: {qualifier}{token_count} "
                f"tokens, but data.seq_len is {self.config.seq_len}. "
                "Raise it, or set data.packing or data.truncate to true"
            )
        if suffix and segment.is_last:
            return np.concatenate([ids[:capacity], suffix]), None
        return ids[:capacity], None if labels is None else labels[:capacity]

    @cached_property
    def _text_row_eos(self) -> np.ndarray | None:
        if self.vocabulary.is_masked_lm and self.tokenizer.suffix_ids:
            return self._make_eos_array(
                self.tokenizer.suffix_ids[-1], f"the separator of the tokenizer '{self.tokenizer.name}', id"
            )
        if self.tokenizer.eos_id is None:
            return self._make_eos_array(self.vocabulary.eos_id, "the model's eos_token_id")
        return self._make_eos_array(self.tokenizer.eos_id, f"the EOS of the tokenizer '{self.tokenizer.name}', id")

    @cached_property
    def _token_row_eos(self) -> np.ndarray | None:
        if self.config.tokenizer:
            return self._text_row_eos
        return self._make_eos_array(self.vocabulary.eos_id, "the model's eos_token_id")

    def _make_eos_array(self, token: int | None, description: str) -> np.ndarray | None:
        if token is None:
            return None
        self._check_range("packing ends each document with EOS", description, np.array([token]))
        return np.array([token], np.uint32)

    def _check_range(self, location: SourceLocation | str, description: str, ids: np.ndarray) -> None:
        vocab_size = self.vocabulary.vocab_size
        if len(invalid_ids := ids[(ids < 0) | (ids >= vocab_size)]):
            raise UserError(
                f"{location}: {description} {invalid_ids[0]} is outside the model's vocabulary "
                f"of {vocab_size} (0 to {vocab_size - 1})"
            )
