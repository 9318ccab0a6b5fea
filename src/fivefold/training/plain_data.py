"""Serializes a user's state into checkpoint metadata. Deserializing never runs code."""

import argparse
import base64
import io
import pathlib
import pickle
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch

from fivefold.utils.errors import UserError

_SAFE_GLOBALS: list[Any] = [argparse.Namespace, pathlib.PosixPath, Counter, OrderedDict, defaultdict]
_SAFE_GLOBALS += [list, dict, int, float]
_SAFE_GLOBALS += [np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
_SAFE_GLOBALS += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]


def serialize_plain_data(value: Any) -> str:
    """Also deserializes the result, so that an unsupported type fails on saving instead of on resuming."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        _load_bytes(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        cause = next((line.strip() for line in str(error).splitlines() if "GLOBAL" in line), str(error))
        cause = cause.partition(" was not")[0]
        raise UserError(
            "the state to be saved must be plain data (numbers, text, lists, dicts, tensors, arrays), since loading "
            f"never runs code from a file. For an object, save its state_dict() or vars(). {cause}"
        ) from None
    return base64.b64encode(buffer.getvalue()).decode()


def deserialize_plain_data(text: str, source_name: str) -> Any:
    """`source_name` identifies `text` in the error message."""
    try:
        return _load_bytes(base64.b64decode(text))
    except pickle.UnpicklingError:
        raise UserError(f"{source_name} holds an object that cannot be loaded without running its code") from None


def _load_bytes(data: bytes) -> Any:
    with torch.serialization.safe_globals(_SAFE_GLOBALS):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
