"""Indexed sequences over the sources: infinite and shuffled for training, a single pass for validation."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from fivefold.config import DataConfig, DataSource
from fivefold.data.cache import compute_digest, open_corpus
from fivefold.data.chat_template import PLAIN_TEMPLATE, load_chat_template
from fivefold.data.corpus import Corpus, SequenceRows
from fivefold.data.generation_config import GENERATION_CONFIG, add_stop_tokens
from fivefold.data.masking import TokenMasker, needs_masking
from fivefold.data.packing import PackedSequences
from fivefold.data.qa_windows import QuestionWindows
from fivefold.data.shuffling import get_integer_weights, locate_in_mixture, shuffle_in_epoch, splitmix64
from fivefold.data.tokenizer import VocabularySpec, find_tokenizer, load_tokenizer
from fivefold.utils.errors import UserError
from fivefold.utils.hub import get_template_asset_name, get_template_name
from fivefold.utils.redaction import redact_url


class SequenceDataset(Protocol):
    fingerprint: str
    """A hash of the tokenized content and the weights, not of paths or dates: moved data gives the same one."""
    notes: list[str]
    """Messages for the user, such as the number of truncated rows."""

    def read_rows(self, indices: Sequence[int] | np.ndarray) -> SequenceRows: ...

    def get_provenance(self, index: int) -> tuple[str, Sequence[int]]:
        """Return a sequence's source, and the zero-based indices of its rows across that source's files."""

    def get_tokenizer_files(self) -> dict[str, bytes]:
        """Empty if no tokenizer was needed and none is available locally."""

    def update_assets(self, assets: Mapping[str, bytes], model_config: Mapping[str, Any]) -> dict[str, bytes]:
        """The source model's `assets`, with the tokenizer, chat templates and stop tokens of this data."""


class FiniteSequenceDataset(SequenceDataset, Protocol):
    corpora: list[Corpus | PackedSequences | QuestionWindows]

    def __len__(self) -> int: ...


def open_train_dataset(
    config: DataConfig, vocabulary: VocabularySpec, seed: int, progress: bool = False
) -> SequenceDataset:
    """Return an infinite dataset, indexed across the entire run: step * global_size + i."""
    return _TrainDataset(config, vocabulary, seed, progress)


def open_validation_dataset(
    config: DataConfig, vocabulary: VocabularySpec, progress: bool = False
) -> FiniteSequenceDataset:
    """Return a single pass over every source, in file order."""
    return _ValidationDataset(config, vocabulary, progress)


class _BaseDataset:
    def __init__(self, split: str, config: DataConfig, vocabulary: VocabularySpec, seed: int, progress: bool) -> None:
        sources: list[DataSource] = getattr(config, split)
        if not sources:
            raise UserError(f"data.{split} is not set: give a file, glob, directory or URL")
        if config.tokenizer:  # validate it now even if the data needs none, rather than at the first checkpoint
            load_tokenizer(vocabulary.tokenizer_source, vocabulary.vocab_size)
        self.config = config
        self.vocabulary = vocabulary
        self.paths = [source.path for source in sources]
        self.template = load_chat_template(config.chat_template)
        self.notes: list[str] = []
        self._stop_token_ids: list[int] = []
        is_shuffled = config.shuffle and split == "train"
        self.corpora = [self._open_source(path, seed if is_shuffled else None, progress) for path in self.paths]
        self.stream_lengths = [
            len(corpus.tokens) if config.packing and isinstance(corpus, Corpus) else 0 for corpus in self.corpora
        ]
        """The token count of each source that is read as one packed stream, and 0 for any other source."""
        has_unlabeled_rows = vocabulary.is_masked_lm and any(
            needs_masking(corpus) for corpus in self.corpora if isinstance(corpus, Corpus)
        )
        self.masker = TokenMasker(config, vocabulary, seed) if has_unlabeled_rows else None
        self.digests = [corpus.digest for corpus in self.corpora]
        if has_unlabeled_rows:
            self.digests.append(str((config.mask_rate, config.whole_word)))

    def _open_source(self, path: str, seed: int | None, progress: bool) -> Corpus | PackedSequences | QuestionWindows:
        config = self.config
        task = self.vocabulary.task
        if task == "question_answering":
            return QuestionWindows(path, config, self.vocabulary)
        corpus, notes = open_corpus(path, config, self.vocabulary, self.template, progress)
        self.notes += notes
        self._stop_token_ids += corpus.stop_token_ids
        return PackedSequences(corpus, config.seq_len, seed) if task == "sft" and config.packing else corpus

    def _locate_sequence(self, index: int) -> tuple[int, int, int]:
        """Return a sequence's source index, its start offset in that source, and its length."""
        raise NotImplementedError

    def read_rows(self, indices: Sequence[int] | np.ndarray) -> SequenceRows:
        locations = np.array([self._locate_sequence(int(index)) for index in indices], np.int64).reshape(-1, 3)
        source_indices, starts, lengths = locations.T.copy()
        seq_len = self.config.seq_len
        shifted = not self.vocabulary.is_masked_lm
        tokens, targets, positions, type_ids = np.zeros((4, len(locations), seq_len), np.int64)
        for source_index in set(source_indices.tolist()):
            row_mask = source_indices == source_index
            source_rows = self.corpora[source_index].read_sequences(
                starts[row_mask], lengths[row_mask], seq_len, shifted
            )
            tokens[row_mask] = source_rows.input_ids
            targets[row_mask] = source_rows.targets
            positions[row_mask] = source_rows.positions
            type_ids[row_mask] = 0 if source_rows.token_type_ids is None else source_rows.token_type_ids
        rows = SequenceRows(tokens, targets, positions, lengths, type_ids if type_ids.any() else None)
        if self.masker:
            self.masker.mask_rows(rows, [int(index) for index in indices])
        return rows

    def get_provenance(self, index: int) -> tuple[str, Sequence[int]]:
        source_index, start, length = self._locate_sequence(index)
        return redact_url(self.paths[source_index]), self.corpora[source_index].get_source_rows(start, length)

    def get_tokenizer_files(self) -> dict[str, bytes]:
        return dict(self._tokenizer_files)

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        tokenizer = find_tokenizer(self.vocabulary.tokenizer_source, self.vocabulary.vocab_size)
        if tokenizer is None:
            return {}
        # The model must be prompted as it was trained.
        uses_plain = self.vocabulary.task == "sft" and not tokenizer.chat_templates
        templates = self.template or ({"default": PLAIN_TEMPLATE} if uses_plain else {})
        template_files = {get_template_asset_name(name): source.encode() for name, source in templates.items()}
        return _replace_files(tokenizer.export_files(), template_files)

    def update_assets(self, assets: Mapping[str, bytes], model_config: Mapping[str, Any]) -> dict[str, bytes]:
        updated = _replace_files(assets, self._tokenizer_files)
        if self._stop_token_ids:
            generation_config = updated.get(GENERATION_CONFIG)
            updated[GENERATION_CONFIG] = add_stop_tokens(generation_config, model_config, self._stop_token_ids)
        return updated


