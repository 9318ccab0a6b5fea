"""Question answering sequences: a question and one window of its context. A long context gives several windows."""

import hashlib
from typing import NamedTuple

import numpy as np

from fivefold.config import DataConfig
from fivefold.data.corpus import IGNORE_INDEX, SequenceRows
from fivefold.data.squad import read_questions
from fivefold.data.tokenizer import Tokenizer, VocabularySpec, load_tokenizer
from fivefold.utils.errors import UserError

_SPAN_BASE = 2**24  # greater than any sequence length
_ENCODE_BATCH_SIZE = 2048


def encode_span(start: int, end: int) -> int:
    """Pack the token indices of an answer's first and last tokens into one target. (0, 0) means no answer.

    Each window has one target, stored at its first token.
    """
    return start * _SPAN_BASE + end


def decode_spans(targets: np.ndarray) -> np.ndarray:
    """[...] -> [..., 2]"""
    return np.stack(np.divmod(targets, _SPAN_BASE), -1)


class QuestionWindow(NamedTuple):
    question_index: int
    context: np.ndarray
    """[tokens, (id, first character, end)]"""
    context_offset: int
    """The number of tokens that precede the context in the sequence."""


class QuestionWindows:
    """One source, held in memory. It has the interface of `Corpus`, with windows as its documents."""

    def __init__(self, source: str, config: DataConfig, vocabulary: VocabularySpec) -> None:
        self.questions = read_questions(source)
        tokenizer = load_tokenizer(vocabulary.tokenizer_source, vocabulary.vocab_size)
        template = tokenizer.pair_template
        self._template = template
        if not template.prefix_ids:
            raise UserError(
                f"question_answering needs a tokenizer with [CLS] and [SEP], which '{tokenizer.name}' lacks"
            )
        texts = [text for question in self.questions for text in (question.text, question.context)]
        tokens_by_text = _encode_unique_texts(tokenizer, texts)
        max_text_ids = (tokens[:, 0].max(initial=0) for tokens in tokens_by_text.values())
        max_id = max(*template.prefix_ids, *template.suffix_ids, *max_text_ids)
        if max_id >= vocabulary.vocab_size:
            raise UserError(
                f"the tokenizer '{tokenizer.name}' gave id {max_id}, past the model's {vocabulary.vocab_size} ids"
            )

        overlap = min(128, config.seq_len // 3) if config.overlap is None else config.overlap
        special_token_count = len(template.prefix_ids) + len(template.separator_ids) + len(template.suffix_ids)
        text_capacity = config.seq_len - special_token_count
        self.windows: list[QuestionWindow] = []
        self._question_prefixes: list[np.ndarray] = []
        digest = hashlib.sha256(str((config.seq_len, overlap)).encode())
        for question_index, question in enumerate(self.questions):
            context = tokens_by_text[question.context]
            question_ids = tokens_by_text[question.text][:, 0]
            if config.truncate and text_capacity - len(question_ids) <= overlap:
                question_ids = question_ids[: max(0, text_capacity - overlap) // 2]
            window_size = text_capacity - len(question_ids)
            if window_size <= overlap and window_size < len(context):
                raise UserError(
                    f"{source}, question {question.id!r:.60}: its {len(question_ids)} tokens and data.overlap "
                    f"({overlap}) leave no room in data.seq_len ({config.seq_len}). Raise it, or set data.truncate"
                )
            prefix = np.concatenate(
                [template.prefix_ids, question_ids, template.separator_ids], dtype=np.int32, casting="unsafe"
            )
            self._question_prefixes.append(prefix)
            starts = range(0, len(context) - overlap, window_size - overlap) if len(context) > window_size else [0]
            for start in starts:
                self.windows.append(QuestionWindow(question_index, context[start : start + window_size], len(prefix)))
            answer_bytes = repr((question.answer_start, question.answers[:1])).encode()
            digest.update(prefix.tobytes() + context.tobytes() + answer_bytes)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.windows)

    def locate_document(self, index: int) -> tuple[int, int]:
        """Return the index to pass to `read_sequences`, and the window's token count."""
        window = self.windows[index]
        return index, window.context_offset + len(window.context) + len(self._template.suffix_ids)

    def get_source_rows(self, index: int, length: int) -> range:
        question_index = self.windows[index].question_index
        return range(question_index, question_index + 1)

    def read_sequences(self, indices: np.ndarray, lengths: np.ndarray, seq_len: int, shifted: bool) -> SequenceRows:
        tokens, type_ids = np.zeros((2, len(indices), seq_len), np.int64)
        targets = np.full_like(tokens, IGNORE_INDEX)
        columns = np.arange(seq_len)
        for row, (index, length) in enumerate(zip(indices, lengths, strict=True)):
            window = self.windows[index]
            tokens[row, :length] = np.concatenate(
                [self._question_prefixes[window.question_index], window.context[:, 0], self._template.suffix_ids]
            )
            type_ids[row, window.context_offset : length] = self._template.second_type_id
            targets[row, 0] = self._get_span_target(window)
        return SequenceRows(tokens, targets, columns * (columns < lengths[:, None]), lengths, type_ids)

    def _get_span_target(self, window: QuestionWindow) -> int:
        question = self.questions[window.question_index]
        _, token_starts, token_ends = window.context.T
        if not question.answers or not len(token_starts):
            return encode_span(0, 0)
        answer = question.answers[0]
        answer_start = question.answer_start + len(answer) - len(answer.lstrip())
        answer_end = question.answer_start + len(answer.rstrip())
        token_indices = np.flatnonzero((token_ends > answer_start) & (token_starts < answer_end))
        if answer_start < token_starts[0] or answer_end > token_ends[-1] or not len(token_indices):
            return encode_span(0, 0)
        return encode_span(
            window.context_offset + int(token_indices[0]), window.context_offset + int(token_indices[-1])
        )


def _encode_unique_texts(tokenizer: Tokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    """Encode each distinct text once, since many questions share a context."""
    texts = list(dict.fromkeys(texts))
    encoded: dict[str, np.ndarray] = {}
    for start in range(0, len(texts), _ENCODE_BATCH_SIZE):
        batch = texts[start : start + _ENCODE_BATCH_SIZE]
        encoded.update(zip(batch, tokenizer.encode_with_offsets(batch), strict=True))
    return encoded
