"""`fivefold train`."""

from typing import Annotated

import typer

import fivefold
from fivefold.cli.arguments import OverridesArgument, RunFileArgument
from fivefold.cli.output import is_main_process, print_on_main_process
from fivefold.utils.errors import escape_unprintable


def train_model(
    run: RunFileArgument,
    overrides: OverridesArgument = None,
    deepspeed: Annotated[
        str | None, typer.Option(metavar="FILE", help="A DeepSpeed JSON config, applied before the overrides.")
    ] = None,
) -> None:
    """Train a model. Run again, it resumes."""
    config = fivefold.load_config(run, overrides or ())
    if deepspeed:
        from fivefold.training.deepspeed_translation import apply_deepspeed_config

        config, notes = apply_deepspeed_config(config, deepspeed)
        config = fivefold.load_config(config, overrides or ())
        if is_main_process():
            for note in notes:
                typer.echo(escape_unprintable(note), err=True)
    result = fivefold.train(config)
    print_on_main_process(f"Step {result.step} is saved in {result.checkpoint}")
