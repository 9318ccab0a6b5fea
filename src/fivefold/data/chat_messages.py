"""One message of a chat, from any common data set format, as a role, text, reasoning and tool calls."""

import ast
import json
from typing import Any

from fivefold.utils.errors import UserError

Message = dict[str, Any]
"""`role` and `content` (a string); perhaps `reasoning_content`, `tool_calls`, and keys that only a template reads."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("human", "prompter"), "user")
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "ai", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool")
_KEY_ALIASES = {"from": "role", "value": "content", "text": "content"}
_SCORING_KEYS = ("weight", "train", "training", "loss")
_UNSUPPORTED_KEYS = ("train_detail", "loss_mask", "loss_scale", "audio", "image", "images")
_KNOWN_KEYS = {"role", "content", "tool_calls", "function_call", *_KEY_ALIASES, *_SCORING_KEYS, *REASONING_KEYS}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_REASONING_PART_TYPES = ("thinking", "reasoning")


def parse_message(location: object, value: Any) -> tuple[Message, bool]:
    """Return the message, and False if a flag such as `weight: 0` excludes it from the loss."""
    if not isinstance(value, dict):
        example = '{"role": "user", "content": "..."}'
        raise UserError(f"{location}: expected a message such as {example}, found {value!r:.40}")
    fields = _normalize_keys(value)
    message = {key: item for key, item in fields.items() if item is not None and item != []}
    input_role = str(message.get("role")).strip().casefold()
    if input_role not in _ROLES:
        raise UserError(
            f"{location}: a message's role is {message.get('role')!r:.40}, not system, user, assistant or tool"
        )
    message["role"] = _ROLES[input_role]
    if key := next((key for key in _UNSUPPORTED_KEYS if key in message), None):
        raise UserError(f"{location}: a message's '{key}' is not supported")
    if "content" not in fields and not message.keys() & {"tool_calls", "function_call"}:
        raise UserError(f"{location}: a message has no 'content'; found {', '.join(map(str, value)):.200}")

    calls = parse_list(location, "tool_calls", message.pop("tool_calls", None))
    if "function_call" in message:
        calls = [*calls, message.pop("function_call")]
    if input_role == "function_call":  # ShareGPT writes one call, or a list of them, as JSON text
        parsed = _parse_json(message.pop("content", None))
        calls = [*calls, *(parsed if isinstance(parsed, list) else [parsed])]
    reasonings = [parse_text(location, key, message.pop(key, None)) for key in REASONING_KEYS]
    content = message.get("content") or message.pop("refusal", message.get("content"))
    if isinstance(content, list):
        content, part_reasoning, part_calls = _parse_parts(location, content)
        reasonings.append(part_reasoning)
        calls = [*calls, *part_calls]
    elif isinstance(content, dict) and message["role"] in ("tool", "ipython"):
        content = json.dumps(content, ensure_ascii=False)
    message["content"] = parse_text(location, "content", content)

    distinct_reasonings = {reasoning for reasoning in reasonings if reasoning.strip()}
    if len(distinct_reasonings) > 1:
        raise UserError(f"{location}: a message has different texts under {' and '.join(REASONING_KEYS)}")
    if distinct_reasonings:
        message["reasoning_content"] = distinct_reasonings.pop()
    if calls:
        message["tool_calls"] = [_parse_call(location, call) for call in calls]
    if message["role"] != "assistant" and (extra_keys := message.keys() & {"reasoning_content", "tool_calls"}):
        raise UserError(f"{location}: a {message['role']} message has '{min(extra_keys)}'; only an assistant's may")
    return message, _pop_scoring_flags(location, message)


def _normalize_keys(value: dict[Any, Any]) -> dict[Any, Any]:
    fields = {}
    for key, item in value.items():
        normalized_key = str(key).strip().casefold()
        fields[normalized_key if normalized_key in _KNOWN_KEYS else key] = item
    renamed_fields = {}
    for key, item in fields.items():
        has_standard_key = _KEY_ALIASES.get(key) in fields
        renamed_fields[key if has_standard_key else _KEY_ALIASES.get(key, key)] = item
    return renamed_fields


def _pop_scoring_flags(location: object, message: Message) -> bool:
    flags = {key: message.pop(key) for key in _SCORING_KEYS if key in message}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise UserError(f"{location}: a message's '{key}' must be 0 or 1, or false or true, not {flag!r:.40}")
        if flag and key != "weight" and message["role"] != "assistant":
            raise UserError(f"{location}: a {message['role']} message has '{key}: true', and only answers are scored")
    return all(flags.values()) or message["role"] != "assistant"


def _parse_parts(location: object, parts: list[Any]) -> tuple[str, str, list[Any]]:
    """Typed content parts as text, reasoning and tool calls."""
    texts: list[str] = []
    reasonings: list[str] = []
    calls = []
    for part in parts:
        part_type = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(part)
        elif part_type in _TEXT_PART_TYPES + _REASONING_PART_TYPES:
            keys = [key for key in ("text", part_type, "content", "value") if part.get(key) is not None]
            if not keys:
                raise UserError(f"{location}: a content part of type '{part_type}' has no 'text'")
            destination = texts if part_type in _TEXT_PART_TYPES else reasonings
            destination.append(parse_text(location, keys[0], part[keys[0]]))
        elif part_type == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        else:
            raise UserError(f"{location}: 'content' must be text, and has a part of type {part_type or part!r:.40}")
    return "".join(texts), "".join(reasonings), calls


def _parse_call(location: object, call: Any) -> dict[str, Any]:
    """OpenAI's form, with the arguments as an object, which most templates expect."""
    call = _parse_json(call)
    if isinstance(call, dict) and call.get("function") is None:
        function = {key: item for key, item in call.items() if key not in ("id", "type", "function")}
        call = {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})
    function = call["function"] if isinstance(call, dict) else {}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{location}: a tool call needs a 'name' and 'arguments', and is {call!r:.60}")
    if "arguments" not in function and "parameters" in function:
        function = {"arguments" if key == "parameters" else key: item for key, item in function.items()}
    arguments = _parse_json(function.get("arguments"))
    return call | {"function": function | {"arguments": {} if arguments in (None, "") else arguments}}


def _parse_json(value: Any) -> Any:
    """Return `value` unchanged unless it is valid JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def parse_text(location: object, name: str, value: Any) -> str:
    if type(value) not in (str, int, float, type(None)):
        raise UserError(f"{location}: '{name}' must be text, not {value!r:.40}")
    return "" if value is None else str(value)


def parse_literal(value: Any) -> Any:
    """A table's cell holds a list or an object as text: JSON, or a Python literal if pandas wrote it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            continue
    return value


def parse_list(location: object, name: str, value: Any) -> list[Any]:
    value = parse_literal(value)
    if value not in (None, "") and not isinstance(value, list):
        raise UserError(f"{location}: '{name}' must be a list, not {value!r:.40}")
    return value or []
