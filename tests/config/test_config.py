"""Run file parsing and validation, the example run files, and the generated reference."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fivefold import UserError, load_config

REPOSITORY_ROOT = Path(__file__).parents[2]
BASE_RUN_FILE = "model:\n  source: my model\ndata:\n  train: é/*.jsonl\n\noptimizer: {lr: 3e-4}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_config_is_independent_of_encoding_and_line_ending(encoding, line_ending, tmp_path):
    (tmp_path / "run.yaml").write_bytes(BASE_RUN_FILE.replace("\n", line_ending).encode(encoding))
    config = load_config(tmp_path / "run.yaml", ["parallel.dp=2", "data.validation=*.txt", "optimizer.eps=1E-6"])
    assert (config.model.source, config.data.train[0].path, config.optimizer.lr) == ("my model", "é/*.jsonl", 3e-4)
    assert (config.parallel.dp, config.data.validation[0].path, config.optimizer.eps) == (2, "*.txt", 1e-6)
    assert load_config(yaml.safe_load(yaml.safe_dump(config.model_dump(mode="json")))) == config


@pytest.mark.parametrize(
    ("extra_line", "message"),
    [
        ("stpes: 5", "unknown key 'stpes'; the nearest known one is 'steps'"),
        ("lr: 5", "nearest known one is 'optimizer.lr'"),
        ("optimizer: {}", "line 7: the key 'optimizer' appears twice"),
        ("steps: -1", "steps: should be greater than 0"),
        ("z_loss: .nan", "z_loss"),
        ("seed: [", "line"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_invalid_run_file_error_names_the_cause(extra_line, message, tmp_path):
    (tmp_path / "run.yaml").write_text(BASE_RUN_FILE + extra_line)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_example_run_files_load(path):
    assert load_config(path).output


@pytest.mark.parametrize(
    "page", sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name
)
def test_documentation_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_run_file_reference_is_up_to_date():
    generated_reference = subprocess.run(
        [sys.executable, "-m", "fivefold.config.reference"], capture_output=True, text=True
    ).stdout
    assert (REPOSITORY_ROOT / "docs/run-file.md").read_text() == generated_reference, "run `make docs`"


def test_syntax_error_names_a_no_break_space(tmp_path):
    (tmp_path / "run.yaml").write_text("model:\n  source:\N{NO-BREAK SPACE}model\n  init: random\n")
    with pytest.raises(UserError, match="Line 2 has a no-break space"):
        load_config(tmp_path / "run.yaml")
