"""`fivefold verify`."""

from typing import Annotated

import typer

import fivefold
from fivefold.cli.arguments import OverridesArgument, RunFileArgument
from fivefold.cli.output import print_on_main_process
from fivefold.utils.errors import UserError

_MAX_PRINTED_ERRORS = 5


def verify_layout(
    run: RunFileArgument,
    overrides: OverridesArgument = None,
    shrink: Annotated[bool | None, typer.Option(help="Make the model small. Default: if it would not fit.")] = None,
    tolerance: Annotated[float, typer.Option(help="The largest relative error that passes.")] = 1e-4,
) -> None:
    """Compare every gradient under this layout with one unfused process."""
    config = fivefold.load_config(run, overrides or ())
    result = fivefold.verify(config, shrink, tolerance)
    shrink_note = ", on a shrunken model" if result.shrunk else ""
    print_on_main_process(f"{result.layout}, in fp32{shrink_note}. The worst relative errors:")
    for name, error in list(result.errors.items())[:_MAX_PRINTED_ERRORS]:
        print_on_main_process(f"  {error:8.1e}  {name}")
    value_count = len(result.errors)
    failure_count = sum(error > tolerance for error in result.errors.values())
    if failure_count:
        raise UserError(f"{failure_count} of {value_count} values differ from one process's by more than {tolerance:g}")
    print_on_main_process(f"Passed: the loss, the norm and all {value_count - 2} gradients are within {tolerance:g}.")
