"""Names of the files in a run's output directory, and checks that existing ones were written by a run."""

import json
import math

import yaml

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.utils.errors import UserError

METRICS = "metrics.jsonl"
SIGNALS = "signals.jsonl"
EVENTS = "events.jsonl"
LOG_FILE_NAMES = {METRICS, SIGNALS, EVENTS}
RUN_FILE = "run.yaml"
FALLBACK_RUN_FILE = "run.resolved.yaml"
"""Holds the resolved config where RUN_FILE is the user's own."""
_RESOLVED_SECTIONS = {"model", "data", "batch", "optimizer", "schedule", "parallel", "checkpoint", "monitor"}


def find_resolved_run_file(output: StoragePath) -> StoragePath:
    """Returns the file that holds the run's resolved config."""
    return output / (FALLBACK_RUN_FILE if (output / FALLBACK_RUN_FILE).is_file() else RUN_FILE)


def choose_resolved_run_file(output: StoragePath) -> StoragePath:
    """Returns the file to write the resolved config to. Raises if a run would change a file that no run wrote."""
    names = set(output.list_names())
    run_file = find_resolved_run_file(output)
    is_generated = run_file.name in names and _is_resolved_config(run_file)
    if run_file.name == FALLBACK_RUN_FILE and not is_generated:
        raise _make_conflict_error(run_file)
    if not is_generated:
        for name in sorted(names & LOG_FILE_NAMES):
            lines = (output / name).read_bytes().splitlines(keepends=True)
            if lines and all(math.isinf(parse_step(line)) for line in lines):
                raise _make_conflict_error(output / name)
    # With no metrics beside it, even a resolved config is the user's copy.
    is_users_file = run_file.name in names and not (is_generated and METRICS in names)
    return output / FALLBACK_RUN_FILE if is_users_file else run_file


def format_resolved_config(config: object) -> bytes:
    return yaml.safe_dump(config, sort_keys=False).encode()


def parse_step(line: bytes) -> float:
    """Returns infinity for a line that is truncated or is not a log record."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


def _is_resolved_config(file: StoragePath) -> bool:
    """Whether the file has every section, and no comment or formatting that a rewrite would lose."""
    if not file.is_file() or file.is_symlink():
        return False
    content = file.read_bytes()
    try:
        config = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError):
        return False
    has_all_sections = isinstance(config, dict) and config.keys() >= _RESOLVED_SECTIONS
    return has_all_sections and format_resolved_config(config) == content


def _make_conflict_error(file: StoragePath) -> UserError:
    return UserError(f"{file} was not written by a run, which would change it. Move it, or choose another `output`.")
