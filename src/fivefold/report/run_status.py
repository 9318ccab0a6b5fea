"""Classifies a run's stability, from its losses and the monitor's events."""

import math
from collections import Counter
from typing import Any

import numpy as np

from fivefold.report.history import RunHistory
from fivefold.report.page import Paragraph

_WARNING_KINDS = ("attention_logit", "attention_entropy", "log_z", "grad_rms", "expert_load")
_ACTION_KINDS = ("spike", "skip", "rollback")
_MAX_LOSS_RATIO = 1.1
# One batch's loss is too noisy to compare, so comparisons use windows of steps.
_INITIAL_STEP_COUNT = 10
_WINDOW_STEP_COUNT = 50


def summarize_run_status(run: RunHistory, name: str = "") -> Paragraph:
    prefix = f"{name}: " if name else ""
    _, losses = run.metrics.get_column("loss")
    if not len(losses):
        return Paragraph("No step has been recorded yet.", "warning", f"{prefix}Not started.")
    losses = losses[np.isfinite(losses)]
    final_loss = run.final_loss
    window_count = len(losses) // _WINDOW_STEP_COUNT
    window_means = losses[: window_count * _WINDOW_STEP_COUNT].reshape(-1, _WINDOW_STEP_COUNT).mean(1)
    min_window_loss = window_means.min(initial=math.inf)
    has_loss_risen = final_loss > _MAX_LOSS_RATIO * min_window_loss + 0.05

    planned_steps = run.config.get("steps")
    is_unfinished = isinstance(planned_steps, int) and run.last_step < planned_steps
    summary = f"At step {run.last_step:,} of {planned_steps:,}." if is_unfinished else f"After {run.last_step:,} steps."
    if math.isfinite(final_loss):
        summary += f" The loss went from {losses[0]:.4g} to {final_loss:.4g}."
    else:
        summary += " The loss is not finite."
    if has_loss_risen:
        summary += f" It has been as low as {min_window_loss:.4g}."
    event_counts = Counter(str(event.get("kind")) for event in run.events)
    actions = []
    for kind in _ACTION_KINDS:
        if count := event_counts[kind]:
            actions.append(f"{count:,} {kind}{'s' if count > 1 else ''}")
    if actions:
        summary += f" It had {', '.join(actions)}."
    first_warnings = {event["kind"]: event for event in reversed(run.events) if event.get("kind") in _WARNING_KINDS}
    listed_events = sorted(first_warnings.values(), key=lambda event: event["step"])
    divergence_event = run.divergence_event
    if divergence_event:
        listed_events.append(divergence_event)
    text = "\n".join([summary, *map(_format_event, listed_events)])

    if divergence_event or not math.isfinite(final_loss):
        return Paragraph(text, "bad", f"{prefix}Diverged.")
    if final_loss > _MAX_LOSS_RATIO * losses[:_INITIAL_STEP_COUNT].max():
        return Paragraph(text, "bad", f"{prefix}Worse than at the start.")
    if first_warnings or has_loss_risen:
        return Paragraph(text, "warning", f"{prefix}Signs of instability.")
    if event_counts["rollback"] or event_counts["skip"]:
        return Paragraph(text, "warning", f"{prefix}Recovered.")
    return Paragraph(text, "good", f"{prefix}Healthy.")


def _format_event(event: dict[str, Any]) -> str:
    step_label = f"Step {event['step']}"
    message = str(event.get("message", ""))
    return message if step_label.lower() in message.lower() else f"{step_label}: {message}"
