"""`fivefold profile`."""

import json
from typing import Annotated

import typer

import fivefold
from fivefold.cli.arguments import JsonOption, OverridesArgument, RunFileArgument
from fivefold.cli.output import format_table, print_on_main_process
from fivefold.utils.garbage_collection import redirect_stdout_to_stderr


def profile_run(
    run: RunFileArgument,
    overrides: OverridesArgument = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Steps to time, after one that warms up.")] = 3,
    out: Annotated[
        str | None, typer.Option(metavar="DIRECTORY", help="Default: profile, in the run's directory.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a few steps: time by part, a trace and memory over time. No checkpoint is written."""
    from fivefold.tools import profiling

    with redirect_stdout_to_stderr():  # the tracer and NCCL write to standard output
        result = profiling.profile_run(fivefold.load_config(run, overrides or ()), steps, out)
    if result is None:
        return
    if as_json:
        print_on_main_process(json.dumps(result.to_dict()))
        return
    print_on_main_process(result.title)
    print_on_main_process("\n" + format_table(*result.build_time_table()))
    print_on_main_process("\n" + format_table(*result.build_comparison_table()))
    print_on_main_process(f"\nMemory through a step: {result.page_path}" if result.page_path else "")
    print_on_main_process(f"For ui.perfetto.dev: {' '.join(result.trace_paths)}")
