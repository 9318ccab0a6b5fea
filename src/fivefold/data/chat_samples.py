"""A chat as training samples: texts, each with the spans to score.

A chat is normally one sample, the text that `apply_chat_template` gives. Some templates leave parts out of that, such
as the reasoning of earlier answers. The chat then becomes several samples, each ending in the answers that it scores.
"""

import bisect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fivefold.data.chat_dialect import ChatDialect, join_reasoning
from fivefold.data.chat_formats import Chat
from fivefold.data.chat_layout import CharacterSpan, ChatLayout, locate_messages, split_inline_reasoning
from fivefold.data.chat_messages import Message
from fivefold.data.chat_template import PLAIN_TEMPLATE, ChatTemplate
from fivefold.data.tokenizer import Tokenizer
from fivefold.utils.errors import UserError

_THINK_END_PLACEHOLDER = "\ufdd2"  # a Unicode noncharacter, which does not occur in text
_UNCLOSED_TAG = re.compile(r"<[^<>\s]*\Z")
_MAX_DIALECT_COUNT = 256


class ChatSample(NamedTuple):
    text: str
    spans: list[CharacterSpan]


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, sources: Mapping[str, str] | None = None) -> None:
        """`sources` replace the tokenizer's templates, by name."""
        self._tokenizer = tokenizer
        self._sources = sources or tokenizer.chat_templates or {"default": PLAIN_TEMPLATE}
        self._templates: dict[str, ChatTemplate] = {}
        self._dialects: dict[tuple[str, str], ChatDialect] = {}
        self.stop_texts: dict[str, None] = {}
        """An ordered set of the texts that would end each answer rendered so far, as the last turn of a chat."""

    @property
    def is_plain(self) -> bool:
        return self._sources.get("default") == PLAIN_TEMPLATE

    def get_dialect(self, variables: dict[str, Any]) -> ChatDialect:
        name = "tool_use" if "tools" in variables and "tool_use" in self._sources else "default"
        if name not in self._sources:
            names = ", ".join(self._sources)
            raise UserError(f"none of the chat templates ({names}) is named default. Set data.chat_template")
        if name not in self._templates:
            self._templates[name] = ChatTemplate(self._tokenizer, self._sources[name])
        template = self._templates[name]
        options = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        key = (name, json.dumps(options, default=str))
        if key not in self._dialects:
            if len(self._dialects) >= _MAX_DIALECT_COUNT:
                self._dialects.clear()
            self._dialects[key] = ChatDialect(template, options)
        dialect = self._dialects[key]
        for variable in variables:
            if not (dialect.reads_tools if variable == "tools" else variable in template.variable_names):
                raise UserError(
                    f"the chat template would leave out '{variable}'. Set data.chat_template to one that has it"
                )
        return dialect

    def render_samples(self, chat: Chat) -> Iterator[ChatSample]:
        """Yield the samples of `chat`, in the order of their answers."""
        dialect = self.get_dialect(chat.variables)
        messages = dialect.adapt_messages(chat.messages)
        indices = [index for index, is_scored in enumerate(chat.loss_mask) if is_scored]
        for has_calls in {"tool_calls" in messages[index] for index in indices}:
            self.stop_texts[dialect.get_turn_end(has_calls, None).text] = None
        full_rendering = _Rendering(dialect, messages, chat.variables)
        if not indices:
            yield ChatSample(full_rendering.text, [])
        elif sample := full_rendering.make_sample(indices):
            yield sample
        else:
            for group in _group_by_user_turn(messages, indices):
                yield from _split_into_samples(dialect, messages, chat.variables, group)


def _group_by_user_turn(messages: list[Message], indices: list[int]) -> Iterator[list[int]]:
    group = [indices[0]]
    for index in indices[1:]:
        if any(message["role"] == "user" for message in messages[group[-1] : index]):
            yield group
            group = []
        group.append(index)
    yield group


def _split_into_samples(
    dialect: ChatDialect, messages: list[Message], variables: dict[str, Any], indices: list[int]
) -> Iterator[ChatSample]:
    if len(indices) > 1:
        rendering = _Rendering(dialect, messages[: indices[-1] + 1], variables)
        if sample := rendering.make_sample(indices):
            yield sample
            return
    for index in indices:
        yield _make_last_turn_sample(dialect, messages[:index], messages[index], variables)


