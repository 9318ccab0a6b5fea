"""`fivefold plan`."""

import json
import math
import shlex
from typing import Annotated

import typer

import fivefold
from fivefold.cli.arguments import JsonOption, OverridesArgument, RunFileArgument
from fivefold.cli.output import format_table, print_on_main_process
from fivefold.utils.errors import UserError

_LAYOUT_OVERRIDE_PREFIXES = ("parallel.", "batch.micro_size=", "recompute=")


def _parse_token_count(text: str) -> float:
    from fivefold.planner.tables import COUNT_SUFFIXES

    multiplier = COUNT_SUFFIXES.get(text[-1:].upper())
    digits = text[:-1] if multiplier else text
    try:
        token_count = float(digits.replace(",", "")) * (multiplier or 1)
    except ValueError:
        token_count = math.nan
    if not 1 <= token_count <= 1e20:
        raise UserError(f"--tokens is '{text}': write a number of tokens, such as 300B, 15T or 2e9")
    return token_count


def plan_layouts(
    run: RunFileArgument,
    overrides: OverridesArgument = None,
    cluster: Annotated[str, typer.Option(metavar="NAME_OR_FILE", help="Such as h100, a100 or aws-p5.")] = "local",
    devices: Annotated[int | None, typer.Option(help="Default: one node.")] = None,
    tokens: Annotated[str | None, typer.Option(help="For days and cost, such as 15T. Default: the run's.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to print. --json has all.")] = 8,
    as_json: JsonOption = False,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page.")] = None,
) -> None:
    """Rank the layouts of a run by predicted speed. Keys given as KEY=VALUE are not searched."""
    from fivefold import planner
    from fivefold.planner import tables

    overrides = overrides or []
    token_budget = None if tokens is None else _parse_token_count(tokens)
    fixed_keys = [override.partition("=")[0] for override in overrides]
    plan = planner.plan_layouts(fivefold.load_config(run, overrides), cluster, devices, fixed_keys)
    token_budget = token_budget or plan.total_tokens
    non_layout_overrides = [override for override in overrides if not override.startswith(_LAYOUT_OVERRIDE_PREFIXES)]
    train_command = shlex.join(["fivefold", "train", run, *non_layout_overrides])
    if html is not None:
        from fivefold.report.plan_report import write_plan_report

        write_plan_report(html, plan, token_budget, train_command)
    if as_json:
        print_on_main_process(json.dumps(plan.to_dict(token_budget)))
    else:
        print_on_main_process("\n".join(tables.format_summary(plan, token_budget)))
    if not plan.layouts:
        raise UserError("\n".join(plan.advice))
    if as_json:
        return

    speed_rows = []
    memory_rows = []
    override_rows = []
    for position, layout in enumerate(plan.layouts[:top], 1):
        speed_rows.append([position, str(layout.candidate), *tables.format_speed_row(layout, token_budget)])
        memory_rows.append([position, *tables.format_memory_row(layout)])
        override_rows.append([position, " ".join(layout.overrides)])
    best_layout = plan.layouts[0]
    print_on_main_process("\n" + format_table(["#", "layout", *tables.SPEED_COLUMNS], speed_rows))
    print_on_main_process(f"\nGiB on the fullest rank, which has {best_layout.capacity_bytes / 2**30:,.1f}:")
    print_on_main_process(format_table(["#", *tables.MEMORY_COLUMNS], memory_rows))
    print_on_main_process("\n" + format_table(["#", "overrides"], override_rows))
    print_on_main_process(f"\n{train_command} {' '.join(best_layout.overrides)}")