def _replace_files(files: Mapping[str, bytes], replacements: Mapping[str, bytes]) -> dict[str, bytes]:
    """Merge `replacements` into `files`. If they include a chat template, all templates in `files` are removed."""
    has_template = any(map(get_template_name, replacements))
    retained_files = {name: data for name, data in files.items() if not (has_template and "chat_template" in name)}
    return {**retained_files, **replacements}


class _TrainDataset(_BaseDataset):
    def __init__(self, config: DataConfig, vocabulary: VocabularySpec, seed: int, progress: bool) -> None:
        super().__init__("train", config, vocabulary, seed, progress)
        self.weights = get_integer_weights([source.weight for source in config.train])
        self.shuffle_keys = [splitmix64(splitmix64(seed, 0), source) for source in range(len(self.corpora))]
        self.fingerprint = compute_digest(self.digests, str(self.weights))

    def _locate_sequence(self, index: int) -> tuple[int, int, int]:
        source_index, index = locate_in_mixture(index, self.weights)
        corpus = self.corpora[source_index]
        stream_length = self.stream_lengths[source_index]
        stride = self.config.seq_len if stream_length else 1
        period = stream_length or len(corpus)
        if self.config.shuffle:
            index = shuffle_in_epoch(index, stride, period, self.shuffle_keys[source_index])
        offset = index * stride % period
        if stream_length:
            return source_index, offset, self.config.seq_len
        return source_index, *corpus.locate_document(offset)


class _ValidationDataset(_BaseDataset):
    def __init__(self, config: DataConfig, vocabulary: VocabularySpec, progress: bool) -> None:
        super().__init__("validation", config, vocabulary, 0, progress)  # every run is scored on the same masks
        sequence_counts = []
        for stream_length, corpus in zip(self.stream_lengths, self.corpora, strict=True):
            sequence_counts.append(-(-stream_length // config.seq_len) if stream_length else len(corpus))
        self.source_offsets = [0, *accumulate(sequence_counts)]
        self.fingerprint = compute_digest(self.digests)

    def __len__(self) -> int:
        return self.source_offsets[-1]

    def _locate_sequence(self, index: int) -> tuple[int, int, int]:
        if not 0 <= index < len(self):
            raise IndexError(f"sequence {index} of {len(self)}")
        source_index = bisect_right(self.source_offsets, index) - 1
        corpus = self.corpora[source_index]
        index -= self.source_offsets[source_index]
        if not self.stream_lengths[source_index]:
            return source_index, *corpus.locate_document(index)
        start = index * self.config.seq_len
        return source_index, start, min(self.config.seq_len, self.stream_lengths[source_index] - start)