def _make_last_turn_sample(
    dialect: ChatDialect, context: list[Message], answer: Message, variables: dict[str, Any]
) -> ChatSample:
    index = len(context)
    for answer_variant in _iterate_reasoning_variants(dialect, answer):
        rendering = _Rendering(dialect, [*context, answer_variant], variables)
        if "reasoning" not in rendering.layout.messages[index].missing:
            break
    rendering.text = rendering.text.replace(_THINK_END_PLACEHOLDER * len("</think>"), "</think>")
    if sample := rendering.make_sample([index]):
        return sample
    turn = rendering.find_turn(index)
    if turn is None:
        missing = rendering.layout.messages[index].missing
        if missing and missing != ["content"]:
            raise _make_omission_error(index, answer, missing[-1])
        raise UserError(
            f"cannot tell where the chat template puts message {index + 1}. "
            "Set data.chat_template to a copy with {% generation %} ... {% endgeneration %} round the answers"
        )

    # The template leaves out part of the context once it has been answered, so the answer follows the real prompt.
    prompt = locate_messages(dialect, context, variables, adds_prompt=True)
    if omission := _find_omission(prompt, context):
        raise _make_omission_error(*omission)
    start, end = turn
    header = dialect.get_header(context[-1]["role"]) or ""
    written_header_length = start - rendering.layout.messages[index - 1].end
    text = prompt.text[: len(prompt.text) - max(0, len(header) - written_header_length)]
    return ChatSample(text + rendering.text[start:], [(len(text), len(text) + end - start)])


def _iterate_reasoning_variants(dialect: ChatDialect, answer: Message) -> Iterator[Message]:
    """Yield `answer` unchanged, then with reasoning under the template's key, then inline with `</think>` escaped."""
    yield answer
    key = dialect.reasoning_key
    content = answer["content"] or ""
    inline = split_inline_reasoning(content)
    if inline and key:
        yield answer | {key: inline[0].strip(), "content": inline[1].lstrip()}
    if key in answer:
        content = join_reasoning(answer[key], content)
    elif not content.lstrip().startswith("<think>"):
        content = "<think>\n" + content
    escaped_content = content.replace("</think>", _THINK_END_PLACEHOLDER * len("</think>"))
    yield {name: value for name, value in answer.items() if name != key} | {"content": escaped_content}


def _find_omission(layout: ChatLayout, messages: list[Message]) -> tuple[int, Message, str] | None:
    """Return the first omitted text's message index, message and kind. Omitted reasoning is intended, and ignored."""
    for index, (message, message_layout) in enumerate(zip(messages, layout.messages, strict=False)):
        if missing := [kind for kind in message_layout.missing if kind != "reasoning"]:
            return index, message, missing[0]
    return None


def _make_omission_error(index: int, message: Message, kind: str) -> UserError:
    return UserError(
        f"the chat template would leave out '{kind}' of message {index + 1}, whose role is {message['role']}. "
        "Set data.chat_template to one that has it"
    )


