"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

from fivefold.utils.record_schema import RecordSchema

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    check: str
    detail: str
    level: Level = "ok"
    """An `error` stops training. A `warning` slows it, or may stop it later."""
    fix: str = ""


FINDING_SCHEMA = RecordSchema(Finding, {"check": "check", "detail": "detail", "level": "level", "fix": "fix"})


def make_finding(check: str, detail: str, passed: bool, fix: str, level: Level = "warning") -> Finding:
    return Finding(check, detail) if passed else Finding(check, detail, level, fix)
