"""Each field of a row is either applied or rejected with an error that names it."""

import json

import pytest
from chat_rows import LOOP, chat, marked, parquet, table

from fivefold.data import chat_template
from fivefold.utils.errors import UserError

CHATML = (
    "{{ 'Tools: ' ~ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
REASONING_TURNS = chat("q1", "<think>r1</think>a1", "q2", "<think>r2</think>a2")


def mark_rows(data, rows, template=CHATML, name="a.jsonl", **settings):
    return marked(data, data.write_file(name, rows), chat_template=data.write_file("t.jinja", template), **settings)


def test_system_prompt_rendered_only_in_the_prompt_is_preserved_and_not_scored(data):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}<Q>{{ messages[0].content ~ ' ' if loop.last }}"
        "{{ m.content }}</Q>{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ).replace("messages[1:]", "messages if m.role != 'system'")
    rows = [{"messages": chat("q1", "a1", "q2", "a2", system="S")}]
    assert mark_rows(data, rows, template) == ["<Q>S q1</Q>«a1$»", "<Q>q1</Q>a1$<Q>S q2</Q>«a2$»"]


@pytest.mark.parametrize("keeps_last", [False, True])
def test_reasoning_that_the_template_drops_is_scored_in_a_sample_for_each_turn(data, keeps_last):
    content = f"m.content if loop.last and {keeps_last} else m.content.split('</think>') | last"
    template = LOOP.replace("BODY", "{{ " + content + " }}{{ eos_token }}").replace("'[a]'", "'[a]<think>'")
    expected = ["[u]q1$[a]<think>«r1</think>a1$»", "[u]q1$[a]a1$[u]q2$[a]<think>«r2</think>a2$»"]
    assert mark_rows(data, [{"messages": REASONING_TURNS}], template) == expected


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_goes_under_the_templates_key_or_inline(data, key):
    rows = [{"messages": [*chat("q"), {"role": "assistant", "content": "a", key: "r"}]}]
    assert mark_rows(data, rows) == ["<user>q$<assistant>«<think>\nr\n</think>\n\na$»"]
    template = CHATML.replace("{{ m.content }}", "{{ '(' ~ m.thinking ~ ')' if m.thinking }}{{ m.content }}")
    assert mark_rows(data, rows, template) == ["<user>q$<assistant>«(r)a$»"]


def test_a_turn_that_ends_with_the_next_header_scores_that_token(data):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"  # noqa: E501
    expected = "<|user|>q1<|assistant|>«a1<|user|>»q2<|assistant|>«a2<|user|>»"
    assert mark_rows(data, [{"messages": chat("q1", "a1", "q2", "a2")}], template) == [expected]


CALL = {"name": "f", "arguments": {"x": 1}}
TOOL_ROWS = {
    "openai": [{"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "5"}],
    "legacy": [
        {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"x": 1}'}},
        {"role": "function", "name": "f", "content": "5"},
    ],
    "sharegpt": [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "5"}],
    "parts": [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"x": 1}}]},
        {"role": "tool", "content": [{"type": "output_text", "text": "5"}]},
    ],
}


@pytest.mark.parametrize("name", TOOL_ROWS)
def test_every_form_of_a_tool_call_gives_the_same_sample(data, name):
    messages = [{"role": "developer", "content": "D"}, *chat("q"), *TOOL_ROWS[name], *chat("", "a")[1:]]
    expected = f"<system>D$<user>q$<assistant>«{json.dumps(CALL)}$»<tool>5$<assistant>«a$»"
    assert mark_rows(data, [{"messages": messages}]) == [expected]


def test_every_file_format_gives_the_same_tokens(data):
    def make_tool_row(argument):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {argument: "1"}}}]}
        return {"messages": [*chat("q"), call], "tools": [{"name": "f", "parameters": {argument: "text"}}]}

    rows = [make_tool_row("x"), make_tool_row("y"), {"text": "t"}, {"prompt": chat("q"), "completion": "a"}]
    column_names = dict.fromkeys(name for row in rows for name in row)
    cells = [
        {name: json.dumps(v) if isinstance(v := row.get(name), list) else v for name in column_names} for row in rows
    ]
    expected = mark_rows(data, rows)
    assert len(expected) == 4 and "null" not in "".join(expected)
    assert mark_rows(data, parquet([column_names | row for row in rows]), name="a.parquet") == expected
    assert mark_rows(data, table(cells), name="a.csv") == expected


def test_flags_template_variables_and_mask_columns(data):
    turns = chat("q1", "a1", "q2", "a2")
    rows = [
        {"messages": [turns[0], turns[1] | {"train": False}, *turns[2:]], "chat_template_kwargs": {"mood": "!"}},
        {"input_ids": [97, 98, 99, 100], "completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]},
        {"input_ids": [97, 98, 99, 100], "seq_lengths": [2, 2]},
        {"input_ids": [97, 98, 99, 100], "position_ids": [0, 1, 0, 1]},
        {"text": "done<|endoftext|>\n"},
    ]
    expected_chat = "!<user>q1$<assistant>a1$<user>q2$<assistant>«a2$»"
    expected = [expected_chat, "ab«c»d", *["a«b»", "c«d»"] * 2, "d«one$\n»"]
    assert mark_rows(data, rows, "{{ mood }}" + CHATML) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("q", "a"), "chat_template_kwargs": {"effort": 1}}, "would leave out 'effort'"),
        ({"messages": chat("q", "a", system="S"), "system": "T"}, "'system' differs"),
        ({"messages": [chat("q")[0] | {"train": True}]}, "a user message has 'train: true'"),
        ({"messages": [chat("q")[0] | {"train_detail": [{}]}]}, "'train_detail' is not supported"),
        ({"messages": [*chat("q", "a"), *chat("q", "a", system="S")]}, "leave out 'content' of message 3.*system"),
        ({"input_ids": [1, 2], "completion_mask": [0, 2]}, "'completion_mask' must hold only 0 and 1"),
        ({"input_ids": [1, 2], "seq_lengths": [3]}, "'seq_lengths' must"),
    ],
)
def test_unsupported_field_is_rejected_by_name(data, row, message):
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(UserError, match=message):
        mark_rows(data, [row], template)


@pytest.mark.parametrize("answer", ["a", "<think>r</think>a"])
def test_rendered_message_count_is_linear_in_chat_length(data, monkeypatch, answer):
    template = LOOP.replace(
        "BODY", "{{ m.content if loop.last else m.content.split('</think>') | last }}{{ eos_token }}"
    )
    render = chat_template.ChatTemplate.render
    message_counts = []
    monkeypatch.setattr(
        chat_template.ChatTemplate, "render", lambda s, m, *a: message_counts.append(len(m)) or render(s, m, *a)
    )
    mark_rows(data, [{"messages": chat(*["q", answer] * 2000)}], template)
    assert sum(message_counts) < 3 * 4000
