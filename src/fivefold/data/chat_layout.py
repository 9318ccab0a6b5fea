"""Finds the character spans of each message in a rendered chat.

The chat is rendered twice: as it is, and with markers round every text. If the second without its markers equals the
first, the markers give exact positions, in time linear in the chat's length. A text with no marker was left out.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from fivefold.data.chat_dialect import ChatDialect
from fivefold.data.chat_messages import Message
from fivefold.data.chat_template import GENERATION_END, GENERATION_START
from fivefold.utils.errors import UserError

CharacterSpan = tuple[int, int]

_MARKER = re.compile(rf"Zq9(\d+)([se])9qZ|({GENERATION_START})|{GENERATION_END}")
# Templates test how a text begins and ends, so markers go inside any tags and commands. Failing that, inside words.
_MARGIN_PATTERNS = (
    (re.compile(r"(?:\s|<[^<>\s]{1,40}>){0,20}"), re.compile(r"(?:\s|>[^<>\s]{1,40}<|\w{1,20}/){0,20}")),
    (re.compile(r"\W*\w?"), re.compile(r"\W*\w?")),
)
_THINK_BLOCK = re.compile(r"(\s*<think>|)(.*)(</think>)(.*)", re.DOTALL)


@dataclass
class MessageLayout:
    spans: list[CharacterSpan] = field(default_factory=list)
    """The spans of the message's texts: the reasoning, the content, and each tool call's name."""
    missing: list[str] = field(default_factory=list)
    """The kinds of text that the template omitted."""

    @property
    def start(self) -> int:
        return min(start for start, _ in self.spans)

    @property
    def end(self) -> int:
        return max(end for _, end in self.spans)


@dataclass
class ChatLayout:
    text: str
    messages: list[MessageLayout]
    generation_spans: list[CharacterSpan]
    """The spans inside the template's `{% generation %}` tags."""


@dataclass
class _MarkedText:
    message_index: int
    kind: str
    left_margin: str
    right_margin: str


def split_inline_reasoning(content: str) -> tuple[str, str] | None:
    block = _THINK_BLOCK.fullmatch(content) if "</think>" in content else None
    return block and (block[2], block[4])


def locate_messages(
    dialect: ChatDialect, messages: list[Message], variables: dict[str, Any], adds_prompt: bool = False
) -> ChatLayout:
    text = dialect.template.remove_generation_tags(dialect.render(messages, variables, adds_prompt))
    for margins in _MARGIN_PATTERNS:
        marker = _Marker(dialect, *margins, marks_empty=margins is _MARGIN_PATTERNS[0])
        marked_messages = [marker.mark_message(index, message) for index, message in enumerate(messages)]
        try:
            layout = marker.read_layout(dialect.render(marked_messages, variables, adds_prompt), len(messages))
        except UserError:
            continue
        if layout.text == text:
            return layout
    raise UserError("cannot tell where the chat template puts the messages: its output depends on their exact text")


class _Marker:
    def __init__(self, dialect: ChatDialect, left: re.Pattern[str], right: re.Pattern[str], marks_empty: bool) -> None:
        """`right` matches the reversed text."""
        self._dialect = dialect
        self._left = left
        self._right = right
        self._marks_empty = marks_empty
        self._texts: list[_MarkedText] = []

    def mark_message(self, index: int, message: Message) -> Message:
        marked = dict(message)
        content = message["content"]
        if message["role"] != "assistant":
            if content.strip() or (self._marks_empty and message["role"] not in ("system", "developer")):
                marked["content"] = self._mark_text(index, "content", content)
            return marked
        if len(message) > 2 and (key := self._dialect.reasoning_key) in message:
            marked[key] = self._mark_text(index, "reasoning", message[key])
        if content and "</think>" in content and (block := _THINK_BLOCK.fullmatch(content)):
            reasoning = self._mark_if_not_blank(index, "reasoning", block[2])
            marked["content"] = block[1] + reasoning + block[3] + self._mark_if_not_blank(index, "content", block[4])
        elif content:
            marked["content"] = self._mark_if_not_blank(index, "content", content)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._mark_call(index, call) for call in message["tool_calls"]]
        return marked

    def _mark_call(self, index: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = function["arguments"]
        if not self._dialect.reads_call_names and isinstance(arguments, dict) and arguments:
            (first_key, first_value), *other_arguments = arguments.items()
            marked_arguments = {self._mark_text(index, "tool_calls", first_key): first_value} | dict(other_arguments)
            return call | {"function": function | {"arguments": marked_arguments}}
        return call | {"function": function | {"name": self._mark_text(index, "tool_calls", function["name"])}}

    def _mark_if_not_blank(self, index: int, kind: str, text: str) -> str:
        return self._mark_text(index, kind, text) if text.strip() else text

    def _mark_text(self, index: int, kind: str, text: str) -> str:
        left = self._left.match(text)
        right = self._right.match(text[:-1000:-1])
        assert left and right
        start = left.end()
        end = len(text) - right.end()
        if end < start:
            start = end = min(start, len(text.rstrip()))
        marker_index = len(self._texts)
        self._texts.append(_MarkedText(index, kind, text[:start], text[end:]))
        return f"{text[:start]}Zq9{marker_index}s9qZ{text[start:end]}Zq9{marker_index}e9qZ{text[end:]}"

    def read_layout(self, marked_text: str, message_count: int) -> ChatLayout:
        fragments = []
        length = 0
        consumed = 0
        positions: dict[tuple[int, str], int] = {}
        generation_spans: list[CharacterSpan] = []
        generation_start = 0
        for match in _MARKER.finditer(marked_text):
            fragments.append(marked_text[consumed : match.start()])
            length += len(fragments[-1])
            consumed = match.end()
            if match[1]:
                positions.setdefault((int(match[1]), match[2]), length)
            elif match[3]:
                generation_start = length
            elif generation_spans and generation_spans[-1][1] == generation_start:
                generation_spans[-1] = (generation_spans[-1][0], length)
            else:
                generation_spans.append((generation_start, length))
        text = "".join(fragments) + marked_text[consumed:]

        layouts = [MessageLayout() for _ in range(message_count)]
        for marker_index, marked in enumerate(self._texts):
            start = positions.get((marker_index, "s"))
            end = positions.get((marker_index, "e"))
            if start is None or end is None:
                layouts[marked.message_index].missing.append(marked.kind)
                continue
            # A template may have trimmed the margins.
            left_margins = (marked.left_margin, marked.left_margin.lstrip(), "")
            right_margins = (marked.right_margin, marked.right_margin.rstrip(), "")
            start -= next(len(margin) for margin in left_margins if text.endswith(margin, 0, start))
            end += next(len(margin) for margin in right_margins if text.startswith(margin, end))
            layouts[marked.message_index].spans.append((start, end))
        return ChatLayout(text, layouts, generation_spans)
