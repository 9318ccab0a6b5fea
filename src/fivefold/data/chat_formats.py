"""Converts the common chat row formats (`messages`, ShareGPT, prompt and completion, Alpaca) to `Chat`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fivefold.data.chat_messages import Message, parse_list, parse_literal, parse_message, parse_text
from fivefold.utils.errors import UserError

CHAT_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "input"),
    "answer": ("completion", "output", "response", "answer"),
    "question": ("question",),
    "input": ("input",),
    "context": ("context",),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "reasoning": ("reasoning_content", "reasoning"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "variables": ("chat_template_kwargs",),
}
_PROMPT_ADDITIONS = ("question", "input", "context")
_PAIR_ROLES = ("prompt", "answer", "history", *_PROMPT_ADDITIONS)


class Chat(NamedTuple):
    messages: list[Message]
    loss_mask: list[bool]
    """Whether each message is scored."""
    variables: dict[str, Any]
    """For the template: `tools`, `documents` and the row's `chat_template_kwargs`."""
    is_prompt_completion: bool = False
    """A prompt and its completion, which are joined as they are, with no template."""
    excludes_answer: bool = False
    """Whether a message is excluded from the loss, by a flag such as `weight: 0`."""


def find_chat_columns(find_column: Callable[[str], str | None], allows_pairs: bool) -> dict[str, str]:
    """Map each role to its column name in the file. `allows_pairs` also accepts a prompt and an answer column."""
    columns = {}
    for role, names in CHAT_COLUMNS.items():
        if name := next(filter(None, map(find_column, names)), None):
            columns[role] = name
    if "messages" in columns:
        return {role: name for role, name in columns.items() if role not in _PAIR_ROLES}
    if not (allows_pairs and "prompt" in columns and "answer" in columns):
        return {}
    return {role: name for role, name in columns.items() if role == "prompt" or name != columns["prompt"]}


class _Row:
    def __init__(self, location: object, cells: Mapping[str, Any], columns: Mapping[str, str]) -> None:
        self.location = location
        self.columns = columns
        self._cells = cells

    def get_cell(self, role: str) -> Any:
        return self._cells[self.columns[role]] if role in self.columns else None

    def get_text(self, role: str) -> str:
        return parse_text(self.location, self.columns.get(role, role), self.get_cell(role))

    def get_list(self, role: str) -> list[Any]:
        return parse_list(self.location, self.columns.get(role, role), self.get_cell(role))

    def get_messages(self, role: str) -> list[Any] | None:
        """None if the cell holds text. In a table, a list of messages is written as text too."""
        value = parse_literal(self.get_cell(role))
        if isinstance(self.get_cell(role), list):
            return value
        if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
            return value
        return None


def read_chat(location: object, cells: Mapping[str, Any], columns: Mapping[str, str]) -> Chat | None:
    """None for a row that is empty."""
    row = _Row(location, cells, columns)
    context, turns = _read_turns(row)
    parsed = [parse_message(location, message) for message in context + turns]
    if not parsed:
        return None
    messages = [message for message, _ in parsed]
    if reasoning := row.get_text("reasoning").strip():
        _add_reasoning(row, messages, reasoning)
    loss_mask = [
        index >= len(context) and is_included and _is_answer(message)
        for index, (message, is_included) in enumerate(parsed)
    ]
    if system := row.get_text("system"):
        if messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, _make_message("system", system))
            loss_mask.insert(0, False)
        elif messages[0]["content"].strip() != system.strip():
            raise UserError(f"{location}: '{columns['system']}' differs from the chat's own system message")

    variables = _read_variables(row)
    names = [columns.get(role, "").strip().casefold() for role in ("prompt", "answer")]
    is_pair = names == ["prompt", "completion"] and not context and len(messages) == 2
    is_plain = is_pair and not variables and not reasoning
    excludes_answer = not all(is_included for _, is_included in parsed)
    return Chat(messages, loss_mask, variables, is_plain, excludes_answer)


def _read_turns(row: _Row) -> tuple[list[Any], list[Any]]:
    """The messages that are only context, and those whose answers are scored."""
    if "messages" in row.columns:
        return [], row.get_list("messages")
    prompt_messages = row.get_messages("prompt")
    answer_messages = row.get_messages("answer")
    answers = [_make_message("assistant", row.get_text("answer"))] if answer_messages is None else answer_messages
    if prompt_messages is not None:
        if role := next((role for role in (*_PROMPT_ADDITIONS, "history") if row.get_cell(role)), None):
            raise UserError(f"{row.location}: '{row.columns[role]}' cannot go with a prompt that is a list of messages")
        return prompt_messages, answers

    turns = []
    for pair in row.get_list("history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise UserError(f"{row.location}: 'history' must hold pairs of a prompt and its answer, not {pair!r:.40}")
        turns += [_make_message("user", pair[0]), _make_message("assistant", pair[1])]
    prompt_text = row.get_text("prompt")
    question = row.get_text("question")
    if question.strip() in prompt_text:  # the prompt was formatted from it
        question = ""
    prompt = "\n\n".join(filter(None, [prompt_text, question, row.get_text("input"), row.get_text("context")]))
    if answer_messages is not None:
        return [*turns, _make_message("user", prompt)], answers
    if prompt or row.get_text("answer"):
        turns += [_make_message("user", prompt), *answers]
    return [], turns


def _add_reasoning(row: _Row, messages: list[Message], reasoning: str) -> None:
    """The column belongs to the last answer, which in many data sets holds a copy already."""
    answer = next((message for message in reversed(messages) if message["role"] == "assistant"), None)
    if answer is None or reasoning in answer["content"] or reasoning in answer.get("reasoning_content", ""):
        return
    if "reasoning_content" in answer or "</think>" in answer["content"]:
        raise UserError(f"{row.location}: '{row.columns['reasoning']}' differs from the last answer's own reasoning")
    answer["reasoning_content"] = reasoning


def _read_variables(row: _Row) -> dict[str, Any]:
    template_kwargs = parse_literal(row.get_cell("variables")) or {}
    if not isinstance(template_kwargs, dict):
        raise UserError(f"{row.location}: 'chat_template_kwargs' must be an object, not {template_kwargs!r:.40}")
    variables = {name: value for name, value in template_kwargs.items() if value is not None}
    if tools := [parse_literal(tool) for tool in row.get_list("tools")]:
        is_legacy = row.columns["tools"].strip().casefold() == "functions"
        variables["tools"] = [{"type": "function", "function": tool} for tool in tools] if is_legacy else tools
    if documents := row.get_list("documents"):
        variables["documents"] = documents
    return variables


def _is_answer(message: Message) -> bool:
    has_calls_or_reasoning = "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and (has_calls_or_reasoning or bool(message["content"].strip()))


def _make_message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}
