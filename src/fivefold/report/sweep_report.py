"""A sweep's results: the loss's sensitivity to the learning rate, and the growth of attention logits with size.

Both measures are from Wortsman et al., "Small-scale proxies for large-scale Transformer training instabilities" (2023).
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fivefold.report.figures import COLORS
from fivefold.report.page import Figure, Heading, PagePart, Paragraph, Table
from fivefold.report.run_report import format_number
from fivefold.utils.record_schema import RecordSchema

DIVERGENT_LOGIT = 1e4
"""In that paper, every run whose attention logits passed this diverged."""


@dataclass(frozen=True)
class Trial:
    lr: float
    initial_loss: float
    final_loss: float
    """NaN if the run diverged."""
    attention_logit: float
    """The maximum over the run."""
    output: str

    @property
    def counted_loss(self) -> float:
        """`final_loss`, capped at `initial_loss`: a run that did not improve counts the same however high it ended."""
        return self.final_loss if self.final_loss < self.initial_loss else self.initial_loss


TRIAL_SCHEMA = RecordSchema(
    Trial,
    {
        "lr": "lr",
        "initial_loss": "initial_loss",
        "final_loss": "final_loss",
        "attention_logit": "attention_logit",
        "output": "output",
    },
)


@dataclass(frozen=True)
class ModelSizeResult:
    name: str
    parameter_count: int
    trials: list[Trial]

    @property
    def best_trial(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.counted_loss)

    @property
    def lr_sensitivity(self) -> float:
        return statistics.fmean(trial.counted_loss for trial in self.trials) - self.best_trial.counted_loss


@dataclass(frozen=True)
class SweepResult:
    sizes: list[ModelSizeResult]
    """Each has the same learning rates, in ascending order."""
    target_parameter_count: float
    """The number of parameters to extrapolate to."""

    def _fit_logit_curve(self, lr_index: int, parameter_counts: Sequence[float] | np.ndarray) -> np.ndarray | None:
        """Fit log(logit) as a quadratic in log(parameter count), and return the logits at `parameter_counts`.

        The result is None if fewer than three distinct sizes have a positive logit for trial `lr_index`.
        """
        points = []
        for size in self.sizes:
            logit = size.trials[lr_index].attention_logit
            if logit > 0:
                points.append((size.parameter_count, logit))
        if len({parameter_count for parameter_count, _ in points}) < 3:
            return None
        log_counts, log_logits = np.log(points).T
        with np.errstate(over="ignore"):
            quadratic = np.polynomial.Polynomial.fit(log_counts, log_logits, 2)
            return np.exp(quadratic(np.log(parameter_counts)))

    @property
    def predicted_logits(self) -> dict[float, float]:
        logits_by_lr = {}
        for lr_index, trial in enumerate(self.sizes[0].trials):
            curve = self._fit_logit_curve(lr_index, [self.target_parameter_count])
            if curve is not None:
                logits_by_lr[trial.lr] = float(curve[0])
        return logits_by_lr

    def to_dict(self) -> dict[str, Any]:
        sizes = [
            {
                "name": size.name,
                "parameters": size.parameter_count,
                "trials": [TRIAL_SCHEMA.serialize(trial) for trial in size.trials],
                "lr_sensitivity": size.lr_sensitivity,
                "best_lr": size.best_trial.lr,
            }
            for size in self.sizes
        ]
        predicted = [{"lr": lr, "attention_logit": logit} for lr, logit in self.predicted_logits.items()]
        return {
            "version": 1,
            "sizes": sizes,
            "extrapolation": {"parameters": self.target_parameter_count, "rates": predicted},
        }

    def build_tables(self) -> Iterator[tuple[str, Table]]:
        for size in self.sizes:
            rows = []
            for trial in size.trials:
                final_loss = "diverged" if math.isnan(trial.final_loss) else f"{trial.final_loss:.4f}"
                rows.append([f"{trial.lr:g}", final_loss, format_number(trial.attention_logit)])
            title = f"{size.parameter_count:,} parameters ({size.name}): LR sensitivity {size.lr_sensitivity:.4f}"
            has_improved = size.best_trial.final_loss < size.best_trial.initial_loss
            title += f", best at lr {size.best_trial.lr:g}" if has_improved else ", but no rate lowered the loss"
            yield title, Table(["lr", "final loss", "largest attention logit"], rows)
        if predicted := self.predicted_logits:
            rows = [
                [f"{lr:g}", f"{logit:.3g}", "likely to diverge: set model.qk_norm" if logit > DIVERGENT_LOGIT else ""]
                for lr, logit in predicted.items()
            ]
            yield (
                f"Extrapolated to {self.target_parameter_count:,.0f} parameters",
                Table(["lr", "largest attention logit", ""], rows),
            )

    def build_page(self) -> Iterator[PagePart]:
        yield Paragraph(
            "LR sensitivity is the mean, over the rates, of how far a run ends above the best one. "
            "A run that ends worse than it began counts as its initial loss."
        )
        learning_rates = [trial.lr for trial in self.sizes[0].trials]
        lr_axis = {
            "type": "log",
            "title": {"text": "learning rate"},
            "tickvals": learning_rates,
            "ticktext": [f"{lr:g}" for lr in learning_rates],
        }
        loss_traces = []
        logit_traces = []
        for size in self.sizes:
            name = f"{size.parameter_count:,} parameters"
            loss_traces.append({"x": learning_rates, "y": [trial.counted_loss for trial in size.trials], "name": name})
            logit_traces.append(
                {"x": learning_rates, "y": [trial.attention_logit for trial in size.trials], "name": name}
            )
        yield Figure("Final loss", loss_traces, {"xaxis": lr_axis})
        yield Figure("Largest attention logit", logit_traces, {"xaxis": lr_axis, "yaxis": {"type": "log"}})
        if self.predicted_logits:
            yield self._plot_extrapolation(learning_rates)
        for title, table in self.build_tables():
            yield from (Heading(title), table)

    def _plot_extrapolation(self, learning_rates: list[float]) -> Figure:
        measured_counts = [size.parameter_count for size in self.sizes]
        all_counts = [*measured_counts, self.target_parameter_count]
        curve_counts = np.geomspace(min(all_counts), max(all_counts), 40)
        traces = []
        for lr_index, lr in enumerate(learning_rates):
            style = {
                "legendgroup": str(lr_index),
                "name": f"lr {lr:g}",
                "line": {"color": COLORS[lr_index % len(COLORS)]},
            }
            logits = [size.trials[lr_index].attention_logit for size in self.sizes]
            traces.append({"x": measured_counts, "y": logits, "mode": "markers"} | style)
            if (curve := self._fit_logit_curve(lr_index, curve_counts)) is not None:
                traces.append({"x": curve_counts, "y": curve, "mode": "lines", "showlegend": False} | style)
        layout = {"xaxis": {"type": "log", "title": {"text": "parameters"}}, "yaxis": {"type": "log"}, "height": 400}
        return Figure("Largest attention logit by size, with quadratic fits", traces, layout, wide=True)
