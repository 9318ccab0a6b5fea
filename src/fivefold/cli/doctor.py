"""`fivefold doctor`."""

import json

import typer

from fivefold.cli.arguments import JsonOption
from fivefold.cli.output import print_escaped


def diagnose_machine(as_json: JsonOption = False) -> None:
    """Check this machine. Under torchrun or srun, check the cluster too. Exits with 1 if training would fail."""
    from fivefold.tools.doctor import run_diagnostics
    from fivefold.tools.doctor.finding import FINDING_SCHEMA

    findings = run_diagnostics()
    if as_json and findings:
        typer.echo(json.dumps({"findings": [FINDING_SCHEMA.serialize(finding) for finding in findings]}))
    else:
        for finding in findings:
            print_escaped(f"{finding.level:<8}{finding.check:<16}{finding.detail}")
            if finding.fix:
                print_escaped(f"{'':<24}Fix: {finding.fix}")
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(1)
