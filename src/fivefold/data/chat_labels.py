"""Converts chats to token ids and labels. Under `sft`, it also truncates rows to `seq_len` and counts them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fivefold.data.chat_layout import CharacterSpan
from fivefold.data.chat_samples import ChatRenderer, ChatSample
from fivefold.data.corpus import IGNORE_INDEX
from fivefold.data.readers import Document, SourceLocation
from fivefold.data.tokenizer import Tokenizer
from fivefold.utils.errors import UserError

_MAX_BATCH_CHARACTERS = 1 << 20
_MAX_BATCH_ROWS = 1024


@dataclass
class TruncationStats:
    """Counts the rows of a source that `sft` truncated or dropped."""

    row_count: int = 0
    max_row_length: int = 0
    truncated_scored_tokens: int = 0
    counts_by_outcome: Counter[str] = field(default_factory=Counter)
    first_locations: dict[str, SourceLocation] = field(default_factory=dict)

    def record_row(self, outcome: str, location: SourceLocation) -> None:
        self.counts_by_outcome[outcome] += 1
        self.first_locations.setdefault(outcome, location)

    def build_notes(self, seq_len: int) -> list[tuple[str, SourceLocation]]:
        """Return a message for each outcome that occurred, with the location of its first row."""
        descriptions = {
            "truncated": f"were truncated to data.seq_len ({seq_len}), which cost {self.truncated_scored_tokens:,} "
            f"scored tokens; the longest has {self.max_row_length:,} tokens",
            "no_answer_left": f"were dropped, since truncating them to data.seq_len ({seq_len}) leaves no scored token",
            "no_answer": "were dropped, since they have no answer to score",
        }
        notes = []
        for outcome, description in descriptions.items():
            if outcome in self.first_locations:
                message = f"{self.counts_by_outcome[outcome]:,} of {self.row_count:,} rows {description}."
                notes.append((message, self.first_locations[outcome]))
        return notes


class ChatLabeler:
    def __init__(
        self, get_tokenizer: Callable[[], Tokenizer], templates: dict[str, str] | None, seq_len: int | None
    ) -> None:
        """`seq_len` is set only under `sft`. If it is None, every token of a chat is scored, as for plain text."""
        self._get_tokenizer = get_tokenizer
        self._templates = templates
        self.seq_len = seq_len
        self.truncation_stats = TruncationStats()
        self._has_appended_eos = False

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._get_tokenizer(), self._templates)

    @property
    def used_plain_template(self) -> bool:
        return "_renderer" in vars(self) and self._renderer.is_plain

    def get_stop_token_ids(self) -> list[int]:
        """Return the ids of the special tokens that end the samples rendered so far."""
        texts = list(self._renderer.stop_texts) if "_renderer" in vars(self) else []
        if self._has_appended_eos:
            texts.append(self._get_tokenizer().special_tokens_map.get("eos_token", ""))
        return self._get_tokenizer().find_added_token_ids(texts) if texts else []

    def label_documents(self, documents: Iterable[Document]) -> Iterator[Document]:
        batch: list[tuple[Document, str, list[CharacterSpan]]] = []
        character_count = 0
        for document in documents:
            if self.seq_len is None and document.chat is None:
                yield from self._label_batch(batch)
                batch = []
                character_count = 0
                yield document
                continue
            for text, spans in self._render_samples(document):
                batch.append((document, text, spans))
                character_count += len(text)
                if character_count >= _MAX_BATCH_CHARACTERS or len(batch) == _MAX_BATCH_ROWS:
                    yield from self._label_batch(batch)
                    batch = []
                    character_count = 0
        yield from self._label_batch(batch)

    def _render_samples(self, document: Document) -> Iterator[ChatSample]:
        chat = document.chat
        if document.input_ids is not None:
            yield ChatSample("", [])
        elif chat is None:
            yield self._join_texts("", "".join(document.text or ()), True)
        elif chat.is_prompt_completion:
            yield self._join_texts(chat.messages[0]["content"], chat.messages[1]["content"], chat.loss_mask[1])
        elif chat.excludes_answer and self.seq_len is None:
            raise UserError(f"{document.location}: a message has 'weight: 0' or 'train: false', which needs task: sft")
        else:
            try:
                for sample in self._renderer.render_samples(chat):
                    yield sample
                    if self._starts_past_seq_len(sample):  # and so would the chat's later samples
                        return
            except UserError as error:
                raise UserError(f"{document.location}: {error}") from error

    def _starts_past_seq_len(self, sample: ChatSample) -> bool:
        if self.seq_len is None or not sample.spans or sample.spans[0][0] < self.seq_len:
            return False
        context = sample.text[: sample.spans[0][0]]
        return len(self._get_tokenizer().encode_with_offsets([context], parses_special_tokens=True)[0]) > self.seq_len

    def _join_texts(self, prompt: str, answer: str, is_scored: bool) -> ChatSample:
        """Concatenate `prompt` and `answer`, adding BOS and EOS unless they are already present."""
        tokenizer = self._get_tokenizer()
        bos = tokenizer.join_token_strings(tokenizer.prefix_ids)
        eos = tokenizer.special_tokens_map.get("eos_token", "")
        if not prompt:
            answer = answer.removeprefix(bos)
        prompt = bos + prompt.removeprefix(bos)
        text = prompt + answer + ("" if answer.rstrip().endswith(eos) else eos)
        self._has_appended_eos = True
        return ChatSample(text, [(len(prompt), len(text))] if is_scored else [])

    def _label_batch(self, batch: list[tuple[Document, str, list[CharacterSpan]]]) -> Iterator[Document]:
        texts = [text for document, text, _ in batch if document.input_ids is None]
        encoded = iter(self._get_tokenizer().encode_with_offsets(texts, parses_special_tokens=True) if texts else ())
        for document, _, spans in batch:
            ids = document.input_ids
            labels = document.labels
            if ids is None:
                ids, token_starts, token_ends = next(encoded).T.astype(np.int64)
                labels = None
                if self.seq_len:
                    labels = np.where(_find_scored_tokens(token_starts, token_ends, spans), ids, IGNORE_INDEX)
            if self.seq_len is None:
                if len(ids):
                    yield Document(document.location, None, ids)
                continue
            is_scored = (ids if labels is None else labels) != IGNORE_INDEX
            if self._record_truncation(document.location, is_scored, self.seq_len):
                truncated_labels = None if labels is None else labels[: self.seq_len]
                yield Document(document.location, None, ids[: self.seq_len], truncated_labels)

    def _record_truncation(self, location: SourceLocation, is_scored: np.ndarray, seq_len: int) -> bool:
        """Add a row to `truncation_stats`. Return whether it has a scored token after truncation to `seq_len`."""
        stats = self.truncation_stats
        has_scored_token = bool(is_scored[1:seq_len].any())
        truncated_scored_tokens = int(is_scored[seq_len:].sum())
        stats.row_count += 1
        stats.max_row_length = max(stats.max_row_length, len(is_scored))
        if not has_scored_token:
            stats.record_row("no_answer_left" if truncated_scored_tokens else "no_answer", location)
        elif len(is_scored) > seq_len:
            stats.record_row("truncated", location)
            stats.truncated_scored_tokens += truncated_scored_tokens
        return has_scored_token


def _find_scored_tokens(token_starts: np.ndarray, token_ends: np.ndarray, spans: list[CharacterSpan]) -> np.ndarray:
    """Return a mask of the tokens that overlap one of `spans`, which must be sorted."""
    span_starts, span_ends = np.array([*spans, (2**62, 2**62)], np.int64).T
    nearest_starts = span_starts[np.searchsorted(span_ends, token_starts, side="right")]
    # Some tokenizers give a white space token an empty character range.
    return (token_ends > nearest_starts) | (token_starts >= nearest_starts)
