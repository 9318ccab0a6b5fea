"""The HTML report of `fivefold plan`."""

import os

from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.pipeline_schedules import build_pipeline_schedule
from fivefold.planner import Estimate, Plan, tables
from fivefold.planner.cluster import GIB
from fivefold.planner.speed import TIME_BREAKDOWN_SCHEMA, estimate_stage_seconds
from fivefold.planner.timeline import simulate_schedule
from fivefold.report.page import Figure, FigureSelector, Heading, PagePart, Paragraph, Table, write_page

_MAX_BARS = 12
_MAX_TIMELINE_ACTIONS = 4000  # more would be too narrow to see
_ACTION_LABELS = {"F": "forward", "B": "backward", "I": "backward for the input", "W": "backward for the weights"}


def write_plan_report(path: str | os.PathLike[str], plan: Plan, tokens: float, command: str) -> None:
    """The page shows `command` followed by the fastest layout's overrides."""
    parts: list[PagePart] = [Paragraph("\n".join(tables.format_summary(plan, tokens)))]
    parts += [Paragraph(line, "warning") for line in plan.advice]
    if estimates := plan.layouts:
        parts += [
            Paragraph(" ".join([command, *estimates[0].overrides]), "code"),
            _plot_memory_breakdown(estimates[:_MAX_BARS]),
            _plot_time_breakdown(estimates[:_MAX_BARS]),
            _plot_speed_against_memory(plan),
        ]
        if timelines := _plot_timelines(estimates):
            parts += [Heading("The pipeline"), FigureSelector(timelines)]
        parts += [Heading("All layouts that fit"), _build_layout_table(estimates, tokens)]
    write_page(path, f"Plan for {plan.workload.world_size:,} devices of {plan.workload.cluster.name}", parts)


def _build_layout_table(estimates: list[Estimate], tokens: float) -> Table:
    rows = []
    for position, estimate in enumerate(estimates, 1):
        speed_cells = tables.format_speed_row(estimate, tokens)
        total_gib = tables.format_memory_row(estimate)[-1]
        rows.append([position, str(estimate.candidate), *speed_cells, total_gib, " ".join(estimate.overrides)])
    return Table(["#", "layout", *tables.SPEED_COLUMNS, "GiB", "overrides"], rows)


def _plot_stacked_bars(
    title: str, estimates: list[Estimate], components: dict[str, list[float]], **layout_overrides: object
) -> Figure:
    labels = [f"{position}. {estimate.candidate}" for position, estimate in enumerate(estimates, 1)]
    traces = [
        {"type": "bar", "orientation": "h", "name": name, "x": values, "y": labels}
        for name, values in components.items()
        if any(values)
    ]
    y_axis = {"autorange": "reversed", "automargin": True, "dtick": 1}
    layout = {"barmode": "stack", "yaxis": y_axis, "legend": {"traceorder": "normal"}}
    return Figure(title, traces, layout | layout_overrides, wide=True)


def _build_capacity_line(estimate: Estimate) -> dict[str, object]:
    x = estimate.capacity_bytes / GIB
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": {"dash": "dash", "width": 1}}


def _plot_memory_breakdown(estimates: list[Estimate]) -> Figure:
    rows = [tables.format_memory_row(estimate) for estimate in estimates]
    components = {name: [row[column] for row in rows] for column, name in enumerate(tables.MEMORY_COLUMNS[:-1])}
    title = "Memory of the fullest rank (dashed: all it has)"
    capacity_line = _build_capacity_line(estimates[0])
    return _plot_stacked_bars(title, estimates, components, xaxis={"title": {"text": "GiB"}}, shapes=[capacity_line])


def _plot_time_breakdown(estimates: list[Estimate]) -> Figure:
    breakdowns = [TIME_BREAKDOWN_SCHEMA.serialize(estimate.seconds) for estimate in estimates]
    components = {key: [breakdown[key] for breakdown in breakdowns] for key in breakdowns[0]}
    return _plot_stacked_bars("Time of a step", estimates, components, xaxis={"title": {"text": "seconds"}})


