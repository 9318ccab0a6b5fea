"""Applies the caller's logging configuration to local ranks, which are new processes.

Ranks take the caller's logger levels, and append their records to a file that the caller passes to its own handlers.
The default handler runs in the rank, because only there can it write above the progress bar.
"""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fivefold.utils.logging_utils import (
    ROOT_LOGGER_NAME,
    default_handler,
    find_application_handlers,
    uses_default_handler,
)

_SETTINGS_FILE = "logging.json"
_RECORDS_FILE = "log-records.jsonl"
_POLL_INTERVAL_S = 0.1


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
        return json.dumps(fields, default=str)


@contextmanager
def receive_rank_logs(job_directory: Path) -> Iterator[None]:
    """Enter in the caller, before the ranks start."""
    logger_names = [name for name in logging.root.manager.loggerDict.copy() if name.split(".")[0] == ROOT_LOGGER_NAME]
    levels = {name: logging.getLogger(name).getEffectiveLevel() for name in logger_names}
    standard_levels = logging.getLevelNamesMapping().values()
    settings = {
        "levels": levels,
        "disabled_level": logging.root.manager.disable,
        "default_handler_levels": [level for level in standard_levels if uses_default_handler(ROOT_LOGGER_NAME, level)],
    }
    (job_directory / _SETTINGS_FILE).write_text(json.dumps(settings))
    records_path = job_directory / _RECORDS_FILE
    records_path.touch()
    job_finished = threading.Event()
    reader = threading.Thread(target=_dispatch_records, args=(records_path, job_finished), daemon=True)
    reader.start()
    try:
        yield
    finally:
        job_finished.set()
        reader.join()


def _dispatch_records(records_path: Path, job_finished: threading.Event) -> None:
    with records_path.open("rb") as records_file:
        partial_line = b""
        is_last_read = False
        while not is_last_read:
            is_last_read = job_finished.wait(_POLL_INTERVAL_S)
            *lines, partial_line = (partial_line + records_file.read()).split(b"\n")
            for line in lines:
                record = logging.makeLogRecord(json.loads(line))
                for handler in find_application_handlers(record.name, record.levelno):
                    handler.handle(record)


def forward_rank_logs(job_directory: Path) -> None:
    """Call in each rank, before it logs anything."""
    settings = json.loads((job_directory / _SETTINGS_FILE).read_text())
    for name, level in settings["levels"].items():
        logging.getLogger(name).setLevel(level)
    logging.disable(settings["disabled_level"])
    default_handler.addFilter(lambda record: record.levelno in settings["default_handler_levels"])
    file_handler = logging.FileHandler(job_directory / _RECORDS_FILE)
    file_handler.setFormatter(_JsonFormatter())
    package_logger = logging.getLogger(ROOT_LOGGER_NAME)
    package_logger.addHandler(file_handler)
    package_logger.propagate = False  # the caller's root logger receives these records
