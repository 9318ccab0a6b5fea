"""A run's plots. Long curves are downsampled to each bin's minimum and maximum, so one-step spikes stay visible."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fivefold.report.history import RunHistory, TimeSeries
from fivefold.report.page import Figure

_MAX_CURVE_BINS = 700  # about one per pixel
_MAX_COLUMN_BINS = 150  # of a heat map or a quantile band
_MAX_MARKERS_PER_KIND = 300
_MARKER_SYMBOLS = ("triangle-down", "x", "diamond", "square", "circle", "star", "cross", "triangle-up")
_STEP_AXIS = {"title": {"text": "step"}, "exponentformat": "none", "separatethousands": True}
_METRICS = {
    "loss": ("Loss", False),
    "grad_norm": ("Gradient norm, before clipping", True),
    "validation_loss": ("Validation loss", False),
    "exact_match": ("Exact match, %", False),
    "f1": ("F1, %", False),
    "lr": ("Learning rate", False),
    "log_z": ("Output log Z", False),
    "tokens_per_s": ("Tokens a second", False),
    "mfu": ("Share of the peak matrix rate (MFU)", False),
}
"""The title, and whether the axis is logarithmic."""


class _Signal(NamedTuple):
    title: str
    reduction: Callable[..., np.ndarray]
    """Aggregates over tensors, layers or steps."""
    is_logarithmic: bool


_SIGNALS = {
    "attention_logit": _Signal("Largest attention logit", np.nanmax, True),
    "attention_entropy": _Signal("Lowest attention entropy, nats", np.nanmin, False),
    "grad_rms": _Signal("Smallest gradient RMS", np.nanmin, True),
    "update_rms": _Signal("Largest update RMS", np.nanmax, True),
    "param_rms": _Signal("Median parameter RMS", np.nanmedian, True),
    "expert_load": _Signal("Busiest expert, over an even share", np.nanmax, False),
}
COLORS = ["#2563b8", "#e07b00", "#1a7f4b", "#c62f2f", "#7a4fc0", "#0e9aa7", "#8c613c", "#d4569b", "#6b7280"]


def plot_curves(runs: Mapping[str, RunHistory]) -> Iterator[Figure]:
    """Yield one figure per metric and signal, with one curve per run."""
    for key, (title, is_logarithmic) in _METRICS.items():
        curves = {name: run.metrics.get_column(key) for name, run in runs.items()}
        marker_traces = _build_event_markers(runs) if key == "loss" else []
        yield from _plot_overlaid_curves(title, curves, is_logarithmic, marker_traces)
    for key, signal in _SIGNALS.items():
        curves = {name: (np.zeros(0), np.zeros(0)) for name in runs}
        for name, run in runs.items():
            if series := run.signals.get(key):
                values = _mask_unplottable_values(series.values, signal)
                curves[name] = series.steps, _reduce_rows(signal.reduction, values)
        yield from _plot_overlaid_curves(signal.title, curves, signal.is_logarithmic, [])


def _plot_overlaid_curves(
    title: str,
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]],
    is_logarithmic: bool,
    marker_traces: list[dict[str, Any]],
) -> Iterator[Figure]:
    """Yield one figure, or none if no curve has a finite value."""
    traces = []
    dynamic_range = 1.0
    for index, (name, (steps, values)) in enumerate(curves.items()):
        finite_values = values[np.isfinite(values)]
        if not len(finite_values):
            continue
        indices = _find_extreme_indices(values)
        line = {"color": COLORS[index % len(COLORS)], "width": 1.5}
        mode = "lines" if len(indices) > 20 else "lines+markers"
        traces.append(
            {"x": steps[indices], "y": _round_values(values[indices]), "name": name, "mode": mode, "line": line}
        )
        if finite_values.min() > 0:
            dynamic_range = max(dynamic_range, finite_values.max() / finite_values.min())
    if not traces:
        return
    is_loss = title.lower().endswith("loss")
    y_axis: dict[str, Any] = {"rangemode": "normal" if is_loss else "tozero"}
    if is_logarithmic or (is_loss and dynamic_range > 30):  # a linear axis would let one spike flatten the curve
        y_axis = {"type": "log"}
        if 5 < dynamic_range < 300:
            y_axis["dtick"] = "D2"
    layout: dict[str, Any] = {
        "xaxis": _STEP_AXIS,
        "yaxis": y_axis,
        "showlegend": len(curves) > 1 or bool(marker_traces),
    }
    is_training_loss = title == "Loss"
    if is_training_loss:
        layout["height"] = 380
    yield Figure(title, traces + marker_traces, layout, wide=is_training_loss)


def _build_event_markers(runs: Mapping[str, RunHistory]) -> list[dict[str, Any]]:
    """Return one trace per event kind, with markers on the loss curve that show the event's message on hover."""
    markers_by_kind = defaultdict(list)
    for run in runs.values():
        steps, losses = run.metrics.get_column("loss")
        is_finite = np.isfinite(losses)
        steps = steps[is_finite]
        losses = losses[is_finite]
        if not len(steps):
            continue
        for event in run.events:
            wrapped_message = re.sub(r"(.{60}\S*) ", "\\1\n", str(event.get("message", ""))[:400])
            loss = losses[min(steps.searchsorted(event["step"]), len(steps) - 1)]
            markers_by_kind[str(event.get("kind"))].append((event["step"], float(loss), wrapped_message))
    traces = []
    for index, (kind, markers) in enumerate(markers_by_kind.items()):
        stride = -(-len(markers) // _MAX_MARKERS_PER_KIND)
        x, y, text = zip(*markers[::stride], strict=True)
        style = {"symbol": f"{_MARKER_SYMBOLS[index % len(_MARKER_SYMBOLS)]}-open", "size": 9, "color": "#1c2430"}
        hover = "step %{x}<br>%{text}<extra></extra>"
        traces.append(
            {"x": x, "y": y, "text": text, "name": kind, "mode": "markers", "marker": style, "hovertemplate": hover}
        )
    return traces


def plot_heat_maps(run: RunHistory) -> Iterator[Figure]:
    for key, signal in _SIGNALS.items():
        series = run.signals.get(key)
        if not series:
            continue
        values = _mask_unplottable_values(series.values, signal)
        columns_by_layer = defaultdict(list)
        for column, name in enumerate(series.names):
            columns_by_layer[_get_layer_name(name)].append(column)
        layer_values = [_reduce_rows(signal.reduction, values[:, columns]) for columns in columns_by_layer.values()]
        steps, binned_values = _downsample_steps(series.steps, np.stack(layer_values, 1), signal.reduction)
        cells = binned_values.T  # [layers, bins]
        layer_names = list(columns_by_layer)
        trace = {"type": "heatmap", "x": steps, "y": layer_names, "z": _round_values(cells), "colorscale": "Viridis"}
        trace["hovertemplate"] = "%{y}, step %{x}: %{z}<extra></extra>"
        if signal.is_logarithmic and np.isfinite(cells).any():
            exponents = np.log10(cells)
            finite_exponents = exponents[np.isfinite(exponents)]
            ticks = np.linspace(finite_exponents.min(), finite_exponents.max(), 5)
            tick_values = [float(f"{10**tick:.2g}") for tick in ticks]
            trace |= {"z": _round_values(exponents), "customdata": _round_values(cells)}
            trace["colorbar"] = {"tickvals": ticks, "ticktext": [f"{value:g}" for value in tick_values]}
            trace["hovertemplate"] = "%{y}, step %{x}: %{customdata}<extra></extra>"
        layout = {"xaxis": _STEP_AXIS, "yaxis": {"type": "category"}, "height": min(720, 220 + 12 * len(layer_names))}
        yield Figure(f"{signal.title}: by layer and step", [trace], layout)


def _get_layer_name(tensor_name: str) -> str:
    """Return the prefix up to the first numeric component or, if there is none, the parent module's name."""
    if match := re.match(r".*?\.\d+(?=\.|$)", tensor_name):
        return match[0]
    return tensor_name.rpartition(".")[0] or tensor_name


def plot_quantile_bands(run: RunHistory) -> Iterator[Figure]:
    """Each band is shaded between two symmetric quantiles."""
    for (module, kind), series in run.quantiles.items():
        levels = [name for name in series.names if re.fullmatch(r"\d[\d.]*(e-\d+)?", name)]
        levels.sort(key=_parse_quantile_level)
        # Outermost pair first: plotly fills from each upper edge to the preceding trace.
        drawing_order = sorted(range(len(levels)), key=lambda index: (min(index, len(levels) - 1 - index), index))
        traces = [_build_quantile_trace(series, levels, index) for index in drawing_order]
        title = f"Quantiles of {module}: {kind}"
        if non_finite_count := _count_non_finite(series):
            title += f" ({non_finite_count:,} values not finite)"
        yield Figure(title, traces, {"xaxis": _STEP_AXIS, "hovermode": "x unified", "legend": {"traceorder": "normal"}})


def _build_quantile_trace(series: TimeSeries, levels: list[str], index: int) -> dict[str, Any]:
    offset_from_middle = 2 * index + 1 - len(levels)
    reduction: Callable[..., np.ndarray] = np.nanmean
    if offset_from_middle < 0:
        reduction = np.nanmin
    elif offset_from_middle > 0:
        reduction = np.nanmax
    steps, values = _downsample_steps(series.steps, series.values[:, series.names.index(levels[index])], reduction)
    trace = {
        "x": steps,
        "y": _round_values(values),
        "name": levels[index],
        "line": {"color": COLORS[0], "width": 0.6 if offset_from_middle else 2},
        "legendrank": index,
        "mode": "lines" if len(steps) > 1 else "markers",
    }
    if offset_from_middle > 0:
        trace |= {"fill": "tonexty", "fillcolor": "rgba(37, 99, 184, 0.15)"}
    return trace


def _parse_quantile_level(name: str) -> float:
    return float(name) if name.count(".") < 2 else 0.0


def _count_non_finite(series: TimeSeries) -> int:
    _, counts = series.get_column("non_finite")
    return int(counts[np.isfinite(counts)].sum())


def _mask_unplottable_values(values: np.ndarray, signal: _Signal) -> np.ndarray:
    return np.where(values > 0, values, np.nan) if signal.is_logarithmic else values


def _reduce_rows(reduction: Callable[..., np.ndarray], values: np.ndarray) -> np.ndarray:
    """Apply `reduction` along axis 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # an all-NaN slice gives NaN, which is drawn as a gap
        return reduction(values, 1)


def _split_into_bins(values: np.ndarray, max_bin_count: int) -> np.ndarray:
    """[steps, ...] -> [bins, steps per bin, ...], padded with NaN."""
    bin_size = -(-len(values) // max_bin_count)
    padding = [(0, -len(values) % bin_size)] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding, constant_values=np.nan).reshape(-1, bin_size, *values.shape[1:])


def _downsample_steps(
    steps: np.ndarray, values: np.ndarray, reduction: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    bins = _split_into_bins(values, _MAX_COLUMN_BINS)
    return steps[:: bins.shape[1]], _reduce_rows(reduction, bins)


def _find_extreme_indices(values: np.ndarray) -> np.ndarray:
    """Return the first and last index, and the indices of each bin's finite minimum and maximum."""
    bins = _split_into_bins(values, _MAX_CURVE_BINS)
    is_finite = np.isfinite(bins)
    bin_starts = np.arange(len(bins)) * bins.shape[1]
    min_indices = bin_starts + np.where(is_finite, bins, np.inf).argmin(1)
    max_indices = bin_starts + np.where(is_finite, bins, -np.inf).argmax(1)
    return np.unique(np.concatenate([min_indices, max_indices, [0, len(values) - 1]]))


def _round_values(values: np.ndarray) -> np.ndarray:
    """Round to five significant digits, to reduce the page's size."""
    return np.array([float(f"{value:.5g}") for value in values.ravel().tolist()]).reshape(values.shape)
