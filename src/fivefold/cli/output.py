"""Console output that several commands share."""

from collections.abc import Sequence

import typer

from fivefold.utils.errors import escape_unprintable


def is_main_process() -> bool:
    """Whether this process is rank 0 of a launcher's job, or was started without a launcher."""
    from fivefold.distributed.rank_info import read_launcher_rank_info

    rank_info = read_launcher_rank_info()
    return not rank_info or rank_info.rank == 0


def print_escaped(text: str) -> None:
    typer.echo(escape_unprintable(text))


def print_on_main_process(text: str) -> None:
    if is_main_process():
        print_escaped(text)


def format_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Left-align the columns whose first row holds a string, and right-align the numeric ones."""
    lines = [list(columns)]
    for row in rows:
        lines.append([cell if isinstance(cell, str) else f"{cell:,}" for cell in row])
    for column_index, first_cell in enumerate(rows[0]):
        column_width = max(len(line[column_index]) for line in lines)
        align = str.ljust if isinstance(first_cell, str) else str.rjust
        for line in lines:
            line[column_index] = align(line[column_index], column_width)
    return "\n".join("  ".join(line).rstrip() for line in lines)
