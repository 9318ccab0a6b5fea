"""Every chat template in TRL's wheel, with plain, reasoning and tool chats."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from fivefold.data.chat_formats import read_chat
from fivefold.data.chat_samples import ChatRenderer
from fivefold.utils.errors import UserError

TRL = importlib.util.find_spec("trl")
PATHS = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
pytestmark = pytest.mark.skipif(not TRL, reason="needs trl")
SPECIAL_TOKEN = r"<\|?[\w/｜▁:|]+\|?>|\[/?[A-Z_]+\]"  # noqa: RUF001 (DeepSeek's bars are full-width)
NAMED_TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Name"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_time", "description": "TOOLDOC", "parameters": PARAMETERS}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "get_time", "arguments": {"city": "ARGUMENT1"}}}


def make_turns(first_answer, second_answer):
    return [
        {"role": "user", "content": "USER1 asks?"},
        {"role": "assistant"} | first_answer,
        {"role": "user", "content": "USER2 asks?"},
        {"role": "assistant"} | second_answer,
    ]


PLAIN = make_turns({"content": "It is ANSWER1"}, {"content": "It is ANSWER2"})
TOOL_TURNS = [
    PLAIN[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "get_time", "tool_call_id": CALL["id"], "content": "RESULT1"},
    *PLAIN[1:],
]
ROWS = {
    "plain": {"messages": PLAIN},
    "system": {"messages": [{"role": "system", "content": "SYSTEM1"}, *PLAIN]},
    "developer": {"messages": [{"role": "developer", "content": "SYSTEM1"}, *PLAIN[:2]]},
    "inline reasoning": {
        "messages": make_turns(*({"content": f"<think>\nREASON{n}\n</think>\n\nIt is ANSWER{n}"} for n in (1, 2)))
    },
    "reasoning key": {
        "messages": make_turns(*({"content": f"It is ANSWER{n}", "reasoning": f"REASON{n}"} for n in (1, 2)))
    },
    "tools": {"messages": TOOL_TURNS, "tools": TOOLS},
}


def render_row(renderer, row):
    return list(renderer.render_samples(read_chat("row", row, {column: column for column in row})))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_answers_and_their_stop_tokens_are_scored_and_nothing_else(path):
    source = path.read_text()
    added_tokens = sorted(set(re.findall(SPECIAL_TOKEN, source)))
    tokenizer = SimpleNamespace(
        special_tokens_map=NAMED_TOKENS, added_tokens=added_tokens, chat_templates={"default": source}
    )
    renderer = ChatRenderer(tokenizer)
    for name, row in ROWS.items():
        try:
            samples = render_row(renderer, row)
        except UserError as error:
            may_be_rejected = name in ("tools", "system", "developer")
            assert may_be_rejected and re.search("leave out '(tool|content)|template fails", str(error)), (name, error)
            continue
        turns = [text[start:end] for text, spans in samples for start, end in spans]
        scored_text = "".join(turns)
        assert not re.search(r"USER\d|SYSTEM\d|RESULT\d|TOOLDOC|TOOL_RESULTS|/tool_response", scored_text), (
            name,
            turns,
        )
        for word in set(re.findall(r"(?:ANSWER|REASON|ARGUMENT)\d", str(row))):
            assert scored_text.count(word) == 1, (name, word, turns)
        for word in set(re.findall(r"(?:USER|SYSTEM|RESULT)\d|TOOLDOC", str(row))):
            assert word in samples[-1].text, (name, word, samples)
        for turn in turns:
            if re.search("ANSWER|ARGUMENT", turn):
                assert re.search(rf"(?:{SPECIAL_TOKEN})\s*$", turn), (name, turn)
                assert not re.match(r"[\w|]*>", turn), (name, turn)
                assert not re.search(r"(</tool_call>|</think>)\s*$", turn), (name, turn)
        if name == "plain" and len(samples) == 1 and not path.stem.startswith(("idefics", "smolvlm", "llava")):
            [expected], _ = render_jinja_template([row["messages"]], chat_template=source, **NAMED_TOKENS)
            without_dates = [
                re.sub(r"[\d-]{10}|\d+ [A-Z][a-z]+ \d{4}", "", text) for text in (samples[0].text, expected)
            ]
            assert re.fullmatch(rf"{re.escape(without_dates[1])}({SPECIAL_TOKEN})?", without_dates[0]), samples[0].text
