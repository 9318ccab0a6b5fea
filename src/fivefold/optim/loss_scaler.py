"""The fp16 loss scale: the largest that does not overflow, so that small gradients do not underflow to zero."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fivefold.utils.record_schema import RecordSchema

_GROWTH_INTERVAL = 1000  # steps


@dataclass
class LossScaler:
    scale: float = 1.0
    is_dynamic: bool = False
    steps_since_overflow: int = 0

    @classmethod
    def create_for_fp16(cls) -> "LossScaler":
        return cls(2.0**16, is_dynamic=True)

    def record_overflow(self) -> bool:
        """Halve the scale after an overflow. Return False if the scale is static or already at its minimum."""
        if not self.is_dynamic or self.scale <= 1:
            return False
        self.scale /= 2
        self.steps_since_overflow = 0
        return True

    def record_success(self) -> None:
        self.steps_since_overflow += 1
        if self.is_dynamic and self.steps_since_overflow % _GROWTH_INTERVAL == 0:
            self.scale *= 2

    def state_dict(self) -> dict[str, Any]:
        return LOSS_SCALE_SCHEMA.serialize(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the scale and its counter. Whether it is dynamic stays as configured."""
        self.scale = state["value"]
        self.steps_since_overflow = state.get("calm_steps", self.steps_since_overflow)


LOSS_SCALE_SCHEMA = RecordSchema(
    LossScaler, {"scale": "value", "is_dynamic": "dynamic", "steps_since_overflow": "calm_steps"}
)
