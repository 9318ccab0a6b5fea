"""Pipeline parallelism: each rank runs its stages on every micro-batch. With pp=1, the model is a single stage."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fivefold.distributed.activation_offload import ActivationOffloader
from fivefold.distributed.bucket import StoragePolicy
from fivefold.distributed.collectives import AsyncCollective, start_send_recv
from fivefold.distributed.in_flight_limits import MAX_SENDS_IN_FLIGHT
from fivefold.distributed.layout import partition_stages
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.pipeline_schedules import build_pipeline_schedule
from fivefold.distributed.pipeline_stage import ActivationTape, PipelineStage
from fivefold.distributed.zero import ShardedState
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.transformer import Transformer


class Pipeline:
    """Allocates and runs this rank's stages of a model that is already sharded along the other mesh axes."""

    def __init__(
        self,
        model: Transformer,
        mesh: DeviceMesh,
        storage_policy: StoragePolicy,
        seq_len: int,
        recompute: str,
        offload_activations: bool,
    ) -> None:
        self.mesh = mesh
        self.hidden_size = model.architecture.hidden_size
        self.stage_ranks = mesh.layout.stage_ranks
        if model.aliases and mesh.embedding_stages.size > 1:
            tied = model.embedding.token_embedding
            tied.specs = [replace(spec, replica_axes=(*spec.replica_axes, "embedding_stages")) for spec in tied.specs]
        units = model.units
        last_stage_index = len(self.stage_ranks) - 1
        unit_ranges = partition_stages(model.architecture, len(self.stage_ranks), seq_len)
        units_by_stage = {
            index: units[unit_range.start : unit_range.stop]
            for index, unit_range in enumerate(unit_ranges)
            if self.stage_ranks[index] == mesh.pp.index
        }
        local_units = list(itertools.chain(*units_by_stage.values()))
        if last_stage_index in units_by_stage:
            local_units.append(model.head)
        self.state = ShardedState(local_units, mesh, storage_policy)
        no_input_grad_units = set(units[: model.frozen_unit_count + 1])
        offloader = ActivationOffloader(storage_policy.device) if offload_activations else None
        self.stages: dict[int, PipelineStage] = {}
        for index, stage_units in units_by_stage.items():
            head = model.head if index == last_stage_index else None
            self.stages[index] = PipelineStage(stage_units, head, no_input_grad_units, self.state, recompute, offloader)

    def run(self, micro_batches: Sequence[ModelInputs], scale: float | Tensor | None) -> Tensor:
        """Return [loss, log Z], summed over this rank's tokens.

        Unless `scale` is None, also store the gradient of `scale * loss` in `self.state`.
        """
        if scale is not None:
            self.state.begin_step(len(micro_batches))
        step = _PipelineStep(self, micro_batches, scale)
        schedule = build_pipeline_schedule(self.mesh.layout, len(micro_batches), scale is not None)
        # Single-threaded autograd keeps the collective order and the compiler settings fixed in the backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            for kind, stage_index, micro_batch_index in schedule[self.mesh.pp.index]:
                step.run_action(kind, stage_index, micro_batch_index)
        for pending in step.pending_sends:
            pending.wait()
        if scale is not None:
            self.state.end_step()
        return step.loss


class _PipelineStep:
    def __init__(self, pipeline: Pipeline, micro_batches: Sequence[ModelInputs], scale: float | Tensor | None) -> None:
        self.pipeline = pipeline
        self.micro_batches = micro_batches
        self.scale = scale
        self.loss = torch.zeros(2, dtype=torch.float64, device=pipeline.state.device)
        # Activations ("F") and gradients ("B"), keyed by (consuming stage index, micro-batch index).
        self.buffers: dict[str, dict[tuple[int, int], Tensor | AsyncCollective | None]] = {"F": {}, "B": {}}
        self.tapes: dict[tuple[int, int], ActivationTape] = {}
        self.deferred_operations: dict[tuple[int, int], list[Callable[[], None]]] = {}
        self.pending_sends: deque[AsyncCollective] = deque()

    def run_action(self, kind: str, stage_index: int, micro_batch_index: int) -> None:
        if kind == "F":
            self._run_forward(stage_index, micro_batch_index)
        elif kind in ("B", "I"):
            deferred = (
                self.deferred_operations.setdefault((stage_index, micro_batch_index), []) if kind == "I" else None
            )
            with self.pipeline.state.defer_weight_gradients(deferred):
                # The arguments are passed as temporaries, so that `backward` can free the output gradient early.
                self.buffers["B"][stage_index - 1, micro_batch_index] = self.pipeline.stages[stage_index].backward(
                    self._pop_buffer("B", stage_index, micro_batch_index),
                    self.micro_batches[micro_batch_index],
                    self.tapes.pop((stage_index, micro_batch_index)),
                )
        elif kind == "W":
            operations = deque(self.deferred_operations.pop((stage_index, micro_batch_index)))
            with torch.no_grad():
                while operations:
                    operations.popleft()()
        else:
            self._run_transfer(kind.startswith("SEND"), kind[-1], stage_index, micro_batch_index)

    def _pop_buffer(self, direction: str, stage_index: int, micro_batch_index: int) -> Tensor | None:
        buffer = self.buffers[direction].pop((stage_index, micro_batch_index), None)
        return buffer.wait() if isinstance(buffer, AsyncCollective) else buffer

    def _run_forward(self, stage_index: int, micro_batch_index: int) -> None:
        stage = self.pipeline.stages[stage_index]
        inputs = self.micro_batches[micro_batch_index]
        tape = None if self.scale is None else self.tapes.setdefault((stage_index, micro_batch_index), [])
        y = stage.forward(self._pop_buffer("F", stage_index, micro_batch_index), inputs, tape)
        if stage.head is None:
            self.buffers["F"][stage_index + 1, micro_batch_index] = y
        else:
            loss, self.buffers["B"][stage_index, micro_batch_index] = stage.run_head(y, inputs, self.scale)
            self.loss += loss

    def _run_transfer(self, is_send: bool, direction: str, stage_index: int, micro_batch_index: int) -> None:
        axis = self.pipeline.mesh.pp
        inputs = self.micro_batches[micro_batch_index]
        is_peer_downstream = is_send == (direction == "F")
        peer_stage_index = stage_index + (1 if is_peer_downstream else -1)
        peer = self.pipeline.stage_ranks[peer_stage_index]
        shape = (len(inputs.input_ids[inputs.residual_slice]), self.pipeline.hidden_size)
        if not is_send:
            receive_buffer = torch.empty(shape, device=inputs.device)
            works = start_send_recv(axis, {}, {peer: receive_buffer})
            self.buffers[direction][stage_index, micro_batch_index] = AsyncCollective(
                axis, works, lambda: receive_buffer
            )
            return
        x = self._pop_buffer(direction, peer_stage_index, micro_batch_index)
        send_buffer = torch.zeros(shape, device=inputs.device) if x is None else x.contiguous()
        works = start_send_recv(axis, {peer: send_buffer}, {})
        self.pending_sends.append(AsyncCollective(axis, works, lambda: send_buffer))
        if len(self.pending_sends) > MAX_SENDS_IN_FLIGHT:
            self.pending_sends.popleft().wait()