class _Rendering:
    def __init__(self, dialect: ChatDialect, messages: list[Message], variables: dict[str, Any]) -> None:
        self._dialect = dialect
        self._messages = messages
        self.layout = locate_messages(dialect, messages, variables)
        self.text = self.layout.text
        self._context_starts = sorted(
            layout.start
            for message, layout in zip(messages, self.layout.messages, strict=True)
            if message["role"] != "assistant" and layout.spans
        )
        last_message = messages[-1]
        if last_message["role"] == "assistant" and self.layout.messages[-1].spans:
            turn_end = dialect.get_turn_end("tool_calls" in last_message, None)
            if not turn_end.is_written and turn_end.text not in self.text[self.layout.messages[-1].end :]:
                self.text += turn_end.text

    def make_sample(self, indices: list[int]) -> ChatSample | None:
        """Return None unless the answers at `indices`, and all messages before them, are rendered completely."""
        if _find_omission(self.layout, self._messages[: indices[-1]]):
            return None
        spans = []
        for index in indices:
            turn = self.find_turn(index)
            if turn is None:
                return None
            spans += self._apply_generation_tags(index, turn)
        return ChatSample(self.text, spans)

    def find_turn(self, index: int) -> CharacterSpan | None:
        """Return the span from the end of the answer's header through its end-of-turn token."""
        layout = self.layout.messages[index]
        if layout.missing or not layout.spans:
            return None
        start = self._find_start(index)
        end = self._find_end(index)
        if start is None or end is None:
            return None
        return (start, end) if self._get_next_context_start(start) >= end else None

    def _get_next_context_start(self, position: int) -> int:
        index = bisect.bisect_right(self._context_starts, position)
        return self._context_starts[index] if index < len(self._context_starts) else len(self.text)

    def _find_start(self, index: int) -> int | None:
        message_start = self.layout.messages[index].start
        begins_with_call = not self._messages[index]["content"] and "tool_calls" in self._messages[index]
        previous_layout = self.layout.messages[index - 1]
        previous_role = self._messages[index - 1]["role"]
        header = self._dialect.get_header(previous_role) if index else None
        if header is None or not previous_layout.spans or previous_layout.end > message_start:
            return None if begins_with_call else message_start
        position: int | None = previous_layout.end
        if previous_role == "assistant":
            position = self._find_end(index - 1)
            header = header.partition(self._dialect.get_turn_end(False, "assistant").text)[2]
        if position is None:
            return None if begins_with_call else message_start
        start = self._skip_header(header, position, message_start)
        return start if self.text.startswith("<think>", message_start) else min(start, message_start)

    def _skip_header(self, header: str, position: int, limit: int) -> int:
        """Skip the matching prefix of `header`, which may end in generation-only text such as `<think>`."""
        while True:
            common_prefix = _get_common_prefix(header, self.text[position : position + len(header)])
            # The previous message may end unlike the probe's, as with a tool call's id. A special token realigns them.
            tokens = self._dialect.find_tokens(header[len(common_prefix) :])
            offset = self.text.find(tokens[0], position + len(common_prefix), limit) if tokens else -1
            if offset < 0:
                break
            header = header[header.index(tokens[0], len(common_prefix)) :]
            position = offset
        return position + len(_UNCLOSED_TAG.sub("", common_prefix) if common_prefix != header else common_prefix)

    def _find_end(self, index: int) -> int | None:
        message_end = self.layout.messages[index].end
        next_message = self._messages[index + 1] if index + 1 < len(self._messages) else None
        limit = self._get_next_context_start(message_end - 1)
        next_is_answer = bool(
            next_message and next_message["role"] == "assistant" and self.layout.messages[index + 1].spans
        )
        if next_is_answer:
            limit = min(limit, self.layout.messages[index + 1].start)
        turn_end = self._dialect.get_turn_end(
            "tool_calls" in self._messages[index], next_message["role"] if next_message else None
        )
        position = self.text.find(turn_end.text, message_end, limit) if turn_end.text else -1
        if position >= 0:
            return position + len(turn_end.text)
        if not turn_end.text or self.text.endswith(turn_end.text, 0, message_end):
            return message_end
        return limit if next_is_answer else None

    def _apply_generation_tags(self, index: int, turn: CharacterSpan) -> list[CharacterSpan]:
        """Return the answer's `{% generation %}` spans, extended to include its end-of-turn token."""
        tagged_spans = self.layout.generation_spans
        layout = self.layout.messages[index]
        first_index = bisect.bisect_right(tagged_spans, turn[0], key=lambda span: span[1])
        end_index = bisect.bisect_left(tagged_spans, turn[1], key=lambda span: span[0])
        spans = tagged_spans[first_index:end_index]
        if not spans:
            return [turn]
        for start, end in layout.spans:
            if not any(tag_start <= start and end <= tag_end for tag_start, tag_end in spans):
                return [turn]
        adjacent_layouts = self.layout.messages[max(0, index - 1) : index] + self.layout.messages[index + 1 : index + 2]
        if any(spans[0][0] < end and start < spans[-1][1] for other in adjacent_layouts for start, end in other.spans):
            return [turn]
        if self._dialect.template.find_added_tokens(self.text[max(spans[-1][1], layout.end) : turn[1]]):
            return [*spans[:-1], (spans[-1][0], turn[1])]
        return spans


def _get_common_prefix(first: str, second: str) -> str:
    if first == second:
        return first
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return first[:length]
