"""The base class of run file sections, which rejects unknown keys, and the value types that sections share."""

import difflib
import os
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def coerce_to_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _coerce_path_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PathOrUrl = Annotated[str, Field(min_length=1), BeforeValidator(_coerce_path_to_string)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DecayRate = Annotated[float, Field(ge=0, lt=1)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        if value is None:  # an empty YAML section
            return {}
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                nearest_key = _find_nearest_key(str(key), cls)
                raise ValueError(f"unknown key '{key}'; the nearest known one is '{nearest_key}'")
        return value


_KEY_SYNONYMS = {
    "learning_rate": "lr",
    "batch_size": "global_size",
    "max_steps": "steps",
    "output_dir": "output",
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "targets",
}
"""Maps the names that transformers and PEFT use to run file keys, for suggestions."""

_dotted_keys: dict[str, str] = {}
"""Maps a key of a run file's section to its dotted form, such as `lr` to `optimizer.lr`."""


def register_section_keys(root: type[ConfigSection]) -> None:
    """Record the keys of the sections of `root`, so that the error for a misplaced key can name its section."""
    for section_name, field in root.model_fields.items():
        for key in getattr(field.annotation, "model_fields", ()):
            _dotted_keys.setdefault(key, f"{section_name}.{key}")


def _find_nearest_key(key: str, section: type[ConfigSection]) -> str:
    """Return the most similar key of `section`, or the dotted key if `key` is an exact match in another section."""
    if key in _dotted_keys:
        return _dotted_keys[key]
    search_key = _KEY_SYNONYMS.get(key, key.lower())
    return difflib.get_close_matches(search_key, section.model_fields, n=1, cutoff=0)[0]
