"""`fivefold eval`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

import fivefold
from fivefold.cli.arguments import JsonOption, OverridesArgument, RunFileArgument
from fivefold.cli.output import is_main_process, print_on_main_process
from fivefold.config.registries import TASKS
from fivefold.training.results import EVALUATION_SCHEMA
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_values


def _is_answers_file(path: Path) -> bool:
    try:
        answers = json.loads(path.read_bytes() or b"{}")
    except (OSError, ValueError):
        return False
    return isinstance(answers, dict) and all(isinstance(answer, str) for answer in answers.values())


def _check_answers_path(path: Path, has_questions: bool) -> None:
    if not has_questions or path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--answers needs task: question_answering, and a file path in an existing directory ({path})")
    if path.is_file() and not _is_answers_file(path):
        raise UserError(f"--answers would overwrite {path}, which does not hold answers. Choose another file")


def evaluate_model(
    run: RunFileArgument,
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
    answers: Annotated[Path | None, typer.Option(help="Write each question's answer to this JSON file.")] = None,
) -> None:
    """Score the newest checkpoint, else the source model, on data.validation."""
    config = fivefold.load_config(run, overrides or ())
    has_questions = TASKS[config.task].row_format == "question_answering"
    if answers:
        _check_answers_path(answers, has_questions)
    result = fivefold.evaluate(config)
    if answers and is_main_process():
        answers.write_text(json.dumps(result.answers, indent=0))
    if as_json:
        fields = {key: value for key, value in EVALUATION_SCHEMA.serialize(result).items() if value is not None}
        scores = {"loss": result.loss} | result.metrics
        finite_scores = {name: value if math.isfinite(value) else None for name, value in scores.items()}
        print_on_main_process(json.dumps(redact_values(fields) | finite_scores))
    elif result.f1 is not None:
        print_on_main_process(
            f"{result.checkpoint}: exact match {result.exact_match:.2f}, F1 {result.f1:.2f}, loss {result.loss:.5f}"
        )
    else:
        metrics = "".join(f", {name} {value:.5f}" for name, value in result.metrics.items())
        print_on_main_process(f"{result.checkpoint}: loss {result.loss:.5f} over {result.tokens:,} tokens{metrics}")
