"""Calls `Task.compute_loss` and checks its result."""

import torch
from torch import Tensor

from fivefold.tasks.loss_context import LossContext
from fivefold.tasks.task import Task
from fivefold.utils.errors import UserError


def compute_loss_terms(task_name: str, task: Task, context: LossContext, term_count: int) -> Tensor:
    """Call `task.compute_loss`, and reject a result that would depend on the layout."""
    generator_states = _get_generator_states()
    loss_terms = task.compute_loss(context)
    if _get_generator_states() != generator_states:
        raise UserError(f"task '{task_name}': compute_loss draws random numbers, which would differ between layouts")
    if set(context.metrics) != set(task.metric_names):
        raise UserError(
            f"task '{task_name}': compute_loss added the metrics {sorted(context.metrics)}, but metric_names is "
            f"{sorted(task.metric_names)}"
        )
    results = {"the result of compute_loss": loss_terms}
    results |= {f"metric '{name}'": values for name, values in context.metrics.items()}
    for description, values in results.items():
        shape = list(values.shape) if isinstance(values, Tensor) else None
        if shape != [term_count]:
            raise UserError(
                f"task '{task_name}': {description} has shape {shape}, expected [{term_count}] (count_loss_terms). "
                "Do not reduce it: the trainer divides the sum by the count in the global batch"
            )
    return loss_terms


def _get_generator_states() -> list[bytes]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    return [state.numpy().tobytes() for state in states]
