"""Builds a RunConfig from a run file or a dict, and KEY=VALUE overrides."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from fivefold.config.schema import RunConfig, expand_auto_parallel
from fivefold.utils.errors import UserError

ConfigLike = RunConfig | Mapping[str, Any] | str | os.PathLike[str]


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a duplicate key, which in PyYAML would silently overwrite the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 parses 3e-4 as a string, because it has no dot.
_UniqueKeyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789"
)


def load_config(source: ConfigLike, overrides: Iterable[str] = ()) -> RunConfig:
    if isinstance(source, RunConfig):
        tree = source.model_dump()
    elif isinstance(source, Mapping):
        tree = copy.deepcopy(dict(source))
    else:
        tree = _read_run_file(Path(source))
    for override in overrides:
        _apply_override(tree, override)
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        raise UserError(format_validation_error(error)) from None


def _read_run_file(path: Path) -> dict[str, Any]:
    try:
        tree = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read the run file {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a run file: it must hold keys such as 'model:' and 'data:'")
    return tree


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}{_describe_invisible_character(text)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: {str(error).splitlines()[0]}") from None


def _describe_invisible_character(text: str | bytes) -> str:
    """YAML reports a no-break space, which text copied from a web page has, as an error on a later line."""
    lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).split("\n")
    for line_number, line in enumerate(lines, 1):
        if "\N{NO-BREAK SPACE}" in line:
            return f". Line {line_number} has a no-break space (U+00A0): replace it with a space"
    return ""


def _apply_override(tree: dict[str, Any], override: str) -> None:
    dotted_key, equals, text = override.partition("=")
    if not equals or not dotted_key or "://" in dotted_key:
        raise UserError(f"'{override}' is not an override: write KEY=VALUE, as in optimizer.lr=1e-3")
    *section_names, key = dotted_key.split(".")
    for section_name in section_names:
        if tree.get(section_name) is None:
            tree[section_name] = {}
        if section_name == "parallel":
            tree[section_name] = expand_auto_parallel(tree[section_name])
        tree = tree[section_name]
        if not isinstance(tree, dict):
            raise UserError(f"cannot set {dotted_key}: '{section_name}' has no keys under it")
    if dotted_key in ("batch.global_size", "batch.global_tokens"):  # either replaces the other
        tree.pop("global_tokens" if key == "global_size" else "global_size", None)
    # A bare glob starts with YAML's alias indicator.
    tree[key] = text if text.startswith("*") else parse_yaml(text, f"the override '{override}'")


def format_validation_error(error: ValidationError) -> str:
    """Return one line for each invalid key. A key with a union type has one error for each member type."""
    reasons_by_key: dict[tuple[str, str], list[str]] = {}
    for detail in error.errors():
        path = [str(part) for part in detail["loc"] if not re.match(r"constrained-|literal\[|bool$", str(part))]
        key = ".".join(path) or "run file"
        input_note = "" if detail["type"] in ("missing", "value_error") else f" (got {detail['input']!r})"
        reason = "is required" if detail["type"] == "missing" else detail["msg"]
        reason = re.sub(r"^(Value error, |Input )| or instance of \w+", "", reason)
        reasons_by_key.setdefault((key, input_note), []).append(reason)
    lines = [f"{key}: {', or '.join(reasons)}{input_note}" for (key, input_note), reasons in reasons_by_key.items()]
    return "\n".join(lines)
