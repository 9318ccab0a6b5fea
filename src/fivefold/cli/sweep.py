"""`fivefold sweep`."""

from typing import Annotated

import typer

from fivefold.cli.arguments import JsonOption, OverridesArgument, RunFileArgument
from fivefold.cli.output import print_escaped
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_values


def _parse_learning_rates(text: str) -> list[float]:
    items = text.strip("[] ").replace(",", " ").split()
    try:
        return [float(item) for item in items]
    except ValueError:
        raise UserError(f"--lr takes numbers with commas between, as in 1e-3,3e-3,1e-2, and got '{text}'") from None


def sweep_learning_rates(
    run: RunFileArgument,
    overrides: OverridesArgument = None,
    lr: Annotated[
        str | None, typer.Option(metavar="LIST", help="As in 1e-3,1e-2. Default: 7 from 3e-4 to 0.3.")
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(help="A model.source, or keys as in hidden_size=256,num_attention_heads=4. May be repeated."),
    ] = None,
    extrapolate: Annotated[
        float | None, typer.Option(metavar="PARAMETERS", help="Predict the attention logit at this size, as in 7e9.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page with the plots.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Train at several learning rates, and tell how much the rate matters. Run again, it resumes."""
    from pydantic_core import to_json

    from fivefold import load_config
    from fivefold.report.page import write_page
    from fivefold.tools import sweep

    learning_rates = sweep.DEFAULT_LEARNING_RATES if lr is None else _parse_learning_rates(lr)
    result = sweep.run_sweep(load_config(run, overrides or ()), learning_rates, size or (), extrapolate)
    if as_json:
        typer.echo(to_json(redact_values(result.to_dict()), inf_nan_mode="null"))
    else:
        for title, table in result.build_tables():
            print_escaped(f"\n{title}")
            for row in [table.columns, *table.rows]:
                print_escaped("  {:>8}  {:<24}  {}".format(*row).rstrip())
    if html:
        write_page(html, "Learning-rate sweep", result.build_page())
