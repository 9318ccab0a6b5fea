"""The measurements of `fivefold profile`, and their tables and HTML page."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fivefold.planner import Estimate
from fivefold.planner.cluster import GIB
from fivefold.report.page import Figure, FigureSelector, Paragraph, Table, write_page

STEP_PHASES = ("data", "forward", "head and loss", "backward", "communication", "optimizer", "other")
_MIB = 2**20


class RankProfile(NamedTuple):
    """One rank's measurements."""

    rank: int
    precision: str
    micro_size: int
    token_count: int
    """In the global batch."""
    seconds: dict[str, float]
    """The median step's time, by phase."""
    peak_bytes: int
    trace_path: str | None
    memory_curve: list[tuple[float, int]]
    """(seconds into the traced step, tensor bytes) pairs. Empty if the rank saves no trace."""
    phases: list[tuple[str, float, float]]


@dataclass(frozen=True)
class ProfileResult:
    rank_profiles: list[RankProfile]
    predicted: Estimate
    page_path: str | None
    """None if plotly is not installed."""

    @property
    def peak_bytes(self) -> int:
        """Tensor bytes on the rank that used the most memory."""
        return max(profile.peak_bytes for profile in self.rank_profiles)

    @property
    def seconds(self) -> dict[str, float]:
        """The mean over the ranks. `communication` includes waiting for a slower rank, and the pipeline's bubble."""
        return {
            phase: sum(profile.seconds[phase] for profile in self.rank_profiles) / len(self.rank_profiles)
            for phase in STEP_PHASES
        }

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def tokens_per_s(self) -> float:
        return self.rank_profiles[0].token_count / self.step_s

    @property
    def trace_paths(self) -> list[str]:
        return [profile.trace_path for profile in self.rank_profiles if profile.trace_path]

    @property
    def title(self) -> str:
        return f"{self.predicted.candidate}, {self.rank_profiles[0].precision}: {self.tokens_per_s:,.0f} tokens/s"

    def to_dict(self) -> dict[str, Any]:
        summary = {
            "peak_bytes": self.peak_bytes,
            "step_s": self.step_s,
            "tokens_per_s": self.tokens_per_s,
            "seconds": self.seconds,
            "page": self.page_path,
            "traces": self.trace_paths,
        }
        ranks = [{"peak_bytes": profile.peak_bytes, "seconds": profile.seconds} for profile in self.rank_profiles]
        return summary | {"ranks": ranks, "predicted": self.predicted.to_dict()}

    def build_time_table(self) -> tuple[list[str], list[list[object]]]:
        rows = [
            [phase, round(1e3 * seconds, 1), round(100 * seconds / self.step_s, 1)]
            for phase, seconds in self.seconds.items()
        ]
        return ["part", "ms", "%"], rows

    def build_comparison_table(self) -> tuple[list[str], list[list[object]]]:
        predicted = self.predicted
        blocked_seconds = sum(
            getattr(predicted.seconds, key) for key in ("tensor", "context", "expert", "pipeline", "bubble")
        )
        pairs = {
            "step, ms": (1e3 * self.step_s, 1e3 * predicted.step_s),
            "communication, ms": (
                1e3 * self.seconds["communication"],
                1e3 * (blocked_seconds + predicted.seconds.data),
            ),
            "optimizer, ms": (1e3 * self.seconds["optimizer"], 1e3 * predicted.seconds.optimizer),
            "peak of tensors, MiB": (self.peak_bytes / _MIB, predicted.peak_bytes / _MIB),
        }
        rows: list[list[object]] = []
        for name, (measured_value, predicted_value) in pairs.items():
            rows.append([name, round(measured_value, 1), round(predicted_value, 1)])
        return ["", "measured", "predicted"], rows

    def write_page(self) -> None:
        assert self.page_path is not None
        traced_profiles = [profile for profile in self.rank_profiles if profile.memory_curve]
        traced_profiles.sort(key=lambda profile: -profile.peak_bytes)
        memory_figures = [self._plot_memory(profile) for profile in traced_profiles]
        memory_part = FigureSelector(memory_figures) if len(memory_figures) > 1 else memory_figures[0]
        comparison = Table(*self.build_comparison_table())
        write_page(
            self.page_path, "Profile", [Paragraph(self.title), comparison, memory_part, self._plot_phase_times()]
        )

    def _plot_phase_times(self) -> Figure:
        labels = [f"rank {profile.rank}" for profile in self.rank_profiles]
        traces = []
        for phase in STEP_PHASES:
            milliseconds = [1e3 * profile.seconds[phase] for profile in self.rank_profiles]
            traces.append({"type": "bar", "name": phase, "x": labels, "y": milliseconds})
        return Figure("Time of a step", traces, {"barmode": "stack", "yaxis": {"title": {"text": "ms"}}}, wide=True)

    def _plot_memory(self, profile: RankProfile) -> Figure:
        unit, unit_bytes = ("GiB", GIB) if self.peak_bytes > 4 * GIB else ("MiB", _MIB)
        times = [1e3 * seconds for seconds, _ in profile.memory_curve]
        sizes = [byte_count / unit_bytes for _, byte_count in profile.memory_curve]
        predicted_peak = self.predicted.peak_bytes / unit_bytes
        traces: list[dict[str, Any]] = [
            {"name": "measured", "x": times, "y": sizes, "line": {"shape": "hv"}},
            {"name": "predicted peak", "x": [0, times[-1]], "y": [predicted_peak] * 2, "line": {"dash": "dash"}},
        ]
        traces = [trace | {"type": "scatter", "mode": "lines"} for trace in traces]
        for phase in STEP_PHASES:  # drawn as horizontal bars below the curve
            intervals = [(1e3 * start, 1e3 * (stop - start)) for name, start, stop in profile.phases if name == phase]
            if intervals:
                starts, durations = zip(*intervals, strict=True)
                bar_centers = [0.02 * predicted_peak] * len(intervals)
                bars = {"type": "bar", "orientation": "h", "y": bar_centers, "width": 0.04 * predicted_peak}
                traces.append(bars | {"name": phase, "base": starts, "x": durations, "hoverinfo": "name"})
        layout = {"xaxis": {"title": {"text": "ms, under the tracer"}}, "barmode": "overlay"}
        layout["yaxis"] = {"title": {"text": unit}, "rangemode": "tozero"}
        return Figure(f"Tensors on rank {profile.rank} through a step", traces, layout, wide=True)
