"""Determines whether a quotation mark in a tab-separated file is CSV quoting or part of the text.

pandas and spreadsheets quote cells. `cut`, `paste`, database dumps and most corpora do not.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from fivefold.utils.errors import UserError

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def has_literal_quotes(
    name: object,
    open_lines: Callable[[], AbstractContextManager[Iterable[str]]],
    header_line_count: int,
    column_count: int,
) -> bool:
    """`open_lines` gives the lines after the first `header_line_count`. The header has `width` cells."""
    has_stray_quote = False
    has_escaped_quote = False
    with open_lines() as lines:
        for line in lines:
            cells = _split_cells(line)
            if line.strip() and len(cells) != column_count:
                return False  # only quoting can make this line part of a valid row
            for cell in cells if '"' in line else ():
                if _QUOTED_CELL.fullmatch(cell):
                    has_escaped_quote |= '""' in cell[1:-1]
                elif '"' in cell:
                    has_stray_quote = True
    if not has_stray_quote:
        return False

    multiline_results: dict[bool | None, int] = {}  # the first line with each result of _are_separate_rows
    with open_lines() as lines:
        line_number = header_line_count + 1
        try:
            for cells, record_lines in _iterate_records(lines):
                if len(record_lines) > 1:
                    if len(cells) != column_count:
                        return True
                    multiline_results.setdefault(_are_separate_rows(record_lines), line_number)
                line_number += len(record_lines)
        except csv.Error:
            return True
    if not multiline_results:
        return not has_escaped_quote
    if False in multiline_results:
        return False
    if True in multiline_results and not has_escaped_quote:
        return True
    raise UserError(
        f"{name}, line {min(multiline_results.values())}: a quotation mark opens a cell that spans several lines, "
        "each of which is also a complete row. Save the file as JSON Lines or Parquet"
    )


def _split_cells(line: str) -> list[str]:
    return line.rstrip("\n").split("\t")


def _iterate_records(lines: Iterable[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each record under CSV quoting, with the lines that it spans."""
    record_lines: list[str] = []

    def collect_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    for cells in csv.reader(collect_lines(), delimiter="\t", strict=True):
        yield cells, record_lines.copy()
        record_lines.clear()


def _are_separate_rows(record_lines: list[str]) -> bool | None:
    """True if a column is numeric on every line; False if the lines cannot be rows; None if that is ambiguous."""
    rows = [_split_cells(line) for line in record_lines if line.strip()]
    if len(rows[0]) == 1:
        return False
    if any(all(map(_is_number, column)) for column in zip(*rows, strict=True)):
        return True
    is_indented_text = bool(rows[0][0]) and not any(row[0] for row in rows[1:])
    return False if is_indented_text or any(map(_is_number, rows[0] + rows[-1])) else None


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", cell))
