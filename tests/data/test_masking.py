"""masked_lm data: special tokens, BERT's mask probabilities, whole-word masking and pre-labeled rows."""

import json

import numpy as np
import pytest
import tiny
import transformers

from fivefold.config import DataConfig
from fivefold.data import VocabularySpec, open_train_dataset, open_validation_dataset
from fivefold.utils.errors import UserError

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
TEXT = "Unbelievably, the antidisestablishmentarian café-owner sold 12345 xylophones. "


def open_dataset(directory, rows, tokenizer=BERT, seed=0, opener=open_train_dataset, **settings):
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = DataConfig(train=directory / "rows.jsonl", validation=directory / "rows.jsonl", shuffle=False, **settings)
    vocabulary = VocabularySpec(50265, None, tokenizer, "masked_lm", type_vocab_size=2)
    return opener(config, vocabulary, seed) if opener is open_train_dataset else opener(config, vocabulary)


def get_original_ids(rows):
    return np.where(rows.targets >= 0, rows.targets, rows.input_ids)


@pytest.mark.parametrize("name", [BERT, ROBERTA])
@pytest.mark.parametrize("packing", [True, False])
def test_special_tokens_match_transformers(name, packing, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    rows = open_dataset(
        tmp_path, [{"text": TEXT}], name, opener=open_validation_dataset, seq_len=64, packing=packing
    ).read_rows([0])
    assert get_original_ids(rows)[0, : rows.lengths[0]].tolist() == ids


def test_a_truncated_row_keeps_its_separator(tmp_path):
    rows = open_dataset(tmp_path, [{"text": TEXT}], seq_len=8, packing=False, truncate=True).read_rows([0])
    expected_ids = transformers.AutoTokenizer.from_pretrained(BERT)(TEXT, truncation=True, max_length=8).input_ids
    assert get_original_ids(rows)[0].tolist() == expected_ids


def test_mask_probabilities_match_bert_and_exclude_special_tokens(tmp_path):
    dataset = open_dataset(tmp_path, [{"text": line} for line in tiny.TEXT.splitlines()], seq_len=256)
    rows = dataset.read_rows(range(400))
    is_selected, is_special = rows.targets >= 0, np.isin(get_original_ids(rows), [101, 102])
    assert is_special.any() and not is_selected[is_special].any()
    assert is_selected[~is_special].mean() == pytest.approx(0.15, abs=0.005)
    mask_token_fraction, unchanged_fraction = (
        (rows.input_ids[is_selected] == 103).mean(),
        (rows.input_ids == rows.targets)[is_selected].mean(),
    )
    assert (mask_token_fraction, unchanged_fraction) == pytest.approx((0.8, 0.1), abs=0.012)
    assert np.array_equal(dataset.read_rows([7, 3]).input_ids, rows.input_ids[[7, 3]])


def test_masks_change_with_the_epoch_and_the_seed_but_not_in_validation(tmp_path):
    def read_targets(indices, **settings):
        return (
            open_dataset(tmp_path, [{"text": TEXT * 4}], seq_len=128, packing=False, **settings)
            .read_rows(indices)
            .targets
        )

    assert not np.array_equal(*read_targets([0, 1])) and not np.array_equal(
        read_targets([0]), read_targets([0], seed=1)
    )
    assert np.array_equal(
        read_targets([0], opener=open_validation_dataset), read_targets([0], opener=open_validation_dataset, seed=1)
    )


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_whole_words_are_masked_together(name, tmp_path):
    word_ids = np.array(transformers.AutoTokenizer.from_pretrained(name)(TEXT).word_ids()[1:-1])
    dataset = open_dataset(tmp_path, [{"text": TEXT}], name, seq_len=len(word_ids) + 2, packing=False, whole_word=True)
    is_selected = dataset.read_rows(range(600)).targets[:, 1:-1] >= 0
    is_masked_with_previous = (is_selected[:, 1:] == is_selected[:, :-1]).all(0)
    assert is_masked_with_previous.tolist() == (word_ids[1:] == word_ids[:-1]).tolist()
    assert is_selected.mean() == pytest.approx(0.15, abs=0.02)


def test_rows_with_labels_are_not_masked(tmp_path):
    labeled_row = {"input_ids": [2000, 103, 2002, 2003], "labels": [2000, 2001, -100, -100]}
    rows = open_dataset(
        tmp_path, [labeled_row, {"input_ids": [2004] * 4}], seq_len=4, packing=False, mask_rate=1
    ).read_rows([0, 1])
    assert rows.input_ids[0].tolist() == labeled_row["input_ids"] and rows.targets.tolist() == [
        labeled_row["labels"],
        [2004] * 4,
    ]
    assert open_dataset(tmp_path, [labeled_row], "no/such/tokenizer", seq_len=4).read_rows([0]).targets.tolist() == [
        labeled_row["labels"]
    ]
    with pytest.raises(UserError, match="has no mask token"):
        open_dataset(tmp_path, [{"text": TEXT}], "openai-community/gpt2")


def test_token_type_ids_are_preserved(tmp_path):
    pair = {"input_ids": [2000, 2001, 2002, 0], "token_type_ids": [0, 1, 1, 0], "attention_mask": [1, 1, 1, 0]}
    input_rows = [{"input_ids": [2003]}, pair, {"input_ids": [2004]}]
    rows = open_dataset(tmp_path, input_rows, seq_len=4, packing=False).read_rows([0, 1, 2])
    assert rows.token_type_ids.tolist() == [[0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]]
    config = DataConfig(validation=tmp_path / "rows.jsonl", seq_len=8)
    packed = open_validation_dataset(
        config, VocabularySpec(50265, 102, BERT, "masked_lm", type_vocab_size=2)
    ).read_rows([0])
    assert packed.token_type_ids.tolist() == [[0, 0, 0, 1, 1, 1, 0, 0]]
    with pytest.raises(UserError, match="line 1: token type 2 is not one of the model's 2"):
        open_dataset(tmp_path, [pair | {"token_type_ids": [0, 1, 2, 0]}])
