"""One optimizer step as an `UpdateRule` sees it: its scalars, and device access to chunks that may be offloaded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fivefold.distributed.bucket import Bucket
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.state_streaming import StateStreamer, StreamedOperand
from fivefold.optim.update_chunks import UpdateChunk


class PlannedUpdate(NamedTuple):
    bucket: Bucket
    chunk: UpdateChunk
    group: ParameterGroup
    key: str
    """From `UpdateRule.get_chunk_key`."""


@dataclass
class OptimizerStep:
    lr: float
    gradient_scale: float
    """Removes the loss scale and applies clipping."""
    device: torch.device
    updates: Mapping[Bucket, list[PlannedUpdate]]
    moments: Mapping[str, Mapping[Bucket, Tensor]]
    streamer: StateStreamer
    get_group: Callable[[ParameterSpec], ParameterGroup]
    get_coefficients: Callable[[ParameterGroup], Iterable[float]]
    update_callback: Callable[[Bucket, slice, Tensor], None] | None
    rounding_seed: int | None
    """None unless the moments are rounded stochastically."""
    _scalars: dict[ParameterGroup, Tensor] = field(default_factory=dict)
    _rounding_step_key: Tensor | None = None

    def upload_values(self, values: list[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def get_scalars(self, group: ParameterGroup) -> Tensor:
        """Return [gradient_scale, *coefficients] on the device, so that a schedule causes no recompilation."""
        if group not in self._scalars:
            self._scalars[group] = self.upload_values([self.gradient_scale, *self.get_coefficients(group)])
        return self._scalars[group]

    def get_rounding_keys(self, chunk: UpdateChunk) -> tuple[Tensor, ...]:
        """Return a kernel's last three arguments for bf16 moments, or nothing for fp32 moments."""
        if self.rounding_seed is None or not chunk.rounding_keys:
            return ()
        if self._rounding_step_key is None:
            self._rounding_step_key = self.upload_values([self.rounding_seed], torch.int32)
        return *chunk.rounding_keys, self._rounding_step_key

    def get_gradient_operand(self, update: PlannedUpdate) -> StreamedOperand:
        return StreamedOperand(update.chunk.get_view(update.bucket.gradient), is_written=False)

    def get_state_operands(self, update: PlannedUpdate, is_written: bool = True) -> list[StreamedOperand]:
        views = [update.chunk.get_view(buffers[update.bucket]) for buffers in self.moments.values()]
        return [StreamedOperand(view, is_written=is_written) for view in views]

    @contextmanager
    def modify_weights(
        self, bucket: Bucket, chunk: UpdateChunk, operands: list[StreamedOperand]
    ) -> Iterator[tuple[Tensor, Tensor | None, list[Tensor]]]:
        """Yield, on the device: the master weights, their working copy if that is another tensor, and `operands`."""
        weights = [StreamedOperand(chunk.get_view(bucket.master))]
        has_working_copy = bucket.local_parameters is not bucket.master
        if has_working_copy:
            weights.append(StreamedOperand(chunk.get_view(bucket.local_parameters), is_read=False))
        with self.streamer.stage_operands(weights + operands) as tensors:
            master = tensors[0]
            previous_master = master.clone() if self.update_callback else None
            yield master, tensors[1] if has_working_copy else None, tensors[len(weights) :]
            if self.update_callback and previous_master is not None:
                self.update_callback(bucket, chunk.span, previous_master.sub_(master).flatten())
