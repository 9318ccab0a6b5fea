"""Rows that are tokenized already, with the label, mask and packing columns that transformers and TRL write."""

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fivefold.data.chat_messages import parse_literal
from fivefold.data.corpus import IGNORE_INDEX
from fivefold.utils.errors import UserError

_LOSS_MASK_COLUMNS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *_LOSS_MASK_COLUMNS)


class TokenSequence(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None
    types: np.ndarray | None


def read_token_row(location: object, row: Mapping[str, Any], columns: Mapping[str, str]) -> list[TokenSequence]:
    """Return one sequence for each document in `row`."""
    arrays = {
        role: _read_integers(location, name, row[name]) for role, name in columns.items() if row[name] is not None
    }
    if "input_ids" not in arrays:
        raise UserError(f"{location}: '{columns['input_ids']}' has no value")
    token_count = len(arrays["input_ids"])
    lengths = arrays.pop("seq_lengths", None)
    for role, values in arrays.items():
        if len(values) != token_count:
            raise UserError(f"{location}: {len(values)} {role} for {token_count} input_ids")
    for role in _LOSS_MASK_COLUMNS:
        if role in arrays:
            if not np.isin(arrays[role], (0, 1)).all():
                raise UserError(f"{location}: '{columns[role]}' must hold only 0 and 1")
            arrays["labels"] = np.where(arrays.pop(role), arrays.get("labels", arrays["input_ids"]), IGNORE_INDEX)
    if "attention_mask" in arrays:  # the row was saved padded
        arrays = {role: values[arrays["attention_mask"] != 0] for role, values in arrays.items()}
    if not len(arrays["input_ids"]):
        return []
    boundaries = _find_document_boundaries(location, arrays, lengths)
    if not boundaries:
        return [TokenSequence(arrays["input_ids"], arrays.get("labels"), arrays.get("token_type_ids"))]
    split_arrays = [
        np.split(arrays[role], boundaries) if role in arrays else [None] * (len(boundaries) + 1)
        for role in ("input_ids", "labels", "token_type_ids")
    ]
    return [TokenSequence(*fields) for fields in zip(*split_arrays, strict=True)]


def _find_document_boundaries(location: object, arrays: dict[str, np.ndarray], lengths: np.ndarray | None) -> list[int]:
    token_count = len(arrays["input_ids"])
    if lengths is not None:
        if lengths.sum() != token_count or (lengths < 1).any():
            raise UserError(f"{location}: 'seq_lengths' must be positive, and add up to the {token_count} input_ids")
        return lengths.cumsum()[:-1].tolist()
    if "position_ids" in arrays:
        positions = arrays["position_ids"]
        boundaries = np.flatnonzero(np.diff(positions) != 1) + 1
        if (positions[boundaries] != 0).any():
            raise UserError(f"{location}: 'position_ids' must rise by 1, or start again at 0 with a new document")
        return boundaries.tolist()
    if "attention_mask" in arrays:  # some packers store each token's document number in the mask
        return (np.flatnonzero(np.diff(arrays["attention_mask"])) + 1).tolist()
    return []


def _read_integers(location: object, name: str, value: Any) -> np.ndarray:
    value = parse_literal(value)
    try:
        if isinstance(value, list):
            return np.frombuffer(array("q", value), np.int64)  # unlike NumPy, `array` refuses 1.5 and "1"
    except (TypeError, OverflowError):
        pass
    raise UserError(f"{location}: '{name}' must be a list of token numbers such as [5, 17], not {value!r:.40}")
