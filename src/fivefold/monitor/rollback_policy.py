"""Chooses the checkpoint that a rollback restores and the batches that it skips."""

from collections.abc import Sequence
from typing import NamedTuple

from fivefold.utils.record_schema import RecordSchema

_ROLLBACK_WINDOW_STEPS = 1000


class Rollback(NamedTuple):
    step: int
    target_step: int
    first_skipped_batch: int
    last_skipped_batch: int
    """The inclusive end of the range of skipped batches."""


ROLLBACK_SCHEMA = RecordSchema(
    Rollback, {"step": "step", "target_step": "to", "first_skipped_batch": "first", "last_skipped_batch": "last"}
)
"""Checkpoints store a rollback as a list of these values, so the order is part of the format."""


def get_batch_number(step: int, rollbacks: Sequence[Rollback]) -> int:
    """Batch numbers start at 1, like steps. The two are equal until a rollback skips batches."""
    skipped_batches: set[int] = set()
    for rollback in rollbacks:
        skipped_batches.update(range(rollback.first_skipped_batch, rollback.last_skipped_batch + 1))
    batch_number = step
    for skipped_batch in sorted(skipped_batches):
        if skipped_batch <= batch_number:
            batch_number += 1
    return batch_number


def find_checkpoint_before(checkpoint_steps: Sequence[int], before_step: int) -> int | None:
    return max((step for step in checkpoint_steps if step < before_step), default=None)


def plan_rollback(
    step: int,
    last_stable_step: int,
    checkpoint_steps: Sequence[int],
    initial_step: int,
    previous_rollbacks: Sequence[Rollback],
    max_rollbacks: int,
    inherited_rollbacks: Sequence[Rollback] = (),
) -> Rollback | None:
    """Returns None after `max_rollbacks` attempts. A retry skips more batches, from an earlier checkpoint if any.

    `inherited_rollbacks`, from the run that checkpoint.init_from names, shift the batch numbers but are not attempts.
    """
    target_step = find_checkpoint_before(checkpoint_steps, last_stable_step) or initial_step
    attempts = [
        rollback
        for rollback in previous_rollbacks
        if rollback.step + _ROLLBACK_WINDOW_STEPS > last_stable_step or rollback.target_step >= target_step
    ]
    if len(attempts) >= max_rollbacks:
        return None
    if attempts and attempts[-1].target_step >= target_step:
        target_step = find_checkpoint_before(checkpoint_steps, target_step) or target_step
    lookback_steps = 2 * 4 ** min(len(attempts), 4)
    first_skipped_step = max(target_step + 1, last_stable_step - lookback_steps)
    rollbacks = [*inherited_rollbacks, *previous_rollbacks]
    return Rollback(
        step, target_step, get_batch_number(first_skipped_step, rollbacks), get_batch_number(step, rollbacks)
    )
