"""The scales of fp8 training: one power of two for each matrix's input, weight and output gradient.

A step normally takes them from the largest magnitudes (amax) of earlier steps, so that a kernel can cast its own
output. The amax values are reduced over all ranks, so no scale depends on the layout. Every cast also records this
step's amax. If one shows that a scale clipped values or wasted the format's range, the step is run again with each
scale computed from the current tensor, as in the first step.
"""

import math
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.fp8_tensor import AMAX, Fp8Tensor, make_slot

_AMAX_DECAY = 0.95
_MAX_EXPONENT = 60  # the product of two inverse scales must stay within fp32


class ScalingMode(Enum):
    OFF = "off"
    """Evaluation runs in bf16, as the exported model will."""
    CURRENT = "current"
    DELAYED = "delayed"


class OperandRole(IntEnum):
    INPUT = 0
    WEIGHT = 1
    GRADIENT = 2


class Fp8Format(NamedTuple):
    dtype: torch.dtype
    margin_bits: int
    """A delayed scale lets the amax grow by this power of two."""
    max_unused_bits: int
    """A delayed scale is rejected if the amax shrinks by more than this power of two."""


FP8_FORMATS = {
    OperandRole.INPUT: Fp8Format(torch.float8_e4m3fn, 2, 4),
    OperandRole.WEIGHT: Fp8Format(torch.float8_e4m3fn, 1, 4),
    OperandRole.GRADIENT: Fp8Format(torch.float8_e5m2, 6, 8),
}
_LIMITS = torch.tensor([torch.finfo(fp8_format.dtype).max for fp8_format in FP8_FORMATS.values()])
_MARGINS = torch.tensor([2.0**fp8_format.margin_bits for fp8_format in FP8_FORMATS.values()])
_MAX_SHRINKAGES = torch.tensor([2.0**fp8_format.max_unused_bits for fp8_format in FP8_FORMATS.values()])


def get_scale(amax: Tensor, limit: Tensor | float) -> Tensor:
    """The largest power of two that keeps `amax` within `limit`; NaN if `amax` is not finite."""
    exponent = torch.log2(limit / amax).floor_().clamp_(-_MAX_EXPONENT, _MAX_EXPONENT)
    return torch.where(amax.isfinite(), torch.exp2(exponent), math.nan)


class Fp8Scaling:
    def __init__(self, names: Sequence[str], device: torch.device, caches_weights: bool) -> None:
        """`names` lists all matrices of the model, in the same order on every rank.

        With `caches_weights`, a weight is cast once for each step, and both layouts stay in memory until its end.
        """
        self.names = list(names)
        self.mode = ScalingMode.OFF
        self.slots = make_slot(torch.ones(len(names), len(OperandRole), device=device))
        self.caches_weights = caches_weights
        self.weight_cache: dict[int, Fp8Tensor] = {}
        self._amax_history: Tensor | None = None
        """[matrices, roles], on the host: a decaying maximum over earlier steps."""

    def begin_step(self) -> None:
        if self._amax_history is None:
            self.mode = ScalingMode.CURRENT
            self.slots[..., AMAX] = 0
        else:
            self.mode = ScalingMode.DELAYED
            self.slots.copy_(make_slot(self._get_delayed_scales()), non_blocking=True)

    def end_step(self) -> Tensor:
        """Returns this rank's amax values as int32, whose maximum over ranks keeps a NaN."""
        self.mode = ScalingMode.OFF
        self.weight_cache.clear()
        return self.slots[..., AMAX].abs().view(torch.int32)

    def update_history(self, amax_bits: Tensor) -> bool:
        """Takes the maximum of all ranks' `end_step()`. Returns false if the step must be run again."""
        amax = amax_bits.cpu().view(torch.float32)
        history = self._amax_history
        if history is None:
            self._amax_history = amax if amax.isfinite().all() else None
            return True
        is_in_range = amax * self._get_delayed_scales() <= _LIMITS
        is_underflowing = (amax > 0) & (amax * _MAX_SHRINKAGES < history)
        if is_in_range.all() and not is_underflowing.any():
            self._amax_history = torch.maximum(amax, history * _AMAX_DECAY)
            return True
        self._amax_history = None
        return False

    def _get_delayed_scales(self) -> Tensor:
        assert self._amax_history is not None
        return get_scale(self._amax_history, _LIMITS / _MARGINS)

    def state_dict(self) -> dict[str, list[float]]:
        """For each matrix, the amax history of its input, weight and gradient. Empty before the first step."""
        if self._amax_history is None:
            return {}
        return dict(zip(self.names, self._amax_history.tolist(), strict=True))

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        """Without a history for every matrix, the next step uses current scaling and records one."""
        is_complete = all(name in state for name in self.names)
        self._amax_history = torch.tensor([state[name] for name in self.names]) if is_complete else None
