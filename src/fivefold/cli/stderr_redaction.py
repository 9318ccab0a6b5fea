"""Redacts what libraries write to standard error: usage errors, warnings and log records."""

from typing import Any, TextIO

from fivefold.utils.redaction import redact_text


class RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # click tells a binary stream from a text stream by whether writing bytes raises TypeError.
        self._stream.write(redact_text(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
