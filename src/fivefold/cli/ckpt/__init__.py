"""`fivefold ckpt`: inspect, verify, diff and convert checkpoints of every format."""

import typer

from fivefold.cli.ckpt.convert import convert_checkpoint
from fivefold.cli.ckpt.diff import diff_checkpoints
from fivefold.cli.ckpt.inspect import inspect_checkpoint
from fivefold.cli.ckpt.verify import verify_checkpoints

app = typer.Typer(help="Inspect, verify, compare and convert checkpoints.", no_args_is_help=True)
app.command("inspect")(inspect_checkpoint)
app.command("verify")(verify_checkpoints)
app.command("diff")(diff_checkpoints)
app.command("convert")(convert_checkpoint)
