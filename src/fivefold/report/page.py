"""Renders a title and a list of parts as one self-contained HTML page. Every string is escaped, never markup."""

import html
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jinja2
from pydantic_core import to_json

from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_text


@dataclass
class Heading:
    text: str


@dataclass
class Paragraph:
    text: str
    """Line breaks are kept."""
    tone: Literal["plain", "good", "warning", "bad", "code"] = "plain"
    lead: str = ""
    """Set in bold before the text."""


@dataclass
class Table:
    """A click on a column's name sorts by it."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass
class Figure:
    """Traces and layout as plotly.js takes them; numpy arrays may replace lists. Unless `wide`, it fills half a row."""

    title: str
    traces: Sequence[Mapping[str, Any]]
    layout: Mapping[str, Any] = field(default_factory=dict)
    wide: bool = False


@dataclass
class FigureSelector:
    """One figure at a time, picked by its title from a menu."""

    figures: Sequence[Figure]
    wide: bool = True


PagePart = Heading | Paragraph | Table | Figure | FigureSelector
_PAGE_SIGNATURE = b"default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
"""The content security policy in the header of every page."""


def write_page(path: str | os.PathLike[str], title: str, parts: Iterable[PagePart]) -> None:
    """Only a `hovertemplate` keeps plotly's tags, so put a user's text in `name`, `text` or `customdata`."""
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_redact_output)
    environment.filters |= {"kind": lambda part: type(part).__name__, "figure_json": _serialize_figure}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    page = template.render(title=title, parts=parts, plotly=get_plotlyjs())
    path = Path(path).expanduser()
    try:
        _check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write the page {path}: {error.strerror}") from None


def _check_replaceable(path: Path) -> None:
    """Raises if `path` holds anything but a page from `write_page`."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        header = file.read(1024)
    if header and _PAGE_SIGNATURE not in header:
        raise UserError(f"{path} exists and is not a page written by fivefold. Remove it, or choose another file name")


def _redact_output(value: Any) -> Any:
    """Applied to each expression of the template. Markup, such as plotly's source, is left as it is."""
    return redact_text(str(value)) if type(value) in (str, list, dict) else value


def _serialize_figure(figure: Figure) -> str:
    figure_spec = _escape_strings({"data": figure.traces, "layout": figure.layout})
    return to_json(figure_spec, inf_nan_mode="null").decode().replace("<", "\\u003c")  # plotly draws null as a gap


def _escape_strings(value: Any) -> Any:
    """Escape recursively, because plotly interprets tags and links in labels and decodes entities afterwards."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return html.escape(redact_text(value).encode(errors="replace").decode(), quote=False).replace("\n", "<br>")
    if isinstance(value, Mapping):
        return {key: item if key == "hovertemplate" else _escape_strings(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [item if type(item) in (int, float) else _escape_strings(item) for item in value]
    return value
