"""Arguments and options that several commands share."""

from typing import Annotated

import typer

RunFileArgument = Annotated[str, typer.Argument(metavar="RUN.yaml", help="The run file.")]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to it, by dotted key.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CheckpointArgument = Annotated[
    str, typer.Argument(help="A run directory or a checkpoint of any format; a path or a URL.")
]
