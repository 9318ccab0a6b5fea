"""Seeded fuzzing of the readers: all serializations give the same rows, and invalid rows raise only UserError."""

import copy
import csv
import io
import json
import random
from contextlib import suppress

import pytest

from fivefold.data.squad import read_questions
from fivefold.utils.errors import UserError

TEXT_FRAGMENTS = [
    "a",
    "Zoë",
    "e\u0301",
    "日本語",
    "مرحبا",
    "🙂",
    " ",
    "\u00a0",
    "\u2028",
    "\n",
    "\t",
    *",;|\"'\\[{",
    "text",
]
INVALID_VALUES = [
    None,
    True,
    -1,
    2.5,
    2**70,
    "",
    " ",
    "[",
    "[1]",
    "user",
    [],
    [[]],
    [None],
    [{}],
    ["a", 1],
    {},
    {"text": 1},
]
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "b", "weight": 1},
]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
QUESTION = {"id": "1", "question": "Who?", "answers": [{"text": "cat", "answer_start": 2}], "is_impossible": False}
ROWS = {
    "causal_lm": [{"text": "ab"}, {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]}],
    "sft": [
        {"messages": TURNS, "system": "s"},
        {"messages": [TURNS[0], CALL], "tools": [{"name": "f"}]},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"prompt": "a", "completion": "b"},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    ],
    "squad": [
        {"data": [{"paragraphs": [{"context": "A cat", "qas": [QUESTION]}]}]},
        QUESTION | {"context": "A cat", "answers": {"text": ["cat"], "answer_start": [2]}},
    ],
}


def serialize_rows(rows, rng):
    """Return (file name, content) for `rows`, with a random format, column case, line ending and BOM."""
    format_column_name = rng.choice([str, str.upper, str.title, " {} ".format])
    column_names = rng.sample([*rows[0], "id"], len(rows[0]) + 1)
    rows = [{format_column_name(name): row.get(name, 7) for name in column_names} for row in rows]
    file_format, ascii_only = rng.choice(["jsonl", "json", "csv"]), rng.random() < 0.5
    if file_format == "csv":
        buffer, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(buffer, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
        writer.writerows([rows[0], *(line for row in rows for line in [row.values(), *[[]] * rng.randrange(2)])])
        text = buffer.getvalue()
    elif file_format == "json":
        text = json.dumps(rows, ensure_ascii=ascii_only, indent=rng.choice([None, 2]))
    else:
        text = rng.choice(["\n", "\n\n", "\n \n"]).join(json.dumps(row, ensure_ascii=ascii_only) for row in rows)
    text = rng.choice(["", "\ufeff"]) + rng.choice(["", "\n"]) + text + rng.choice(["", "\n\n"])
    return f"mes données {rng.choice(['.' + file_format, '.' + file_format.upper()])}", text.replace(
        "\n", rng.choice(["\n", "\r\n"])
    )


@pytest.mark.parametrize("columns", [["text"], ["prompt", "completion"]])
def test_random_serializations_give_the_same_text(data, columns):
    for seed in range(60):
        rng = random.Random(seed)
        rows = [{name: "".join(rng.choices(TEXT_FRAGMENTS, k=6)) + "." for name in columns} for _ in range(3)]
        actual = data.read_texts(
            data.write_file(*serialize_rows(rows, rng)), task="sft" if len(columns) > 1 else "causal_lm", seq_len=256
        )
        assert actual == ["".join(row.values()) for row in rows], seed


def iterate_container_keys(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iterate_container_keys(value[key])


@pytest.mark.parametrize("task", ROWS)
def test_invalid_value_raises_only_user_error(data, task):
    rng = random.Random(0)
    for _ in range(300):
        rows = [copy.deepcopy(rng.choice(ROWS[task]))]
        container, key = rng.choice(list(iterate_container_keys(rows)))
        container[key] = rng.choice(INVALID_VALUES)
        if rng.random() < 0.1:
            del container[key]
        with suppress(UserError):
            path = data.write_file("a.jsonl", rows)
            read_questions(path) if task == "squad" else data.read_token_stream(path, task=task)
