"""Writes a run's metrics, signals, events, resolved run file and TensorBoard events to its output directory."""

import itertools
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.config import RunConfig
from fivefold.training.loggers.tensorboard_logger import TensorBoardLogger
from fivefold.training.loggers.wandb_logger import open_wandb_run
from fivefold.training.output_files import (
    EVENTS,
    LOG_FILE_NAMES,
    METRICS,
    SIGNALS,
    choose_resolved_run_file,
    format_resolved_config,
    parse_step,
)
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger
from fivefold.utils.redaction import redact_text, redact_values

logger = get_logger(__name__)

_UPLOAD_INTERVAL_S = 60


class JsonlLogger(ExitStack):
    """Used on rank 0. Object stores cannot append, so the files are written to a local directory and uploaded."""

    def __init__(self, config: RunConfig, step: int) -> None:
        """Continues from `step`: metrics and signals of later steps move to superseded/."""
        super().__init__()
        assert config.output is not None
        self.output_directory = StoragePath.from_url(config.output)
        run_file = choose_resolved_run_file(self.output_directory)
        self.local_directory = Path(
            self.output_directory.path if self.output_directory.is_local else tempfile.mkdtemp(prefix="fivefold-")
        )
        self._last_upload_time = time.monotonic()
        self._uploaded_sizes: dict[str, int] = {}
        self.output_directory.mkdir()
        self._supersede_lines_after(step)
        run_file.write_atomically(format_resolved_config(redact_values(config.model_dump(mode="json"))), durable=True)
        if not self.output_directory.is_local:
            for name in LOG_FILE_NAMES & set(self.output_directory.list_names()):
                content = (self.output_directory / name).read_bytes()
                self._uploaded_sizes[name] = (self.local_directory / name).write_bytes(content)
            self.callback(self._finish_uploads)
        with self.output_directory.wrap_io_errors("write"):
            self._files = {
                name: self.enter_context((self.local_directory / name).open("ab", buffering=0))
                for name in LOG_FILE_NAMES
            }
            self._scalar_loggers: list[Callable[[int, dict[str, float]], None]] = [
                self.enter_context(TensorBoardLogger(self.local_directory / "tensorboard", step)).log_scalars
            ]
        if config.monitor.wandb:
            # wandb's files must not be uploaded, and in offline mode they must outlive the temporary directory.
            wandb_directory = self.local_directory if self.output_directory.is_local else None
            self._scalar_loggers.append(self.enter_context(open_wandb_run(config, step, wandb_directory)))
        self.upload()

    def _supersede_lines_after(self, step: int) -> None:
        for name in LOG_FILE_NAMES & set(self.output_directory.list_names()):
            log_file = self.output_directory / name
            # Events record every attempt, so only a line that a crash truncated is removed from them.
            max_step = 2**63 if name == EVENTS else step
            retained_lines: list[bytes] = []
            superseded_lines: list[bytes] = []
            for line in log_file.read_bytes().splitlines(keepends=True):
                if parse_step(line) <= max_step:
                    retained_lines.append(line)
                else:
                    superseded_lines.append(line)
            if not superseded_lines:
                continue
            superseded_directory = self.output_directory / "superseded"
            superseded_directory.mkdir()
            candidate_files = (superseded_directory / f"{index}-{name}" for index in itertools.count(1))
            superseded_file = next(file for file in candidate_files if not file.exists())
            superseded_file.write_atomically(b"".join(superseded_lines), durable=True)
            log_file.write_atomically(b"".join(retained_lines), durable=True)

    def _append_record(self, name: str, record: dict[str, Any]) -> None:
        with (self.output_directory / name).wrap_io_errors("write"):
            self._files[name].write(json.dumps(_replace_non_finite(record)).encode() + b"\n")

    def log_step(self, metrics: dict[str, Any], signals: dict[str, Any]) -> None:
        step = metrics["step"]
        self._append_record(METRICS, metrics)
        if signals:
            self._append_record(SIGNALS, {"step": step} | signals)
        values = {key: value for key, value in _flatten_scalars(metrics | signals) if key != "step"}
        with self.output_directory.wrap_io_errors("write"):
            for log_scalars in self._scalar_loggers:
                log_scalars(step, values)
        if time.monotonic() - self._last_upload_time > _UPLOAD_INTERVAL_S:
            self.upload()

    def log_event(self, step: int, kind: str, message: str, **details: Any) -> None:
        self._append_record(
            EVENTS, {"step": step, "kind": kind, "message": redact_text(message)} | redact_values(details)
        )

    def upload(self) -> bool:
        """Uploads the files that have grown. After a failure it returns False, and the next call tries again."""
        if self.output_directory.is_local:
            return True
        try:
            for file in StoragePath(str(self.local_directory)).list_files():
                name = Path(file.path).relative_to(self.local_directory).as_posix()
                size = file.get_size()
                if self._uploaded_sizes.get(name) != size:
                    (self.output_directory / name).upload(file)
                    self._uploaded_sizes[name] = size
        except UserError as error:
            logger.warning("The logs were not uploaded, and are kept in %s. %s", self.local_directory, error)
            return False
        finally:
            self._last_upload_time = time.monotonic()
        return True

    def _finish_uploads(self) -> None:
        if self.upload():
            shutil.rmtree(self.local_directory)


def _replace_non_finite(value: Any) -> Any:
    """Replaces NaN and infinity with None, since JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flatten_scalars(tree: dict[str, Any] | list[Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, dict | list):
            yield from _flatten_scalars(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
