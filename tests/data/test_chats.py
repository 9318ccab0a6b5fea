"""Chat data: row formats, loss masks, truncation and packing."""

import json
import random

import numpy as np
import pytest
from chat_rows import LOOP, chat, marked, parquet, table

from fivefold.data import packing
from fivefold.utils.errors import UserError

TURNS = chat("Où?\n\nContext", "Ici; 日本", system="Be brief")
ALPACA = {"Instruction": "Où?", "Input": "Context", "Output": "Ici; 日本", "System": "Be brief", "text": "unused"}
SHAREGPT = [
    {"from": speaker, "value": m["content"]} for speaker, m in zip(("system", "human", "gpt"), TURNS, strict=True)
]
CONTENT_PART_MESSAGES = [
    {"Role": m["role"].upper(), "Content": [{"type": "text", "text": m["content"]}]} for m in TURNS
]
EQUIVALENT_FILES = {
    "messages.jsonl": [{"messages": []}, {"messages": TURNS, "prompt": "unused"}],
    "sharegpt.json": json.dumps([{"conversations": SHAREGPT}], indent=1),
    "parts.jsonl": [{"Messages": CONTENT_PART_MESSAGES}],
    "system.jsonl": [{"system": "Be brief", "messages": TURNS[1:]}],
    "lists.jsonl": [{"prompt": TURNS[:2], "completion": TURNS[2:]}],
    "alpaca.jsonl": [ALPACA],
    "dolly.jsonl": [{"instruction": "Où?", "context": "Context", "response": "Ici; 日本", "system": "Be brief"}],
    "alpaca.csv": "\ufeff" + table([ALPACA], delimiter=";"),
    "json cells.csv": table([{"messages": json.dumps(TURNS)}]),
    "pandas.csv": table([{"id": 1, "messages": repr(TURNS)}]),
    "nulls.parquet": parquet([{"messages": [TURNS[0] | {"name": None, "tool_calls": None}, *TURNS[1:]]}]),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_row_formats_give_the_same_chat(data, name):
    expected = "System: Be brief\n\nUser: Où?\n\nContext\n\nAssistant:« Ici; 日本$»\n\n"
    assert marked(data, data.write_file(name, EQUIVALENT_FILES[name])) == [expected]


def test_loss_mask_of_each_row_format(data):
    turns = chat("a", "b", "c", "d")
    rows = [
        {"prompt": "1 + 1 =", "completion": " 2"},
        {"text": "all"},
        {"input_ids": [97, 98, 99], "labels": [-100, -100, 99]},
        {"question": "2 + 2?", "answer": 4},
        {"prompt": turns[:3], "completion": "d"},
        {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]},
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
    ]
    second_answer_scored = "User: a\n\nAssistant: b$\n\nUser: c\n\nAssistant:« d$»\n\n"
    both_answers_scored = second_answer_scored.replace(" b$", "« b$»")
    expected = [
        "1 + 1 =« 2$»",
        "a«ll$»",
        "ab«c»",
        "User: 2 + 2?\n\nAssistant:« 4$»\n\n",
        second_answer_scored,
        second_answer_scored,
        both_answers_scored,
    ]
    assert marked(data, data.write_file("a.jsonl", rows)) == expected
    assert marked(data, data.write_file("b.jsonl", [{"Dialog": turns}]), text_column="dialog") == [both_answers_scored]


def test_causal_lm_scores_all_chat_tokens(data):
    path = data.write_file("a.jsonl", [{"text": "one"}, {"messages": chat("a", "b")}, {"text": "two"}])
    assert marked(data, path, task="causal_lm") == ["o«ne»", "U«ser: a\n\nAssistant: b$\n\n»", "t«wo»"]
    with pytest.raises(UserError, match="or task to sft"):
        data.open_train(data.write_file("b.jsonl", [{"prompt": "a", "completion": "b"}]))


