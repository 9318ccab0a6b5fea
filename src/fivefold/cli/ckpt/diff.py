"""`fivefold ckpt diff`."""

from typing import Annotated

import typer

from fivefold.cli.arguments import CheckpointArgument
from fivefold.cli.ckpt.progress import print_line, print_notes, show_progress


def diff_checkpoints(
    a: CheckpointArgument,
    b: Annotated[str, typer.Argument(help="Another.")],
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Ignore the moments and the step.")] = False,
) -> None:
    """Compare two checkpoints tensor by tensor. Exits 0 if they are equal and 1 if they differ."""
    from fivefold.checkpoint import inspection, open_checkpoint

    with show_progress() as start_progress:
        checkpoint_a = open_checkpoint(a)
        checkpoint_b = open_checkpoint(b)
        differences = inspection.diff_checkpoints(
            checkpoint_a, checkpoint_b, weights_only=weights_only, start_progress=start_progress
        )
    print_notes(checkpoint_a.notes + checkpoint_b.notes)
    for key, description in differences:
        print_line(f"{key}: {description}")
    print_line(f"Differences: {len(differences):,}." if differences else "Equal.")
    raise typer.Exit(1 if differences else 0)
