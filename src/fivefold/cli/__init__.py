"""The `fivefold` command, with one module per subcommand. Heavy imports are deferred, so that `--help` starts fast."""

import sys
from contextlib import redirect_stderr
from typing import Annotated, TextIO, cast

import typer

from fivefold.cli import ckpt, doctor, evaluate, generate, plan, profile, report, sweep, train, verify
from fivefold.cli.stderr_redaction import RedactingStream
from fivefold.utils.errors import UserError, escape_unprintable, sanitize_exceptions
from fivefold.utils.garbage_collection import raise_gc_threshold
from fivefold.utils.registry import import_plugin

app = typer.Typer(
    help="Train transformers from a laptop to a cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train.train_model)
app.command("eval")(evaluate.evaluate_model)
app.command("generate")(generate.generate_text)
app.command("verify")(verify.verify_layout)
app.command("plan")(plan.plan_layouts)
app.command("profile")(profile.profile_run)
app.command("doctor")(doctor.diagnose_machine)
app.command("report")(report.write_report)
app.command("sweep")(sweep.sweep_learning_rates)
app.add_typer(ckpt.app, name="ckpt")


@app.callback()
def load_plugins(
    plugins: Annotated[
        list[str] | None,
        typer.Option("--plugin", help="A module name or .py file to import first, for its registrations. Repeatable."),
    ] = None,
) -> None:
    for plugin in plugins or ():
        import_plugin(plugin)


def main() -> None:
    raise_gc_threshold()
    try:
        with redirect_stderr(cast(TextIO, RedactingStream(sys.stderr))), sanitize_exceptions():
            app(prog_name="fivefold")
    except UserError as error:
        typer.echo(f"error: {escape_unprintable(str(error))}", err=True)
        sys.exit(2)  # exit code 1 means that `ckpt diff` found a difference