def _build_scatter_trace(name: str, estimates: list[Estimate], **marker: object) -> dict[str, object]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "marker": marker,
        "x": [tables.format_memory_row(estimate)[-1] for estimate in estimates],
        "y": [round(estimate.tokens_per_s_per_device, 1) for estimate in estimates],
        "text": [f"{estimate.candidate}\n{estimate.limit}" for estimate in estimates],
        "hovertemplate": "%{text}<br>%{y:,} tokens/s, %{x} GiB<extra></extra>",
    }


def _plot_speed_against_memory(plan: Plan) -> Figure:
    traces = []
    for zero_stage in sorted({estimate.candidate.layout.zero for estimate in plan.layouts}):
        estimates = [estimate for estimate in plan.layouts if estimate.candidate.layout.zero == zero_stage]
        traces.append(_build_scatter_trace(f"ZeRO {zero_stage}", estimates, size=7))
    traces.append(_build_scatter_trace("top pick", plan.layouts[:1], size=16, symbol="star"))
    layout = {
        "xaxis": {"title": {"text": "GiB"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": "tokens/s for each device"}, "rangemode": "tozero"},
        "shapes": [_build_capacity_line(plan.layouts[0])],
        "hovermode": "closest",
    }
    return Figure("Speed against memory", traces, layout, wide=True)


def _count_actions_per_round(layout: ParallelLayout) -> int:
    """Return an upper bound on the actions of `pp` micro-batches: each has up to three per stage."""
    return 3 * len(layout.stage_ranks) * layout.pp


def _plot_timelines(estimates: list[Estimate]) -> list[Figure]:
    """Plot the fastest layout of each pipeline schedule."""
    best_by_schedule: dict[str, tuple[int, Estimate]] = {}
    for position, estimate in enumerate(estimates, 1):
        layout = estimate.candidate.layout
        if layout.pp > 1 and _count_actions_per_round(layout) <= _MAX_TIMELINE_ACTIONS:
            best_by_schedule.setdefault(layout.schedule, (position, estimate))
    return [_plot_timeline(position, estimate) for position, estimate in best_by_schedule.values()]


def _plot_timeline(position: int, estimate: Estimate) -> Figure:
    layout = estimate.candidate.layout
    micro_batch_count, _ = estimate.workload.split_micro_batches(estimate.candidate)
    round_count = min(4, _MAX_TIMELINE_ACTIONS // _count_actions_per_round(layout))
    plotted_count = min(micro_batch_count, round_count * layout.pp)
    schedule = build_pipeline_schedule(layout, plotted_count, True)
    timeline = simulate_schedule(schedule, estimate_stage_seconds(estimate.workload, estimate.candidate))
    traces = []
    for kind, label in _ACTION_LABELS.items():
        if spans := [span for span in timeline if span.action.kind == kind]:
            traces.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": label,
                    "y": [span.rank for span in spans],
                    "base": [span.start for span in spans],
                    "x": [span.stop - span.start for span in spans],
                    "marker": {"line": {"width": 0.5, "color": "white"}},
                    "customdata": [[span.action.stage, span.action.micro_batch] for span in spans],
                    "hovertemplate": "stage %{customdata[0]}, micro-batch %{customdata[1]}",
                }
            )
    title = f"{position}. {estimate.candidate}"
    if plotted_count < micro_batch_count:
        title += f", drawn with {plotted_count} of its {micro_batch_count} micro-batches"
    figure_layout = {
        "xaxis": {"title": {"text": "seconds"}},
        "yaxis": {"title": {"text": "pipeline rank"}, "autorange": "reversed", "dtick": max(1, layout.pp // 8)},
        "barmode": "overlay",
        "bargap": 0.1,
        "hovermode": "closest",
    }
    return Figure(title, traces, figure_layout)
