"""Progress on standard error: a live progress bar on a terminal, and periodic lines otherwise."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)

_LOG_INTERVAL_S = 10


def format_count(count: int) -> str:
    """Formats with three significant digits, such as 20.6K, 135M or 1.35B."""
    rounded_count = float(f"{count:.3g}")
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if rounded_count >= unit:
            return f"{rounded_count / unit:g}{suffix}"
    return f"{rounded_count:g}"


class ConsoleLogger:
    def __init__(self, step: int, total_steps: int, initial_status: str) -> None:
        self.total_steps = total_steps
        self._last_log_time = -float("inf")
        self._step_durations = deque[float](maxlen=20)
        self._is_terminal = sys.stderr.isatty()
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(12),
            TextColumn("{task.description}", markup=False),
        )
        self._progress = Progress(
            *columns, console=Console(file=sys.stderr), refresh_per_second=2, disable=not self._is_terminal
        )
        self._task = self._progress.add_task(initial_status, total=total_steps, completed=step)
        if initial_status and not self._is_terminal:
            logger.info(initial_status)

    def __enter__(self) -> Self:
        if self._is_terminal:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            self._progress.stop()

    def log_step(self, record: dict[str, Any]) -> None:
        step = record["step"]
        self._step_durations.append(record["step_s"])
        median_duration = sorted(self._step_durations)[(len(self._step_durations) - 1) // 2]
        remaining_time = timedelta(seconds=round(median_duration * (self.total_steps - step)))
        status = (
            f"loss {record['loss']:.4f}  {record['tokens_per_s']:,.0f} tokens/s  MFU {record['mfu']:.0%}  "
            f"{remaining_time} left"
        )
        self._progress.update(self._task, completed=step, description=status)
        if not self._is_terminal and (
            step == self.total_steps or time.monotonic() - self._last_log_time > _LOG_INTERVAL_S
        ):
            self._last_log_time = time.monotonic()
            logger.info(f"step {step}/{self.total_steps}  {status}")
        if "validation_loss" in record:
            logger.info(f"step {step}: validation loss {record['validation_loss']:.4f}")