BODY = "{{ m.content | trim }}{{ eos_token }} "
DEFAULT_EXPECTED = "[u]b$ [a]«b$» [u]c$ [a]«c$» "
TEMPLATES = {
    "usual": (LOOP.replace("BODY", BODY), DEFAULT_EXPECTED),
    "always prompts": (LOOP.replace("BODY", BODY).replace(" if add_generation_prompt", ""), DEFAULT_EXPECTED + "[a]"),
    "ends the chat": (
        LOOP.replace("BODY", BODY) + "{{ eos_token if not add_generation_prompt }}",
        DEFAULT_EXPECTED + "$",
    ),
    "prompts a thought": (LOOP.replace("BODY", BODY).replace("'[a]'", "'[a](think)'"), DEFAULT_EXPECTED),
    "last turn thinks": (
        LOOP.replace("BODY", "{{ '()' if loop.last and m.role == 'assistant' }}" + BODY),
        DEFAULT_EXPECTED.replace("«c", "«()c"),
    ),
    "last turn ends otherwise": (
        LOOP.replace("BODY", "{{ m.content | trim }}{{ '.' if loop.last and m.role == 'assistant' }}{{ eos_token }} "),
        DEFAULT_EXPECTED.replace("«c", "«c."),
    ),
    "no header": (
        "{% for m in messages %}{{ '<' + m.content + '>' if m.role == 'user' else m.content + eos_token }}{% endfor %}",
        "<b>« b $»<c>«c$»",
    ),
    "tagged": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{%- generation %}>{{ m.content }}{% endgeneration %}.{% endif %}{% endfor %}",
        "b«> b ».c«>c».",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_assistant_spans_are_located_in_each_template_style(data, name):
    """Assistant messages repeat the user messages, so a substring search would locate the wrong spans."""
    template, expected = TEMPLATES[name]
    path = data.write_file("a.jsonl", [{"messages": chat("b", " b ", "c", "c")}])
    assert marked(data, path, chat_template=data.write_file("t.jinja", "\ufeff" + template)) == [expected]


def test_tool_calls(data):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "<é>"}'}}]}
    messages = [*chat("a"), call, {"role": "tool", "content": "5"}, {"role": "assistant", "content": "b"}]
    path = data.write_file("a.jsonl", [{"messages": messages, "tools": [{"name": "f"}]}])
    body = "{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}" + BODY
    template = data.write_file("t.jinja", "{{ tools[0].name if tools }}" + LOOP.replace("BODY", body))
    assert marked(data, path, chat_template=template) == ['f[u]a$ [a]«{"x": "<é>"}$» [t]5$ [a]«b$» ']
    with pytest.raises(UserError, match="line 1: the chat template would leave out 'tools'"):
        marked(data, path)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "fails: access to attribute '__class__'"),
        ("{{ strftime_now.__globals__.os }}", "fails: access to attribute '__globals__'"),
        ("{{ messages.clear() }}", "fails: access to attribute 'clear'"),
        ("{{ dict.clear(messages[0]) }}", "fails: .* has no attribute 'clear'"),
        ("{% include 'a.jsonl' %}", "fails: no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1: the chat template fails: Roles must alternate"),
        ("\n{% for %}", "cannot be read, at line 2"),
        (LOOP.replace("BODY", "{{ m.text }}{{ eos_token }}"), "cannot tell where the chat template puts message 2"),
        ("{{ messages[0].content }}", "cannot tell where the chat template puts message 2"),
    ],
)
def test_invalid_template_is_rejected(data, template, message):
    with pytest.raises(UserError, match=message):
        marked(
            data,
            data.write_file("a.jsonl", [{"messages": chat("a", "b")}]),
            chat_template=data.write_file("t.j2", template),
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": "hello"}, "line 1: 'messages' must be a list"),
        ({"messages": ["hello"]}, "line 1: expected a message"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "line 1: a message's role is 'robot'"),
        ({"messages": [{"role": "user", "body": "a"}]}, "line 1: a message has no 'content'; found role, body"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "line 1: 'content' must be text"),
        ({"ask": "a", "reply": "b"}, "line 1: no column is called 'messages', 'prompt' and 'completion'"),
        ({"messages": chat("a")}, "no token is scored: 1 of 1 rows were dropped, since they have no answer"),
    ],
)
def test_invalid_row_is_rejected(data, row, message):
    with pytest.raises(UserError, match=message):
        marked(data, data.write_file("a.jsonl", [row]))


def test_truncation_is_reported_also_from_the_cache(data):
    pairs = [("ab", "cd"), ("ab", "cdefghijkl"), ("abcdefgh", "i"), ("ab", ""), ("a", "bcdefghi")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    for name in ("a.jsonl", "moved.jsonl"):
        path = data.write_file(name, rows)
        assert marked(data, path, seq_len=8) == ["ab«cd$»", "ab«cdefgh»", "a«bcdefgh»"]
        assert [note.replace(path, "F") for note in data.open_train(path, task="sft", seq_len=8).notes] == [
            "F: 2 of 5 rows were truncated to data.seq_len (8), which cost 7 scored tokens; the longest has 13 tokens. "
            "The first is at F, line 2.",
            "F: 1 of 5 rows were dropped, since truncating them to data.seq_len (8) leaves no scored token. "
            "The first is at F, line 3.",
            "F: 1 of 5 rows were dropped, since they have no answer to score. The first is at F, line 4.",
        ]
    assert not data.open_train(data.write_file("b.jsonl", rows[:3]), task="sft", seq_len=13).notes


@pytest.mark.parametrize("shuffle", [False, True])
def test_packed_epoch_contains_each_chat_once_and_unsplit(data, shuffle):
    rng = random.Random(0)
    path = data.write_file("a.jsonl", [{"prompt": f"{n}:", "completion": "x" * rng.randint(1, 40)} for n in range(300)])

    def split_documents(rows):
        non_padding_mask = np.arange(64) < rows.lengths[:, None]
        assert (rows.positions[:, 0] == 0).all() and (rows.targets[~non_padding_mask] < 0).all()
        token_records = np.stack(
            [rows.input_ids[non_padding_mask], rows.targets[non_padding_mask], rows.positions[non_padding_mask]], 1
        )
        return [document.tolist() for document in np.split(token_records, np.flatnonzero(token_records[:, 2] == 0)[1:])]

    expected = split_documents(data.open_validation(path, task="sft", packing=False).read_rows(range(300)))
    dataset = data.open_train(path, task="sft", shuffle=shuffle)
    pack_count = len(dataset.corpora[0])
    for epoch in range(2):
        actual = split_documents(dataset.read_rows(range(epoch * pack_count, (epoch + 1) * pack_count)))
        assert sorted(actual) == sorted(expected) and (actual == expected) != shuffle
    assert split_documents(dataset.read_rows([3])) == [expected[row] for row in dataset.get_provenance(3)[1]]
    assert sum(map(len, expected)) / (64 * pack_count) > (0.93 if shuffle else 0.7)


@pytest.mark.parametrize("seed", range(20))
def test_best_fit_matches_the_reference_algorithm(seed):
    lengths, pack_lengths = np.random.default_rng(seed).integers(1, 2 + seed, 200), []
    for length, pack_index in zip(lengths, packing.pack_best_fit(lengths, 20), strict=True):
        best_fit_length = max((n for n in pack_lengths if n + length <= 20), default=0)
        pack_lengths += [0] * int(pack_index == len(pack_lengths))
        assert pack_lengths[pack_index] == best_fit_length
        pack_lengths[pack_index] += length
