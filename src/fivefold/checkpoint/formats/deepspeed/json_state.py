"""Encodes a checkpoint's non-tensor state, such as the scheduler's, as JSON, and decodes it."""

from typing import Any

from fivefold.checkpoint.formats.torch_reader import FileTensor

_ITEMS_KEY = "__items__"
"""JSON keys must be strings, so a dict with integer keys is encoded as `{_ITEMS_KEY: [[key, value], ...]}`."""


def _encode_json_value(value: Any) -> Any:
    """Raises TypeError if `value` has no JSON representation."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, FileTensor) and not value.shape:
        return value.item()
    if isinstance(value, list | tuple):
        return [_encode_json_value(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _encode_json_value(item) for key, item in value.items()}
    if isinstance(value, dict) and all(isinstance(key, int | str) for key in value):
        return {_ITEMS_KEY: _encode_json_value(list(value.items()))}
    raise TypeError(type(value).__name__)


def encode_json_entries(entries: dict[Any, Any], notes: list[str]) -> dict[str, Any]:
    """Encodes the JSON-serializable entries, and appends a message to `notes` for each other entry."""
    encoded_entries = {}
    for key, value in entries.items():
        try:
            encoded_entries[str(key)] = _encode_json_value(value)
        except (TypeError, RecursionError) as error:
            notes.append(f"`{key}` is left behind: it is not plain data that JSON can encode ({error}).")
    return encoded_entries


def decode_json_state(value: Any) -> Any:
    if isinstance(value, list):
        return [decode_json_state(item) for item in value]
    if isinstance(value, dict):
        return {key: decode_json_state(item) for key, item in value.get(_ITEMS_KEY, value.items())}
    return value
