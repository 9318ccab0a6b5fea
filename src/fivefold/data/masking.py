"""BERT's dynamic masking. The masked positions depend only on the seed and the sequence index."""

import numpy as np

from fivefold.config import DataConfig
from fivefold.data.corpus import IGNORE_INDEX, MASK_CANDIDATE, Corpus, SequenceRows
from fivefold.data.tokenizer import VocabularySpec, load_tokenizer
from fivefold.utils.errors import UserError

# Fractions of the selected tokens. The remainder are left unchanged.
_MASK_TOKEN_FRACTION = 0.8
_RANDOM_TOKEN_FRACTION = 0.1


def needs_masking(corpus: Corpus) -> bool:
    """Whether any row has no labels. A labelled row has a nonzero stored label on its first token."""
    return corpus.labels is None or not corpus.labels[corpus.document_starts].all()


class TokenMasker:
    def __init__(self, config: DataConfig, vocabulary: VocabularySpec, seed: int) -> None:
        tokenizer = load_tokenizer(vocabulary.tokenizer_source, vocabulary.vocab_size)
        if tokenizer.mask_id is None or tokenizer.mask_id >= vocabulary.vocab_size:
            cause = "has no mask token" if tokenizer.mask_id is None else f"masks with id {tokenizer.mask_id}"
            raise UserError(
                f"masked_lm: the tokenizer '{tokenizer.name}' {cause}, and the model has {vocabulary.vocab_size} ids. "
                "Choose another data.tokenizer, or give every row labels"
            )
        self.mask_rate = config.mask_rate
        self.seed = seed
        self.mask_id = tokenizer.mask_id
        self.is_special = np.isin(np.arange(vocabulary.vocab_size), [*tokenizer.special_ids, self.mask_id])
        self.non_special_ids = np.flatnonzero(~self.is_special[: tokenizer.vocab_size])
        boundary_flags = np.zeros((2, vocabulary.vocab_size), bool)
        if config.whole_word:
            boundary_flags[:, : tokenizer.vocab_size] = tokenizer.word_boundary_flags[:, : vocabulary.vocab_size]
            boundary_flags[:, self.is_special] = False
        self.can_continue_word, self.can_be_continued = boundary_flags

    def mask_rows(self, rows: SequenceRows, sequence_indices: list[int]) -> None:
        """Modify `rows.input_ids` and `rows.targets` in place."""
        for tokens, targets, sequence_index in zip(rows.input_ids, rows.targets, sequence_indices, strict=True):
            generator = np.random.default_rng([self.seed, sequence_index])
            selection_draws, action_draws, token_draws = generator.random((3, len(tokens)))
            continues_word = self.can_continue_word[tokens] & np.append(False, self.can_be_continued[tokens[:-1]])
            word_indices = np.cumsum(~continues_word) - 1
            is_candidate = targets == MASK_CANDIDATE
            is_selected = is_candidate & ~self.is_special[tokens] & (selection_draws[word_indices] < self.mask_rate)
            targets[is_candidate] = IGNORE_INDEX
            targets[is_selected] = tokens[is_selected]
            random_ids = self.non_special_ids[(token_draws * len(self.non_special_ids)).astype(np.int64)]
            uses_mask_token = action_draws < _MASK_TOKEN_FRACTION
            is_replaced = action_draws < _MASK_TOKEN_FRACTION + _RANDOM_TOKEN_FRACTION
            replacements = np.select([uses_mask_token, is_replaced], [self.mask_id, random_ids], tokens)
            tokens[is_selected] = replacements[is_selected]
