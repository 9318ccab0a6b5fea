"""Progress bars of the checkpoint commands, and output that can be printed while one is displayed."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fivefold.utils.errors import escape_unprintable

if TYPE_CHECKING:
    from fivefold.checkpoint.view import ProgressCallback, ProgressFactory


def print_line(line: str) -> None:
    # typer.echo would bypass the progress bar's redirection of standard output, and overwrite the bar.
    print(escape_unprintable(line))


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(escape_unprintable(f"Note: {note}"), file=sys.stderr)


@contextmanager
def show_progress() -> Iterator["ProgressFactory"]:
    """Yield a function that starts a progress bar. No bar is drawn unless standard error is a terminal."""
    if not sys.stderr.isatty():
        from fivefold.checkpoint.view import ignore_progress

        yield ignore_progress
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as display:
        opening_task = display.add_task("Opening", total=None)

        def start_progress(label: str, total: int) -> "ProgressCallback":
            display.update(opening_task, visible=False)
            task = display.add_task(escape_unprintable(label), total=total)
            return lambda byte_count: display.advance(task, byte_count)

        yield start_progress
