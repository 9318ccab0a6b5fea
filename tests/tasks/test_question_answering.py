"""SQuAD files, windows, span decoding and scores."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import tiny
import torch
import transformers

import fivefold
from fivefold.checkpoint import convert
from fivefold.config import DataConfig
from fivefold.data import VocabularySpec, decode_spans, open_validation_dataset
from fivefold.data.squad import Question, read_questions
from fivefold.tasks.question_answering import compute_squad_scores

pytestmark = pytest.mark.schedule_first

BERT, DISTILLED = "google-bert/bert-base-uncased", "distilbert/distilbert-base-cased-distilled-squad"
ANIMALS = ["fox", "aardvark", "Émile's cat", "dog", "owl", "bee"]


def make_squad_json(paragraph_count=6, include_impossible=False):
    paragraph_records = []
    for n in range(paragraph_count):
        animal = ANIMALS[n % len(ANIMALS)]
        context = "It rained all day. " * (5 * (n % 3)) + f"The winner was {animal}, by far." + " We went home." * n
        answers = [{"text": animal, "answer_start": context.index(animal)}]
        questions = [{"id": f"q{n}", "question": " Who won?", "answers": answers}]
        questions += [
            {"id": f"n{n}", "question": "Where is Rome?", "answers": [], "is_impossible": True}
        ] * include_impossible
        paragraph_records.append({"context": context, "qas": questions})
    return {
        "version": "v2.0" if include_impossible else "1.1",
        "data": [{"title": "Races", "paragraphs": paragraph_records}],
    }


def write_json(path, dataset_json, **options):
    path.write_text(json.dumps(dataset_json, **options))
    return str(path)


@pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base"])
def test_windows_and_answers_match_the_transformers_tokenizer(name, tmp_path):
    source, tokenizer = (
        write_json(tmp_path / "a.json", make_squad_json(include_impossible=True)),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    config = DataConfig(validation=source, seq_len=32, overlap=8)
    data = open_validation_dataset(config, VocabularySpec(len(tokenizer), None, name, "question_answering"))
    rows, window_index = data.read_rows(range(len(data))), 0
    for question in read_questions(source):
        backend, answered_window_count = tokenizer.backend_tokenizer, 0
        question_encoding, context = (
            backend.encode(text, add_special_tokens=False) for text in (question.text, question.context)
        )
        context.truncate(32 - len(question_encoding) - tokenizer.num_special_tokens_to_add(pair=True), 8)
        for window in [context, *context.overflowing]:
            expected_encoding, length = (
                backend.post_processor.process(question_encoding, window),
                rows.lengths[window_index],
            )
            assert rows.input_ids[window_index, :length].tolist() == expected_encoding.ids
            assert (
                rows.token_type_ids is None
                or rows.token_type_ids[window_index, :length].tolist() == expected_encoding.type_ids
            )
            start_index, end_index = decode_spans(rows.targets[window_index, 0])
            if start_index:
                assert (
                    expected_encoding.ids[start_index : end_index + 1]
                    == backend.encode(f" {question.answers[0]}").ids[1:-1]
                )
                answered_window_count += 1
            window_index += 1
        assert bool(answered_window_count) == bool(question.answers)
    assert window_index == len(data) > 12


def test_equivalent_files_give_the_same_questions(tmp_path):
    dataset_json = make_squad_json(include_impossible=True)
    expected = read_questions(write_json(tmp_path / "plain.json", dataset_json))
    flat_rows = [
        {"id": q.id, "Question": q.text, "context": q.context}
        | {"answers": {"text": q.answers, "answer_start": [q.answer_start] * len(q.answers)}}
        for q in expected
    ]
    (tmp_path / "windows.json").write_bytes(
        json.dumps(dataset_json, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    )
    (tmp_path / "flat.jsonl").write_text("\n\n".join(map(json.dumps, flat_rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(flat_rows), tmp_path / "flat.parquet")
    write_json(tmp_path / "articles.json", dataset_json["data"], indent=1)
    for name in ("windows.json", "flat.jsonl", "flat.parquet", "articles.json"):
        assert read_questions(str(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": [{"text": "fox", "answer_start": 2}]}, "'q0'.*'fox' does not stand at character 2"),
        ({"answers": None}, "there is no 'answers'"),
        ({"question": 5}, "'question' cannot be 5"),
        ({"question": "why " * 40}, "leave no room in data.seq_len"),
    ],
)
def test_error_names_the_invalid_question(change, message, tmp_path):
    dataset_json = make_squad_json()
    dataset_json["data"][0]["paragraphs"][0]["qas"][0] |= change
    config = DataConfig(validation=write_json(tmp_path / "a.json", dataset_json), seq_len=32)
    with pytest.raises(fivefold.UserError, match=message):
        open_validation_dataset(config, VocabularySpec(30522, None, BERT, "question_answering"))


@pytest.mark.parametrize(
    ("prediction", "truths", "expected"),
    [
        ("The  Fox!", ["a fox"], (100, 100)),
        ("fox", ["red fox", "fox"], (100, 100)),
        ("fox fox ran", ["the fox", "owl"], (0, 50)),  # precision 1/3, recall 1
        ("theatre", ["atre"], (0, 0)),
        ("", [], (100, 100)),
        ("fox", [], (0, 0)),
        ("", ["fox", "the"], (0, 0)),
    ],
)
def test_scores_follow_squads_definition(prediction, truths, expected):
    assert compute_squad_scores([(Question("", "", "", truths, 0), prediction)]) == pytest.approx(expected)


def test_a_tiny_model_learns_to_answer_and_to_abstain_under_any_layout(tmp_path):
    source = write_json(tmp_path / "a.json", make_squad_json(include_impossible=True))
    data = {"train": source, "validation": source, "tokenizer": BERT, "seq_len": 32, "overlap": 8}
    overrides = tiny.get_config_without_dropout("bert") | {"vocab_size": 30522, "num_hidden_layers": 2}
    run = tiny.make_run_config(
        tmp_path, "bert", task="question_answering", data=data, model={"overrides": overrides}, steps=100
    )
    fivefold.train(run | {"batch": {"global_size": 24}, "optimizer": {"lr": 5e-3}})
    result = fivefold.evaluate(run)
    assert (result.exact_match, result.f1) == (100, 100) and result.answers["q2"] == "Émile's cat"
    parallel_result = fivefold.evaluate(run | {"parallel": {"dp": 2, "cp": 2}})
    assert (parallel_result.answers, parallel_result.tokens) == (result.answers, result.tokens)
    assert parallel_result.loss == pytest.approx(result.loss, rel=1e-4)
    convert(run["output"], str(tmp_path / "hf"), "hf")
    _, loading_info = transformers.AutoModelForQuestionAnswering.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(loading_info.values())


def test_pretrained_model_spans_match_exhaustive_search(shared, tmp_path):
    dataset_json = json.loads((shared / "data/squad_dev-v1.1.json").read_text())
    dataset_json["data"] = [
        {
            "paragraphs": [
                {"context": p["context"], "qas": p["qas"][:2]} for p in dataset_json["data"][3]["paragraphs"][:3]
            ]
        }
    ]
    source = write_json(tmp_path / "a.json", dataset_json)
    run = {"task": "question_answering", "model": {"source": DISTILLED}, "data": {"validation": source, "seq_len": 512}}
    result = fivefold.evaluate(run | {"precision": "fp32", "compile": False})
    tokenizer, model = (
        auto_class.from_pretrained(DISTILLED)
        for auto_class in (transformers.AutoTokenizer, transformers.AutoModelForQuestionAnswering)
    )
    for question in read_questions(source):
        encoded = tokenizer(question.text, question.context)
        with torch.no_grad():
            start_logits, end_logits = (
                logits[0].tolist() for logits in model(torch.tensor([encoded.input_ids])).values()
            )
        context_indices = np.flatnonzero(np.array(encoded.sequence_ids()) == 1).tolist()
        _, start_index, end_index = max(
            (start_logits[i] + end_logits[j], i, j) for i in context_indices for j in context_indices if 0 <= j - i < 30
        )
        assert (
            result.answers[question.id]
            == question.context[encoded.token_to_chars(start_index).start : encoded.token_to_chars(end_index).end]
        )
    with pytest.raises(fivefold.UserError, match="no weight named qa_outputs"):
        fivefold.evaluate(run | {"model": {"source": BERT}})
