"""Runs the forward and backward passes of consecutive units, one unit at a time.

Each unit has a separate autograd graph. All-gathers and reductions therefore have the same order on every rank,
independent of the data, and full recomputation only needs to call the unit again.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fivefold.distributed.activation_offload import ActivationOffloader, OffloadedActivation
from fivefold.distributed.zero import ShardedState
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.transformer import Embedding, TransformerBlock


class _TapeEntry(NamedTuple):
    unit: nn.Module
    x: Tensor | OffloadedActivation | None
    y: Tensor | None
    """None if the backward pass recomputes the output."""


ActivationTape = list[_TapeEntry]


def _backward_reads_weights(unit: nn.Module) -> bool:
    """Whether the backward pass of `unit` needs its weights. An embedding lookup's does not read the table."""
    return not isinstance(unit, Embedding) or unit.norm is not None


class PipelineStage:
    def __init__(
        self,
        units: Sequence[nn.Module],
        head: nn.Module | None,
        no_input_grad_units: set[nn.Module],
        state: ShardedState,
        recompute: str,
        offloader: ActivationOffloader | None,
    ) -> None:
        """`no_input_grad_units` need no gradient of their input, because all preceding units are frozen."""
        self.units = units
        self.head = head
        self.no_input_grad_units = no_input_grad_units
        self.state = state
        self.recompute = recompute
        self._offloader = offloader

    def forward(self, x: Tensor | None, inputs: ModelInputs, tape: ActivationTape | None) -> Tensor:
        """If `tape` is None, save nothing for a backward pass."""
        for unit, next_unit in itertools.pairwise([*self.units, self.head]):
            assert unit is not None
            should_recompute = self.recompute == "full" and isinstance(unit, TransformerBlock)
            needs_input_grad = tape is not None and unit not in self.no_input_grad_units
            if x is not None:
                x = x.detach().requires_grad_(needs_input_grad)
            needs_backward = needs_input_grad or (tape is not None and any(p.requires_grad for p in unit.parameters()))
            saved_input: Tensor | OffloadedActivation | None = x
            if needs_backward and should_recompute and self._offloader and x is not None:
                saved_input = self._offloader.offload(x)
            with (
                self.state.gather_unit(unit, next_unit),
                torch.set_grad_enabled(tape is not None and not should_recompute),
            ):
                y = unit(x, inputs)
            if tape is not None and needs_backward:
                tape.append(_TapeEntry(unit, saved_input, None if should_recompute else y))
            x = y
        assert x is not None
        return x.detach()

    def run_head(self, x: Tensor, inputs: ModelInputs, scale: float | Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert self.head is not None
        with self.state.gather_unit(self.head):
            loss, dx = self.head(x, inputs, scale)
        if scale is not None:
            self.state.finish_backward(self.head)
        return loss, dx

    def backward(self, dy: Tensor | None, inputs: ModelInputs, tape: ActivationTape) -> Tensor | None:
        """Consume `tape`. Return the gradient of the stage's input, or None if it is not required."""
        while tape:
            unit, saved_input, y = tape.pop()
            x = self._restore_input(saved_input, tape[-1].x if tape else None)
            if not _backward_reads_weights(unit):
                assert y is not None
                y.backward(dy)
            else:
                next_unit = tape[-1].unit if tape and _backward_reads_weights(tape[-1].unit) else None
                with self.state.gather_unit(unit, next_unit):
                    (unit(x, inputs) if y is None else y).backward(dy)
            self.state.finish_backward(unit)
            dy = None if x is None else x.grad
        return dy

    def _restore_input(
        self, saved_input: Tensor | OffloadedActivation | None, next_input: Tensor | OffloadedActivation | None
    ) -> Tensor | None:
        """Also starts the copy of `next_input`, which overlaps this unit's backward pass."""
        if isinstance(saved_input, OffloadedActivation):
            assert self._offloader is not None
            saved_input = self._offloader.restore(saved_input)
        if isinstance(next_input, OffloadedActivation):
            assert self._offloader is not None
            self._offloader.prefetch(next_input)
        return saved_input
