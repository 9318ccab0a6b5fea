"""Validated access to the keys of a config.json."""

from typing import Any

from fivefold.utils.errors import UserError

MAX_LAYERS = 10_000
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"} | dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"
)


class ConfigReader:
    """Validates each of a family's config keys when it is read. A key that is not in `defaults` reads as None."""

    def __init__(self, config: dict[str, Any], defaults: dict[str, Any]) -> None:
        self.values = {key: config.get(key, default) for key, default in defaults.items()}

    def get(self, key: str, kind: Any = object, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise UserError(f"the model's {key} cannot be {value!r}")
        return default if value is None else value

    def get_size(self, key: str, default: int | None = None, maximum: int = 2**31) -> int:
        value = self.get(key, int, default)
        if value is None or not 0 < value <= maximum:
            raise UserError(f"the model's {key} must be a whole number from 1 to {maximum:,}, not {value}")
        return value

    def get_dropout_rate(self, key: str) -> float:
        value = self.get(key, int | float, 0.0)
        if not 0 <= value < 1:
            raise UserError(f"the model's {key} must be at least 0 and below 1, not {value}")
        return float(value)

    def get_bool(self, key: str) -> bool:
        return self.get(key, bool, False)

    def get_activation(self, key: str) -> str:
        if self.get(key, str) not in _ACTIVATIONS:
            raise UserError(f"{key} '{self.get(key)}' is not implemented; these are: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[self.get(key)]

    def get_head_count(self, key: str, hidden_size_key: str) -> int:
        num_heads = self.get_size(key)
        hidden_size = self.get_size(hidden_size_key)
        if hidden_size % num_heads:
            raise UserError(f"{key} ({num_heads}) must divide {hidden_size_key} ({hidden_size})")
        return num_heads
