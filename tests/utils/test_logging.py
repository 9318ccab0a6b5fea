"""Messages go through the `fivefold` logger, from local ranks too."""

import logging
import sys

import pytest

from fivefold.distributed.launch import launch_local_ranks
from fivefold.utils.logging_utils import get_logger


@pytest.fixture(params=["in_process", "on_ranks"])
def emit_messages(request):
    def log_messages(rank_info=None):
        if rank_info is None or rank_info.rank == 1:
            logger = get_logger("fivefold.example")
            logger.debug("hidden")
            logger.info("100% of \x1b[2J")
            logger.warning("step %d", 3)

    if request.param == "in_process":
        return log_messages
    return lambda: launch_local_ranks(log_messages, 2)


def test_messages_reach_stderr_and_application_handlers_escaped(emit_messages, capfd, caplog):
    emit_messages()
    assert capfd.readouterr() == ("", "100% of \\x1b[2J\nstep 3\n")
    assert caplog.record_tuples == [
        ("fivefold.example", logging.INFO, "100% of \\x1b[2J"),
        ("fivefold.example", logging.WARNING, "step 3"),
    ]


def test_logger_level_filters_messages(emit_messages, capfd, caplog):
    caplog.set_level(logging.WARNING, "fivefold")
    emit_messages()
    assert capfd.readouterr().err == "step 3\n"


def test_application_console_handler_replaces_the_default_one(emit_messages, capfd, monkeypatch):
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    emit_messages()
    assert capfd.readouterr().err == "INFO 100% of \\x1b[2J\nWARNING step 3\n"
