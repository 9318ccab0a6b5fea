"""`fivefold report`."""

from typing import Annotated

import typer

from fivefold.cli.output import print_escaped


def write_report(
    outputs: Annotated[list[str], typer.Argument(metavar="OUTPUT...", help="Folders of runs, or of a sweep.")],
    html: Annotated[str, typer.Option(metavar="FILE", help="The page to write.")] = "report.html",
) -> None:
    """Write one offline page on a live or finished run, or on several side by side."""
    from fivefold.report.run_report import write_run_report

    for summary in write_run_report(outputs, html):
        print_escaped(f"{summary.lead} {summary.text}")
    print_escaped(f"Wrote {html}")
