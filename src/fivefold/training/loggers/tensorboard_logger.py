"""Writes TensorBoard event files directly, since torch's wrapper imports TensorFlow if it is installed."""

import os
import time
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardLogger:
    def __init__(self, log_directory: Path, step: int) -> None:
        log_directory.mkdir(exist_ok=True)
        self._writer = RecordWriter((log_directory / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}").open("wb"))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # hides superseded steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def log_scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write_event(step=step, summary=Summary(value=scalars))

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
