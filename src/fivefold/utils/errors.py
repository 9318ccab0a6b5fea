"""The exceptions for invalid user input, and the sanitizing of messages."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fivefold.utils.redaction import is_redacted, redact_text, register_secrets


class UserError(Exception):
    """Bad input. The command line prints the message alone, so it names the cause and, if there is one, the fix."""

    def __init__(self, *args: object) -> None:
        super().__init__(
            *(escape_unprintable(argument) if isinstance(argument, str) else argument for argument in args)
        )


class DivergedError(UserError):
    """Training stopped because the loss or the gradients diverged."""


def escape_unprintable(text: str) -> str:
    """Redact URL credentials in `text`, and escape control characters, which a terminal would interpret."""
    return escape_control_characters(redact_text(text))


def escape_control_characters(text: str, allowed: str = "\n\t") -> str:
    return "".join(
        character if character.isprintable() or character in allowed else ascii(character)[1:-1] for character in text
    )


def check_url_credentials(url: str) -> None:
    """Call before opening a user's URL. Rejects a redacted URL from a stored run.yaml, and registers its secrets."""
    if is_redacted(url):
        raise UserError(f"the credentials of {url} were not stored. Pass the complete URL, as a KEY=VALUE override")
    register_secrets(url)


@contextmanager
def sanitize_exceptions() -> Iterator[None]:
    """Keep credentials and control characters in a library's exception out of the traceback that Python prints."""
    try:
        yield
    except Exception as error:
        formatted = "".join(traceback.format_exception(error))
        if escape_unprintable(formatted) == formatted:
            raise
        if isinstance(error, UserError):
            raise error from None
        raise RuntimeError(f"sanitized traceback of {type(error).__name__}:\n{escape_unprintable(formatted)}") from None
