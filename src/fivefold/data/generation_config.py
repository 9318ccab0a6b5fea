"""The stop tokens in a model's generation_config.json."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fivefold.utils.errors import UserError

GENERATION_CONFIG = "generation_config.json"


def _parse_generation_config(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot read {GENERATION_CONFIG}: {error}") from error


def _get_eos_ids(settings: Mapping[str, Any]) -> list[int]:
    value = settings.get("eos_token_id")
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]


def read_stop_tokens(content: bytes | None) -> list[int]:
    return _get_eos_ids(_parse_generation_config(content)) if content else []


def add_stop_tokens(content: bytes | None, model_config: Mapping[str, Any], token_ids: Sequence[int]) -> bytes:
    """Without `content`, starts from the model's special tokens, as transformers does."""
    special_keys = [key for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in model_config]
    settings = _parse_generation_config(content) if content else {key: model_config[key] for key in special_keys}
    eos_ids = _get_eos_ids(settings)
    if content and set(token_ids) <= set(eos_ids):
        return content
    settings.pop("_from_model_config", None)  # it lets transformers replace this file's values with config.json's
    settings["eos_token_id"] = list(dict.fromkeys([*eos_ids, *token_ids]))
    return json.dumps(settings, indent=2).encode() + b"\n"
