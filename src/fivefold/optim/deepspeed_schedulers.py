"""DeepSpeed's learning-rate schedulers, with the same names, arguments and learning rates. Does not import torch.

`last_batch_iteration` is -1 during the first optimizer step, so a warm-up begins with two steps at its minimum lr.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fivefold.utils.errors import UserError

PerGroupValue = float | Sequence[float]
"""One value for all of the optimizer's parameter groups, or one per group."""


def _parse_step_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0 or value != int(value):
        raise UserError(f"the scheduler's {name} must be a positive whole number, not {value!r}")
    return int(value)


class _Scheduler:
    def __init__(self, optimizer: Any, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration

    def _expand_per_group(self, name: str, value: Any) -> list[float]:
        group_count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * group_count
        if len(values) != group_count or not all(isinstance(item, int | float) for item in values):
            raise UserError(
                f"the scheduler's {name} must be a number, or one for each of {group_count} groups: {value!r}"
            )
        return values

    def _set_initial_lr(self) -> None:
        if self.last_batch_iteration == -1:
            self.step(-1)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last_batch_iteration = state["last_batch_iteration"]


class WarmupLR(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: PerGroupValue = 0.0,
        warmup_max_lr: PerGroupValue | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if warmup_type not in ("log", "linear"):
            raise UserError(f"the scheduler's warmup_type must be 'log' or 'linear', not {warmup_type!r}")
        self.min_lrs = self._expand_per_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._expand_per_group(
            "warmup_max_lr", self.get_last_lr() if warmup_max_lr is None else warmup_max_lr
        )
        self.warmup_num_steps = max(2, _parse_step_count("warmup_num_steps", warmup_num_steps))
        self.warmup_type = warmup_type
        self._set_initial_lr()

    def get_lr(self) -> list[float]:
        iteration = self.last_batch_iteration
        if iteration < 0:
            factor = 0.0
        elif iteration >= self.warmup_num_steps:
            factor = self._get_decay_factor(iteration - self.warmup_num_steps)
        elif self.warmup_type == "log":
            factor = self._get_warmup_factor(math.log(iteration + 1, self.warmup_num_steps))
        else:
            factor = self._get_warmup_factor(iteration / self.warmup_num_steps)
        return [min_lr + (max_lr - min_lr) * factor for min_lr, max_lr in zip(self.min_lrs, self.max_lrs, strict=True)]

    def _get_warmup_factor(self, progress: float) -> float:
        return progress

    def _get_decay_factor(self, steps_after_warmup: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: float,
        warmup_min_lr: PerGroupValue = 0.0,
        warmup_max_lr: PerGroupValue = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = self._expand_per_group("total_num_steps", total_num_steps)[0]

    def _get_decay_factor(self, steps_after_warmup: int) -> float:
        decay_step_count = self.total_num_steps - self.warmup_num_steps
        if decay_step_count == math.inf:
            return 1.0
        return max(0.0, (decay_step_count - steps_after_warmup) / max(1, decay_step_count))


class WarmupCosineLR(WarmupLR):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: float,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = self._expand_per_group("total_num_steps", total_num_steps)[0]
        self.warmup_min_ratio = self._expand_per_group("warmup_min_ratio", warmup_min_ratio)[0]
        self.cos_min_ratio = self._expand_per_group("cos_min_ratio", cos_min_ratio)[0]

    def _get_warmup_factor(self, progress: float) -> float:
        return self.warmup_min_ratio + progress * (1 - self.warmup_min_ratio)

    def _get_decay_factor(self, steps_after_warmup: int) -> float:
        progress = min(1.0, (steps_after_warmup + 1) / max(1, self.total_num_steps - self.warmup_num_steps))
        return max(0.0, self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * progress)) / 2)


class LRRangeTest(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: PerGroupValue = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lrs = self._expand_per_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _parse_step_count("lr_range_test_step_size", lr_range_test_step_size)
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        self._set_initial_lr()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        if self.staircase:
            intervals = int(intervals)
        return [min_lr * (1 + self.step_rate * intervals) for min_lr in self.min_lrs]


class OneCycle(_Scheduler):
    """The lr rises and falls while Adam's beta1 does the opposite. After the cycle, the lr decays and beta1 grows."""

    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: PerGroupValue,
        cycle_max_lr: PerGroupValue,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroupValue = 0.8,
        cycle_max_mom: PerGroupValue = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.first_step_size = _parse_step_count("cycle_first_step_size", cycle_first_step_size)
        self.second_step_size = self.first_step_size if cycle_second_step_size is None else cycle_second_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self.stair_counts = cycle_first_stair_count, cycle_second_stair_count
        self.lr_bounds = (
            self._expand_per_group("cycle_min_lr", cycle_min_lr),
            self._expand_per_group("cycle_max_lr", cycle_max_lr),
        )
        self.beta_bounds = (
            self._expand_per_group("cycle_min_mom", cycle_min_mom),
            self._expand_per_group("cycle_max_mom", cycle_max_mom),
        )
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.param_groups[0]
        self._set_initial_lr()

    def _get_cycle_position(self) -> tuple[float, float]:
        """Return the interpolation factor between the bounds, and the number of decay intervals since the cycle."""
        step_count = self.last_batch_iteration + 1
        cycle_length = self.first_step_size + self.second_step_size
        if step_count > cycle_length:
            decay_intervals = (step_count - cycle_length) / self.decay_step_size if self.decay_step_size else 0.0
            return 0.0, decay_intervals
        if step_count % cycle_length <= self.first_step_size:
            distance = step_count % cycle_length
            phase_length = self.first_step_size
            stair_count = self.stair_counts[0]
        else:
            distance = cycle_length - step_count
            phase_length = self.second_step_size
            stair_count = self.stair_counts[1]
        if stair_count > 0:
            return distance * stair_count // phase_length / stair_count, 0.0
        return distance / phase_length, 0.0

    def get_lr(self) -> list[float]:
        factor, decay_intervals = self._get_cycle_position()
        bounds = zip(*self.lr_bounds, strict=True)
        return [(low + (high - low) * factor) / (1 + self.decay_lr_rate * decay_intervals) for low, high in bounds]

    def get_mom(self) -> list[tuple[float, float]] | None:
        factor, decay_intervals = self._get_cycle_position()
        factor = 1.0 if self.last_batch_iteration < 0 else factor
        bounds = zip(*self.beta_bounds, strict=True)
        beta1_values = [
            (high - (high - low) * factor) * (1 + self.decay_mom_rate * decay_intervals) for low, high in bounds
        ]
        return [(beta1, 0.99) for beta1 in beta1_values] if self.cycle_momentum else None

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas


SCHEDULERS = {
    constructor.__name__: constructor
    for constructor in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)
}


def construct_from_params(constructor: Any, first_argument: Any, params: Mapping[str, Any], section: str) -> Any:
    """Construct a scheduler or an optimizer from the `params` of a DeepSpeed config section."""
    try:
        inspect.signature(constructor).bind(first_argument, **params)
        return constructor(first_argument, **params)
    except (TypeError, ValueError) as error:
        raise UserError(f"{section}.params do not suit {constructor.__name__}: {error}") from None
