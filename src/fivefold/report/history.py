"""Reads the metrics, signals and events in a run directory, which the run may still be writing."""

import codecs
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import yaml
from pydantic_core import from_json

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.training.output_files import EVENTS, METRICS, SIGNALS, find_resolved_run_file
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_values


@dataclass
class TimeSeries:
    """Named values by step. NaN encodes a missing value, and inf encodes any non-finite value."""

    steps: np.ndarray
    names: list[str]
    values: np.ndarray
    """[steps, names]"""

    def get_column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which `name` was recorded, and its values at those steps."""
        values = self.values[:, self.names.index(name)] if name in self.names else np.full(len(self.steps), np.nan)
        is_recorded = ~np.isnan(values)
        return self.steps[is_recorded], values[is_recorded]


@dataclass
class RunHistory:
    directory: StoragePath
    config: dict[str, Any]
    metrics: TimeSeries
    events: list[dict[str, Any]]
    signals: dict[str, TimeSeries] = field(default_factory=dict)
    """By layer or tensor. `expert_load` is the largest expert load divided by the uniform load."""
    quantiles: dict[tuple[str, str], TimeSeries] = field(default_factory=dict)
    """By module and kind of tensor; the names are the levels."""
    unreadable_line_count: int = 0
    """The number of complete lines that could not be parsed."""

    @property
    def last_step(self) -> int:
        return int(self.metrics.steps.max(initial=0))

    @property
    def divergence_event(self) -> dict[str, Any] | None:
        """The stop event of a diverged run, unless the run was resumed afterwards."""
        transitions = [event for event in self.events if event.get("kind") in ("stop", "resume")]
        if not transitions:
            return None
        last_event = transitions[-1]
        return last_event if last_event.get("diverged") and last_event["step"] >= self.last_step else None

    @property
    def final_loss(self) -> float:
        """The mean training loss over the last tenth of the steps, or the last 100 if that is fewer."""
        losses = self.metrics.get_column("loss")[1]
        losses = losses[-min(100, math.ceil(len(losses) / 10)) :]
        return float(losses[np.isfinite(losses)].mean()) if np.isfinite(losses).any() else math.nan

    @property
    def max_attention_logit(self) -> float:
        logits = self.signals["attention_logit"].values if "attention_logit" in self.signals else np.zeros(0)
        return float(logits[np.isfinite(logits)].max()) if np.isfinite(logits).any() else math.nan


def find_run_directories(output: str) -> list[StoragePath]:
    """Return `output` if it is a run directory, or else the runs one or two levels below it, as a sweep writes them."""
    directories = [StoragePath.from_url(output)]
    for _ in range(3):
        run_directories = [directory for directory in directories if (directory / METRICS).is_file()]
        if run_directories:
            return run_directories
        directories = [directory / name for directory in directories for name in directory.list_names()]
    raise UserError(f"{output} is not a run's directory: it has no {METRICS}")


def read_history(directory: StoragePath) -> RunHistory:
    reader = _JsonlReader(directory)
    metrics = _TimeSeriesBuilder()
    signals: dict[str, _TimeSeriesBuilder] = defaultdict(_TimeSeriesBuilder)
    quantiles: dict[tuple[str, str], _TimeSeriesBuilder] = defaultdict(_TimeSeriesBuilder)
    for step, record in reader.iterate_records(METRICS):
        metrics.add_record(step, record)
    for step, record in reader.iterate_records(SIGNALS):
        for module, kinds in _list_nested_dicts(record.pop("quantiles", None)):
            for kind, levels in _list_nested_dicts(kinds):
                quantiles[module, kind].add_record(step, levels)
        for name, values in _list_nested_dicts(record):
            if name == "expert_load":
                values = {layer: _compute_load_imbalance(loads) for layer, loads in values.items()}
            signals[name].add_record(step, values)
    events = [record | {"step": step} for step, record in reader.iterate_records(EVENTS)]
    return RunHistory(
        directory,
        _read_config(find_resolved_run_file(directory)),
        metrics.build_series(),
        events,
        {name: builder.build_series() for name, builder in signals.items()},
        {key: builder.build_series() for key, builder in quantiles.items()},
        reader.unreadable_line_count,
    )


def _read_config(file: StoragePath) -> dict[str, Any]:
    try:
        config = yaml.safe_load(file.read_bytes()) if file.is_file() else None
    except yaml.YAMLError:
        config = None
    return redact_values(config) if isinstance(config, dict) else {}


def _list_nested_dicts(record: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the items of `record` whose values are non-empty dicts."""
    if not isinstance(record, dict):
        return []
    return [(key, value) for key, value in record.items() if isinstance(value, dict) and value]


def _compute_load_imbalance(load_fractions: Any) -> float:
    if not isinstance(load_fractions, list) or not load_fractions:
        return math.nan
    return max(map(_convert_to_number, load_fractions)) * len(load_fractions)


def _convert_to_number(value: Any) -> float:
    if value is None:  # a non-finite value is written as null
        return math.inf
    return value if isinstance(value, int | float) else math.nan


class _JsonlReader:
    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        self.unreadable_line_count = 0

    def iterate_records(self, file_name: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield (step, record) one line at a time, because a long run's signals file may not fit in memory."""
        file = self._directory / file_name
        if not file.is_file():
            return
        with file.wrap_io_errors("read"), open(file.path, "rb") if file.is_local else file.fs.open(file.path) as lines:
            for line in filter(bytes.strip, lines):
                try:
                    record = _parse_json(line.removeprefix(codecs.BOM_UTF8))
                    step = int(np.int64(record.pop("step")))
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                    if line.endswith(b"\n"):  # otherwise the line is still being written
                        self.unreadable_line_count += 1
                    continue
                yield step, record


def _parse_json(line: bytes) -> Any:
    try:
        return from_json(line)
    except ValueError:
        return json.loads(line)  # unlike `from_json`, it accepts lone surrogates


class _TimeSeriesBuilder:
    """Stores records as arrays, in a tenth of the memory of dicts. For a repeated step, the last record wins."""

    def __init__(self) -> None:
        self._rows_by_step: dict[int, tuple[list[int], np.ndarray]] = {}
        self._column_by_name: dict[str, int] = {}
        self._columns_by_keys: dict[tuple[str, ...], list[int]] = {}

    def add_record(self, step: int, record: dict[str, Any]) -> None:
        keys = tuple(record)
        if keys not in self._columns_by_keys:
            for name in keys:
                self._column_by_name.setdefault(name, len(self._column_by_name))
            self._columns_by_keys[keys] = [self._column_by_name[name] for name in keys]
        try:
            values = np.fromiter(record.values(), np.float64, len(record))  # None becomes NaN
            values[np.isnan(values)] = np.inf
        except (TypeError, ValueError):
            values = np.array([*map(_convert_to_number, record.values())], np.float64)
        self._rows_by_step[step] = self._columns_by_keys[keys], values

    def build_series(self) -> TimeSeries:
        steps = sorted(self._rows_by_step)
        values = np.full((len(steps), len(self._column_by_name)), np.nan)
        for row, step in zip(values, steps, strict=True):
            columns, recorded_values = self._rows_by_step[step]
            row[columns] = recorded_values
        return TimeSeries(np.array(steps, np.int64), list(self._column_by_name), values)
