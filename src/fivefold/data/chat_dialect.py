"""Detects a chat template's message format and turn delimiters, by rendering short probe chats."""

import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fivefold.data.chat_messages import REASONING_KEYS, Message
from fivefold.data.chat_template import ChatTemplate
from fivefold.utils.errors import UserError

_PROBE_TEXT = "Pq7probe7qP"
_PROBE_ARGUMENT = "Pq7argument7qP"
_FILLER_TEXT = "Pq7other7qP"
_PROBE_FUNCTION = "Pq7function7qP"
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]")
_PROBE_TOOL = {
    "name": _PROBE_TEXT,
    "type": "function",
    "function": {
        "name": _PROBE_TEXT,
        "description": "d",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": []},
    },
}


class _CallStyle(NamedTuple):
    has_ids: bool
    has_null_content: bool
    has_text_arguments: bool


class TurnEnd(NamedTuple):
    text: str
    """The text at which generation stops."""
    is_written: bool
    """False if the template leaves it out after the last turn: it begins the next message, or it is just EOS."""


def _make_message(role: str, content: str = _FILLER_TEXT, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _make_call() -> Message:
    return _make_message(
        "assistant", "", tool_calls=[{"function": {"name": _PROBE_FUNCTION, "arguments": {"x": _PROBE_ARGUMENT}}}]
    )


class ChatDialect:
    """For one template and one set of its variables, since those may change a header."""

    def __init__(self, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self.template = template
        self._variables = variables
        self._headers: dict[str, str | None] = {}
        self._turn_ends: dict[tuple[bool, str | None], TurnEnd] = {}

    def adapt_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Writes roles, reasoning and tool calls in the form that the template reads."""
        adapted = [self._adapt_text(message) for message in messages]
        if any("tool_calls" in message for message in messages):
            adapted = self._adapt_calls(adapted, self._call_style)
        return adapted

    def render(self, messages: list[Message], variables: dict[str, Any], adds_prompt: bool) -> str:
        if self._needs_content_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return self.template.render(messages, variables, adds_prompt)

    def _render_probe(self, messages: list[Message], adds_prompt: bool = False, **variables: Any) -> str:
        """Return an empty string if the template raises an error."""
        try:
            return self.template.remove_generation_tags(self.render(messages, self._variables | variables, adds_prompt))
        except UserError:
            return ""

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether `content` must be a list of typed parts, as in some multimodal models' templates."""

        def is_rendered(content: Any) -> bool:
            messages = [{"role": role, "content": content} for role in ("user", "assistant")]
            try:
                return self.template.render(messages, self._variables, False).count(_PROBE_TEXT) == 2
            except UserError:
                return False

        return not is_rendered(_PROBE_TEXT) and is_rendered([{"type": "text", "text": _PROBE_TEXT}])

    @cached_property
    def reads_tools(self) -> bool:
        messages = [_make_message("user")]
        return self._render_probe(messages, True, tools=[_PROBE_TOOL]) not in ("", self._render_probe(messages, True))

    @cached_property
    def reads_call_names(self) -> bool:
        """A template for a model with one tool may write only the arguments."""
        return _PROBE_FUNCTION in self._render_probe(self.adapt_messages([_make_message("user"), _make_call()]))

    @cached_property
    def reasoning_key(self) -> str | None:
        for key in REASONING_KEYS:
            if _PROBE_TEXT in self._render_probe(
                [_make_message("user"), _make_message("assistant", **{key: _PROBE_TEXT})]
            ):
                return key
        return None

    @cached_property
    def _reads_developer_role(self) -> bool:
        """Many templates print any role's name, whether or not the model has seen it."""
        text = self._render_probe([_make_message("developer", _PROBE_TEXT), _make_message("user")], True)
        return "developer" in self.template.source and _PROBE_TEXT in text

    def _adapt_text(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._reads_developer_role:
            return message | {"role": "system"}
        if "reasoning_content" not in message:
            return message
        adapted = dict(message)
        reasoning = adapted.pop("reasoning_content")
        if self.reasoning_key:
            return adapted | {self.reasoning_key: reasoning}
        return adapted | {"content": join_reasoning(reasoning, message["content"])}

    @cached_property
    def _call_style(self) -> _CallStyle:
        for flags in itertools.product([False, True], repeat=3):
            style = _CallStyle(*flags)
            if _PROBE_ARGUMENT in self._render_probe(self._adapt_calls([_make_message("user"), _make_call()], style)):
                return style
        raise UserError("the chat template would leave out 'tool_calls'. Set data.chat_template to one that has it")

    @staticmethod
    def _adapt_calls(messages: list[Message], style: _CallStyle) -> list[Message]:
        adapted = []
        unanswered_calls: list[dict[str, Any]] = []
        call_indices = itertools.count()
        for message in messages:
            if "tool_calls" in message:
                calls = [_adapt_call(call, style, next(call_indices)) for call in message["tool_calls"]]
                content = None if style.has_null_content and not message["content"] else message["content"]
                message = message | {"tool_calls": calls, "content": content}
                unanswered_calls = calls[::-1]
            elif message["role"] == "tool" and unanswered_calls and style.has_ids:
                message = {"tool_call_id": unanswered_calls.pop()["id"]} | message
            adapted.append(message)
        return adapted

    def get_header(self, previous_role: str) -> str | None:
        """Return the text between a prompt's last message, of `previous_role`, and the start of the answer."""
        if previous_role not in self._headers:
            text = self._render_probe(self._make_probe_ending_in(previous_role), True)
            self._headers[previous_role] = text.rpartition(_PROBE_TEXT)[2] if _PROBE_TEXT in text else None
        return self._headers[previous_role]

    def _make_probe_ending_in(self, role: str) -> list[Message]:
        preceding_messages = [_make_message("user")] if role == "assistant" else []
        if role in ("tool", "ipython"):
            preceding_messages = [_make_message("user"), _make_call()]
        try:
            return self.adapt_messages([*preceding_messages, _make_message(role, _PROBE_TEXT)])
        except UserError:  # the template supports tool results, but expects the calls as text
            return [_make_message("user"), _make_message("assistant"), _make_message(role, _PROBE_TEXT)]

    def get_turn_end(self, has_calls: bool, next_role: str | None) -> TurnEnd:
        """Return the end of an answer that precedes a message of `next_role`, or that ends the chat if it is None."""
        if (has_calls, next_role) not in self._turn_ends:
            self._turn_ends[has_calls, next_role] = self._find_turn_end(has_calls, next_role)
        return self._turn_ends[has_calls, next_role]

    def _find_turn_end(self, has_calls: bool, next_role: str | None) -> TurnEnd:
        suffix = self._render_answer_suffix(has_calls, None)
        eos = self.template.eos_token
        if not self._render_answer_suffix(False, None).strip():
            # A model with no end-of-turn token, such as GLM, stops by writing the first token of the next message.
            following_text = self._render_answer_suffix(has_calls, next_role or ("tool" if has_calls else "user"))
            token = self._match_token(following_text.removeprefix(suffix).lstrip())
            return TurnEnd(token or eos, False)
        final_turn_end = self._find_final_turn_end(suffix, has_calls)
        if next_role is None:
            return TurnEnd(final_turn_end, True)
        inner_suffix = self._render_answer_suffix(has_calls, next_role)
        if final_turn_end in inner_suffix or not inner_suffix:
            return TurnEnd(final_turn_end, True)
        tokens = self.find_tokens(inner_suffix)
        if has_calls:
            shared_tokens = [token for token in tokens if token in suffix]
            return TurnEnd(shared_tokens[-1] if shared_tokens else final_turn_end, True)
        return TurnEnd(tokens[0] if tokens else final_turn_end, True)

    def _find_final_turn_end(self, suffix: str, has_calls: bool) -> str:
        eos = self.template.eos_token
        tokens = self.template.find_added_tokens(suffix)
        if has_calls:
            candidates = [self.get_turn_end(False, None).text, self.get_turn_end(False, "user").text]
            candidates += self.find_tokens(suffix)[-1:]
            return next((text for text in candidates if text in suffix), suffix.strip())
        if not tokens:
            return suffix.strip()
        token_with_eos = tokens[0] + eos
        return token_with_eos if token_with_eos in suffix else tokens[0]

    def _render_answer_suffix(self, has_calls: bool, next_role: str | None) -> str:
        """Return the output between the end of an answer's text and the start of the next message's text."""
        messages = [_make_message("user"), _make_call() if has_calls else _make_message("assistant", _PROBE_ARGUMENT)]
        if next_role:
            messages.append(_make_message(next_role, _PROBE_TEXT))
        text = self._render_probe(self.adapt_messages(messages), adds_prompt=next_role not in (None, "assistant"))
        return text.partition(_PROBE_ARGUMENT)[2].partition(_PROBE_TEXT)[0]

    def find_tokens(self, text: str) -> list[str]:
        """Return the special tokens in `text`, or else its tags: the tokenizer may lack another model's tokens."""
        return self.template.find_added_tokens(text) or _TAG.findall(text)

    def _match_token(self, text: str) -> str | None:
        tokens = self.template.find_added_tokens(text)
        if tokens and text.startswith(tokens[0]):
            return tokens[0]
        tag = _TAG.match(text)
        return tag[0] if tag else None


def join_reasoning(reasoning: str, answer: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{answer}"


def _adapt_call(call: dict[str, Any], style: _CallStyle, index: int) -> dict[str, Any]:
    function = call["function"]
    if style.has_text_arguments and not isinstance(function["arguments"], str):
        call = call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
    return {"id": f"call{index:05d}", "type": "function"} | call if style.has_ids else call
