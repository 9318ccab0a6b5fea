"""`fivefold report`: one page on a run, or on several side by side."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from fivefold.report import figures
from fivefold.report.history import RunHistory, find_run_directories, read_history
from fivefold.report.page import FigureSelector, Heading, PagePart, Paragraph, Table, write_page
from fivefold.report.run_status import summarize_run_status
from fivefold.utils.redaction import redact_url

_MAX_EVENTS_PER_KIND = 100
_MAX_LISTED_ITEMS = 20  # data rows or tokens of one event


def write_run_report(outputs: Sequence[str], path: str | os.PathLike[str]) -> list[Paragraph]:
    """Write the page, and return each run's status."""
    directories_by_url = {}
    for output in outputs:
        for directory in find_run_directories(output):
            directories_by_url[redact_url(str(directory))] = directory
    common_parent = posixpath.commonpath([f"/{posixpath.dirname(url)}" for url in directories_by_url])
    runs = {
        posixpath.relpath(f"/{url}", common_parent): read_history(directory)
        for url, directory in directories_by_url.items()
    }
    if len(outputs) == 1:
        runs = dict(sorted(runs.items(), key=lambda item: _get_sweep_sort_key(item[1])))
    has_several_runs = len(runs) > 1
    statuses = [summarize_run_status(run, name if has_several_runs else "") for name, run in runs.items()]
    parts: list[PagePart] = [*statuses]
    if has_several_runs:
        parts.append(_build_comparison_table(runs))
    parts += figures.plot_curves(runs)
    for name, run in runs.items():
        parts += _build_run_details(run, f"{name}: " if has_several_runs else "")
    write_page(path, next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs", parts)
    return statuses


def _get_sweep_sort_key(run: RunHistory) -> tuple[str, float]:
    """Order by the parent directory, which a sweep names after the model size, and then by learning rate."""
    lr = _flatten_config(run.config).get("optimizer.lr")
    return str(run.directory.parent), lr if isinstance(lr, int | float) else 0


def _flatten_config(config: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            settings |= _flatten_config(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def _build_comparison_table(runs: Mapping[str, RunHistory]) -> Table:
    """Tabulate each run's results, and the settings that differ between the runs."""
    configs = [_flatten_config(run.config) for run in runs.values()]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output")
    differing_keys = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    rows = []
    for (name, run), config in zip(runs.items(), configs, strict=True):
        results = [f"{run.last_step:,}", format_number(run.final_loss), format_number(run.max_attention_logit)]
        settings = [config.get(key, "") for key in differing_keys]
        rows.append([name, *results, *settings])
    return Table(["Run", "Steps", "Final loss", "Largest attention logit", *differing_keys], rows)


def format_number(value: float) -> str:
    return re.sub("nan|inf", "none", f"{value:.4g}")


def _build_run_details(run: RunHistory, prefix: str) -> Iterator[PagePart]:
    figure_groups = [list(figures.plot_heat_maps(run)), list(figures.plot_quantile_bands(run))]
    selectors = [FigureSelector(group) for group in figure_groups if group]
    if selectors:
        yield Heading(f"{prefix}Inside the model")
        yield from selectors
    if run.events:
        yield Heading(f"{prefix}Events")
        yield from _build_event_table(run)
    if run.unreadable_line_count:
        yield Paragraph(
            f"{run.unreadable_line_count:,} lines in {run.directory} could not be read, and are left out.", "warning"
        )
    if run.config and not prefix:
        yield Heading("Run file")
        yield Paragraph(yaml.safe_dump(run.config, sort_keys=False, default_flow_style=None, width=140).strip(), "code")


def _build_event_table(run: RunHistory) -> Iterator[PagePart]:
    """List the first and the last events of each kind, so that a frequent kind does not displace the others."""
    total_counts = Counter(str(event.get("kind")) for event in run.events)
    seen_counts: Counter[str] = Counter()
    rows = []
    for event in run.events:
        kind = str(event.get("kind"))
        seen_counts[kind] += 1
        position_from_end = total_counts[kind] - seen_counts[kind] + 1
        if min(seen_counts[kind], position_from_end) <= _MAX_EVENTS_PER_KIND // 2:
            description = "\n".join([str(event.get("message", "")), *_describe_event_data(event)])
            rows.append([event["step"], kind, description])
    yield Table(["Step", "Kind", "What happened"], rows)
    if len(rows) < len(run.events):
        yield Paragraph(f"{len(run.events) - len(rows):,} more are in events.jsonl.")


def _describe_event_data(event: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for the data rows, and a line for the tokens, that `event` names as its cause."""
    if rows := _get_dict_list(event, "rows"):
        locations = [f"{row.get('source')} {_format_row_range(row.get('rows'))}" for row in rows[:_MAX_LISTED_ITEMS]]
        if len(rows) > _MAX_LISTED_ITEMS:
            locations.append(f"and {len(rows) - _MAX_LISTED_ITEMS:,} more")
        yield "Rows: " + ", ".join(locations)
    if tokens := _get_dict_list(event, "tokens"):
        texts = [repr(token.get("text")) for token in tokens[:_MAX_LISTED_ITEMS]]
        yield "Tokens that set the batch apart: " + " ".join(texts)


def _get_dict_list(event: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    items = event.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _format_row_range(row_range: Any) -> str:
    if not isinstance(row_range, list):
        return str(row_range)
    return "-".join(dict.fromkeys(map(str, row_range)))
