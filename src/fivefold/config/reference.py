"""Prints the run file's reference page from the types. `make docs` saves it."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from fivefold.config.schema import RunConfig
from fivefold.config.section import ConfigSection

_PAGE_HEADER = """# The run file

A run file is YAML. `KEY=VALUE` on the command line overrides it by dotted key, as in `optimizer.lr=1e-3`. An unknown
key is an error that names the nearest known one. Paths are relative to the working directory.

<!-- Made by `make docs` from the types in src/fivefold/config. -->"""


def _format_section(section: type[ConfigSection], heading: str) -> Iterator[str]:
    yield f"\n## {heading}\n\n| Key | Default | Meaning |\n|---|---|---|"
    subsections = {}
    for key, field in section.model_fields.items():
        field_type = field.annotation
        if field.default is None and get_args(field_type):  # unwrap `Section | None`
            field_type = get_args(field_type)[0]
        if isinstance(field_type, type) and issubclass(field_type, ConfigSection):
            subheading = key if section is RunConfig else f"{heading}.{key}"
            subsections[subheading] = field_type
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
        description = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            choices = ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
            description = f"One of {choices}. {description}"
        yield f"| `{key}` | {default} | {description} |"
    for subheading, subsection in subsections.items():
        yield from _format_section(subsection, subheading)


if __name__ == "__main__":
    print(_PAGE_HEADER, *_format_section(RunConfig, "Top level"), sep="\n")
