"""Runs each page's `fivefold` commands in order, with the example run files and tiny stubs of the models they name."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
from training import fault_injection
from training.process_helpers import run_command, run_training

import fivefold
from fivefold.checkpoint import convert

ROOT = Path(__file__).parents[1]
FAST_PAGES = {
    "README.md",
    "checkpoints.md",
    "deepspeed-checkpoints.md",
    "fine-tuning.md",
    "pretraining-bert.md",
    "squad.md",
}
STUB_MODELS = {
    "llama": ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "models/wider"],
    "bert": ["google-bert/bert-base-uncased"],
}


def extract_commands(page):
    """Return the arguments of each command in `page`. Launcher and object store commands are tested elsewhere."""
    blocks = re.findall(r"```(?:sh)?\n(.*?)```", re.sub(r"(?s)```(yaml|python|json).*?```", "", page.read_text()), re.S)
    lines = [line.strip() for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match("fivefold (?!.*://)", line)]


PAGES = [
    pytest.param(page, id=page.name, marks=() if page.name in FAST_PAGES else pytest.mark.slow)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if extract_commands(page)
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace, run_directory = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("scratch")
    shutil.copytree(ROOT / "examples", workspace / "examples")
    for family, names in STUB_MODELS.items():
        (workspace / names[0]).parent.mkdir()
        bert_settings = {"data": {"tokenizer": names[0]}, "model": {"overrides": {"vocab_size": 30522}}}
        run_training(
            tiny.make_run_config(
                run_directory,
                family,
                steps=1,
                output=str(run_directory / f"{family}-run"),
                **bert_settings if family == "bert" else {},
            )
        )
        for name in names:
            convert(run_directory / f"{family}-run", workspace / name, "hf")
    for name in ("old", "ds-64-ranks"):
        convert(run_directory / "llama-run", workspace / name, "deepspeed", world_size=2, stage=2)
    (workspace / "corpus").mkdir()
    for name in ("corpus/a.jsonl", "held-out.jsonl"):
        (workspace / name).write_text("\n".join(json.dumps({"text": line}) for line in tiny.TEXT.splitlines()[:40]))
    question = {"id": "1", "question": "Who?", "context": "The fox.", "answers": [{"text": "fox", "answer_start": 4}]}
    for name in ("train-v1.1.json", "dev-v1.1.json"):
        (workspace / name).write_text(json.dumps([question]))
    (workspace / "ds_config.json").write_text(json.dumps({"train_batch_size": 2, "zero_optimization": {"stage": 2}}))
    return workspace, run_directory / "llama-run"


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_succeed(page, workspace, tmp_path):
    directory, page_commands = shutil.copytree(workspace[0], tmp_path / "home"), extract_commands(page)
    run_files = re.findall(
        r"(?s)```yaml\n(model: (?:(?!```).)*output: .*?)```", page.read_text() + (ROOT / "README.md").read_text()
    )
    (directory / "run.yaml").write_text(run_files[0])
    for name in () if any(arguments[0] == "train" for arguments in page_commands) else ("example", "a"):
        shutil.copytree(workspace[1], directory / "runs" / name)
    for arguments in page_commands:
        if page.name == "deepspeed-checkpoints.md":  # its lines are alternatives
            shutil.rmtree(directory / "new", ignore_errors=True)
        result = run_command(*arguments, patches=[fault_injection.shrink_run_files(directory, arguments[0] != "plan")])
        assert result.exit_code == 0, (arguments, result.stderr)


def test_api_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    first_cells = re.findall(r"(?m)^\| (`[^|]+) \|", reference)
    documented_names = set(re.findall(r"`(\w+)[`(]", " ".join(first_cells)))
    public_names = {*fivefold.__all__, "deepspeed"}
    assert public_names - documented_names == set()


def test_readme_table_links_every_page():
    docs_section = (ROOT / "README.md").read_text().split("\n## Docs\n")[1]
    linked_pages = set(re.findall(r"\]\(([^)#]+)", docs_section))
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert pages - linked_pages == set()
