"""The `fivefold` logger hierarchy. By default, messages of level INFO and above go to standard error."""

import logging
import sys

from fivefold.utils.errors import escape_unprintable

ROOT_LOGGER_NAME = "fivefold"


class DefaultHandler(logging.Handler):
    """Writes each message to standard error, unless one of the application's handlers writes it to the console."""

    def emit(self, record: logging.LogRecord) -> None:
        if not uses_default_handler(record.name, record.levelno):
            return
        try:
            # sys.stderr is looked up on each call, because the progress bar replaces it.
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def _find_handlers(logger_name: str, level: int) -> list[logging.Handler]:
    handlers = []
    logger: logging.Logger | None = logging.getLogger(logger_name)
    while logger:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    return [handler for handler in handlers if level >= handler.level]


def find_application_handlers(logger_name: str, level: int) -> list[logging.Handler]:
    """Return the handlers, other than the default one, that a record of that logger and level reaches."""
    return [handler for handler in _find_handlers(logger_name, level) if handler is not default_handler]


def uses_default_handler(logger_name: str, level: int) -> bool:
    handlers = _find_handlers(logger_name, level)
    console_streams = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    streams = [handler.stream for handler in handlers if isinstance(handler, logging.StreamHandler)]
    has_console_handler = any(stream in console_streams for stream in streams)
    return default_handler in handlers and not has_console_handler


def _escape_message(record: logging.LogRecord) -> bool:
    """Messages quote paths and names from files, whose control characters must not reach a terminal."""
    record.msg = escape_unprintable(record.getMessage())
    record.args = None
    return True


def get_logger(name: str) -> logging.Logger:
    """Return the logger of a module in this package. `name` is the module's `__name__`."""
    logger = logging.getLogger(name)
    logger.addFilter(_escape_message)
    return logger


default_handler = DefaultHandler()
_root_logger = logging.getLogger(ROOT_LOGGER_NAME)
_root_logger.addHandler(default_handler)
if _root_logger.level == logging.NOTSET:
    _root_logger.setLevel(logging.INFO)
