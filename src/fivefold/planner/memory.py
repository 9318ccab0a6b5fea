"""Peak tensor memory of a rank, from simulating its backward pass at the schedule points with most in flight."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from fivefold.distributed.in_flight_limits import (
    MAX_REDUCTIONS_IN_FLIGHT,
    MAX_SENDS_IN_FLIGHT,
    OFFLOADS_IN_FLIGHT,
    STREAMED_CHUNK_LENGTH,
    STREAMED_CHUNKS_IN_FLIGHT,
)
from fivefold.distributed.layout import ParallelLayout
from fivefold.planner import activation_memory
from fivefold.planner.cluster import GIB
from fivefold.planner.parameter_counts import count_embedding_parameters, count_layer_parameters, count_rank_parameters
from fivefold.planner.pipeline_model import StageContents, find_peak_schedule_points, get_stage_assignments
from fivefold.planner.workload import Candidate, LayerPartition, ParameterCount, Workload, get_local_layer_shape
from fivefold.utils.record_schema import RecordSchema

_CPU_UPDATE_CHUNK_LENGTH = 2**22  # elements that the optimizer updates in one call


class MemoryBreakdown(NamedTuple):
    """Tensor bytes at the peak, on the rank that uses the most memory."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    """Moments, and fp32 master weights if they are separate from the weights."""
    activations: int = 0
    """Tensors saved for the backward pass, and kernel temporaries."""
    logits: int = 0
    buffers: int = 0
    """Communication buffers: gathered weights, unsharded gradients being reduced, and pipeline messages."""

    @property
    def total(self) -> int:
        return sum(self)


MEMORY_BREAKDOWN_SCHEMA = RecordSchema(
    MemoryBreakdown,
    {
        "weights": "weights",
        "gradients": "gradients",
        "optimizer": "optimizer",
        "activations": "activations",
        "logits": "logits",
        "buffers": "buffers",
    },
)


def estimate_runtime_bytes(workload: Workload, tensor_bytes: int) -> int:
    """Return non-tensor memory: the process or CUDA context, the collective library and allocator fragmentation."""
    software = workload.cluster.software
    return int(software.runtime_gib * GIB + software.fragmentation * tensor_bytes)


def get_capacity_bytes(workload: Workload) -> int:
    ranks_per_device = workload.local_world_size if workload.cluster.is_cpu else 1
    return int(workload.cluster.device.memory_gib * GIB / ranks_per_device)


def get_memory_utilization(workload: Workload, tensor_bytes: int) -> float:
    return (tensor_bytes + estimate_runtime_bytes(workload, tensor_bytes)) / get_capacity_bytes(workload)


def fits_host_memory(workload: Workload, layout: ParallelLayout, candidate: Candidate | None = None) -> bool:
    """Return whether a node's host memory holds what its ranks offload. Activations count only with `candidate`."""
    if workload.cluster.is_cpu or (layout.offload == "none" and not workload.config.offload_activations):
        return True
    sharding = _Sharding.from_layout(layout)
    assignments = get_stage_assignments(workload, layout)
    host_bytes = max(_count_resident_bytes(workload, sharding, stages).host for stages, _ in assignments)
    if candidate is not None:
        host_bytes += count_offloaded_activation_bytes(workload, candidate)
    return host_bytes * workload.local_world_size <= 0.9 * workload.cluster.node.host_memory_gib * GIB


def count_offloaded_activation_bytes(workload: Workload, candidate: Candidate) -> int:
    """Return the pinned bytes of the rank with most layer inputs in flight. Each buffer's size is a power of two."""
    layout = candidate.layout
    micro_batch_count, partition = workload.split_micro_batches(candidate)
    if not activation_memory.offloads_inputs(workload, partition):
        return 0
    buffer_count = 0
    for stages, ranks in get_stage_assignments(workload, layout):
        layer_counts = [sum(count for kind, count in stage.layers if not kind.skips_backward) for stage in stages]
        for point in find_peak_schedule_points(layout.schedule, layout.pp, len(stages), ranks[0], micro_batch_count):
            input_count = _sum_over_stages(point.in_flight, layer_counts)
            buffer_count = max(buffer_count, input_count)
    return buffer_count << (_count_layer_input_bytes(workload, partition) - 1).bit_length()


def _sum_over_stages(micro_batch_counts: Sequence[int], amounts: Sequence[int]) -> int:
    """Return the sum over stages of the micro-batch count times the stage's amount per micro-batch."""
    return sum([count * amount for count, amount in zip(micro_batch_counts, amounts, strict=True)])


def _count_layer_input_bytes(workload: Workload, partition: LayerPartition) -> int:
    shape = get_local_layer_shape(workload, partition, workload.layer_kinds[0])
    return 4 * shape.residual_token_count * workload.architecture.hidden_size


def estimate_state_bytes(workload: Workload, layout: ParallelLayout) -> int:
    """Return the resident bytes, which depend on neither the micro-batch size nor recomputation."""
    sharding = _Sharding.from_layout(layout)
    assignments = get_stage_assignments(workload, layout)
    return max(_count_resident_bytes(workload, sharding, stages).device.total for stages, _ in assignments)


def estimate_peak_memory(workload: Workload, candidate: Candidate) -> MemoryBreakdown:
    layout = candidate.layout
    micro_batch_count, partition = workload.split_micro_batches(candidate)
    accumulates = micro_batch_count > 1
    sharding = _Sharding.from_layout(layout)
    layer_input_bytes = _count_layer_input_bytes(workload, partition)
    shared_bytes = micro_batch_count * activation_memory.estimate_input_bytes(workload, partition)
    if activation_memory.offloads_inputs(workload, partition):  # inputs being copied, in either direction
        shared_bytes += OFFLOADS_IN_FLIGHT * layer_input_bytes
    message_bytes = layer_input_bytes * (layout.pp > 1)

    peaks = []
    for stages, ranks in get_stage_assignments(workload, layout):
        weights, gradients, optimizer, *_ = _count_resident_bytes(workload, sharding, stages).device
        fp8_weights = _count_fp8_cache_bytes(workload, sharding, stages)
        is_tied = workload.architecture.tie_word_embeddings and stages[0].has_embedding and stages[-1].has_head
        passes = [
            _simulate_backward(workload, sharding, partition, stage, is_tied, False, accumulates) for stage in stages
        ]
        saved_bytes = [backward.saved for backward in passes]
        deferred_bytes = [backward.deferred for backward in passes]
        # Among ranks with equal stages, the first has most micro-batches in flight. In a V schedule the last rank
        # defers most weight gradients.
        for rank in {ranks[0], ranks[-1 if layout.is_v_schedule else 0]}:
            for point in find_peak_schedule_points(layout.schedule, layout.pp, len(stages), rank, micro_batch_count):
                current_pass = passes[point.stage]
                activations = shared_bytes + _sum_over_stages(point.in_flight, saved_bytes)
                if point.deferred:
                    stage = stages[point.stage]
                    current_pass = _simulate_backward(workload, sharding, partition, stage, is_tied, True, accumulates)
                    activations += _sum_over_stages(point.deferred, deferred_bytes)
                activation_delta, logits, buffers = current_pass.peak
                activations += activation_delta
                # A message stays allocated until its send is awaited. Outputs still in flight are already counted.
                max_in_flight = max(point.in_flight)
                send_count = min(micro_batch_count - max_in_flight, MAX_SENDS_IN_FLIGHT - max_in_flight * (rank == 0))
                buffers += message_bytes * max(0, send_count)
                peaks.append((weights + fp8_weights, gradients, optimizer, activations, logits, buffers))
        update_bytes = _estimate_optimizer_temporaries(workload, sharding, partition.is_compiled, stages)
        peaks.append((weights, gradients, optimizer + update_bytes, 0, 0, 0))
    return MemoryBreakdown(*max(peaks, key=sum))


class _Sharding(NamedTuple):
    """The fields of a layout that determine where training state is stored."""

    tp: int
    ep: int
    zero_stage: int
    shard_counts: tuple[int, int]
    """For dense parameters and for expert parameters."""
    offload: str

    @classmethod
    def from_layout(cls, layout: ParallelLayout) -> "_Sharding":
        return cls(layout.tp, layout.ep, layout.zero, (layout.shard_count, layout.expert_shard_count), layout.offload)

    def get_effective_stage(self, shard_count: int) -> int:
        return self.zero_stage if shard_count > 1 or self.offload != "none" else 0


class _ResidentBytes(NamedTuple):
    device: MemoryBreakdown
    host: int


@functools.lru_cache(2**14)
def _count_resident_bytes(workload: Workload, sharding: _Sharding, stages: tuple[StageContents, ...]) -> _ResidentBytes:
    parameters = count_rank_parameters(workload, sharding.tp, sharding.ep, stages)
    is_offloaded = sharding.offload != "none" and not workload.cluster.is_cpu
    has_master_weights = workload.itemsize < 4 or sharding.offload == "optimizer"
    device_bytes = [0, 0, 0]  # weights, gradients, optimizer
    host_bytes = 0
    for counts, shard_count in zip((parameters.dense, parameters.experts), sharding.shard_counts, strict=True):
        zero_stage = sharding.get_effective_stage(shard_count)
        master_count = counts.trainable if workload.architecture.lora else counts.total
        weights = workload.itemsize * counts.total // (shard_count if zero_stage == 3 else 1)
        gradients = 4 * counts.trainable // (shard_count if zero_stage >= 2 else 1)
        optimizer = (4 * has_master_weights * master_count + workload.moment_bytes * counts.trainable) // shard_count
        placements = [
            (weights, is_offloaded and sharding.offload == "parameters"),
            (gradients, is_offloaded and zero_stage >= 2),
            (optimizer, is_offloaded),
        ]
        for index, (byte_count, is_on_host) in enumerate(placements):
            if is_on_host:
                host_bytes += byte_count
            else:
                device_bytes[index] += byte_count
    return _ResidentBytes(MemoryBreakdown(*device_bytes), host_bytes)


@functools.lru_cache(2**14)
def _count_fp8_cache_bytes(workload: Workload, sharding: _Sharding, stages: tuple[StageContents, ...]) -> int:
    """Below ZeRO-3, a matrix's two fp8 layouts are cached from its first use to the end of the backward passes."""
    if workload.precision != "fp8" or any(sharding.get_effective_stage(count) == 3 for count in sharding.shard_counts):
        return 0
    partition = LayerPartition(1, sharding.tp, 1, sharding.ep, False, False, "none", False)
    byte_count = 0
    for stage in stages:
        for kind, layer_count in stage.layers:
            shape = get_local_layer_shape(workload, partition, kind)
            byte_count += 2 * layer_count * sum(shape.matrix_parameter_counts)
        if stage.has_head and workload.label_fraction and workload.architecture.head_type != "masked_token":
            byte_count += count_embedding_parameters(workload, sharding.tp)  # only the transposed layout
    return byte_count


class _ZeroBuffers(NamedTuple):
    """The bytes that ZeRO allocates for one unit, in addition to its resident state."""

    weights: int
    gradient: int
    """The unsharded gradient, while the backward pass writes it."""
    reductions: tuple[int, ...]
    """One entry per bucket, allocated until its reduction is awaited."""


@functools.lru_cache(2**14)
def _count_zero_buffer_bytes(
    workload: Workload, sharding: _Sharding, dense: ParameterCount, experts: ParameterCount | None = None
) -> _ZeroBuffers:
    weight_bytes = 0
    gradient_bytes = 0
    reduction_bytes = []
    for counts, shard_count in zip((dense, experts or ParameterCount()), sharding.shard_counts, strict=True):
        zero_stage = sharding.get_effective_stage(shard_count)
        unsharded_gradient_bytes = 4 * counts.trainable * (zero_stage >= 2)
        weight_bytes += workload.itemsize * counts.total * (zero_stage == 3)
        gradient_bytes += unsharded_gradient_bytes
        if counts.trainable:  # on a CPU, the other ranks' gradients arrive in separate receive buffers
            receive_bytes = 4 * counts.trainable * (shard_count - 1) // shard_count * workload.cluster.is_cpu
            reduction_bytes.append(unsharded_gradient_bytes + receive_bytes)
    return _ZeroBuffers(weight_bytes, gradient_bytes, tuple(reduction_bytes))


class _BackwardBytes(NamedTuple):
    """The memory of one stage's backward pass for one micro-batch."""

    saved: int
    deferred: int
    peak: tuple[int, int, int]
    """Activations (relative to the start of the pass), logits and ZeRO buffers."""


@functools.lru_cache(2**14)
def _simulate_backward(
    workload: Workload,
    sharding: _Sharding,
    partition: LayerPartition,
    stage: StageContents,
    is_tied: bool,
    defers_weight_grads: bool,
    accumulates: bool,
) -> _BackwardBytes:
    """Track the allocated bytes through one backward pass of `stage`.

    `is_tied`: this rank holds both the embedding and the head, and they share a weight.
    `accumulates`: the step has more than one micro-batch.
    """
    model = workload.architecture
    head = activation_memory.estimate_head_bytes(workload, partition)
    shape = get_local_layer_shape(workload, partition, workload.layer_kinds[0])
    residual_bytes = _count_layer_input_bytes(workload, partition)
    embedding_count = count_embedding_parameters(workload, sharding.tp)
    embedding_parameters = ParameterCount(embedding_count, embedding_count * workload.trains_embedding)
    embedding_buffers = _count_zero_buffer_bytes(workload, sharding, embedding_parameters)
    layer_groups = []
    for kind, layer_count in stage.layers:
        layer_bytes = activation_memory.estimate_layer_bytes(workload, partition, kind)
        dense, experts = count_layer_parameters(workload, sharding.tp, sharding.ep, kind)
        layer_groups.append((layer_count, layer_bytes, _count_zero_buffer_bytes(workload, sharding, dense, experts)))

    pending_reductions = deque[int](maxlen=MAX_REDUCTIONS_IN_FLIGHT)
    if accumulates and sharding.zero_stage >= 2:  # the previous micro-batch's reductions are still in flight
        for layer_count, _, layer_buffers in layer_groups[:1]:
            pending_reductions.extend(layer_buffers.reductions * min(layer_count, MAX_REDUCTIONS_IN_FLIGHT))
        pending_reductions.extend(embedding_buffers.reductions * stage.has_embedding)
    # A tied weight's gradient stays unsharded from the head's backward pass until the embedding's.
    tied_gradient_bytes = embedding_buffers.gradient * is_tied
    live_bytes = 0
    peaks = [(0, 0, 0)]

    def start_reductions(buffers: _ZeroBuffers) -> None:
        if any(buffers.reductions):
            reduction_bytes = sum(pending_reductions) + sum(buffers.reductions)
            peaks.append((live_bytes + residual_bytes, 0, reduction_bytes + tied_gradient_bytes))
        pending_reductions.extend(buffers.reductions)

    if stage.has_head:
        head_parameters = ParameterCount(
            embedding_count * bool(workload.label_fraction), embedding_count * workload.trains_head
        )
        head_buffers = _count_zero_buffer_bytes(workload, sharding, head_parameters)
        buffer_bytes = sum(pending_reductions) + head_buffers.weights
        peaks.append((0, head.forward_temporaries, buffer_bytes))
        peaks.append((0, head.backward_temporaries, buffer_bytes + head_buffers.gradient))
        if not is_tied:
            start_reductions(head_buffers)
        start_reductions(_count_zero_buffer_bytes(workload, sharding, workload.extra_head_parameters))
    output_bytes = head.saved if stage.has_head else residual_bytes  # the tape retains a stage's last output
    live_bytes -= output_bytes

    for layer_count, layer_bytes, layer_buffers in reversed(layer_groups):
        delta_per_layer = layer_bytes.deferred * defers_weight_grads - layer_bytes.saved
        layer_peak = layer_bytes.peak_with_deferral if defers_weight_grads else layer_bytes.peak
        gathered_layer_count = min(2, layer_count + len(layer_groups) - 1)
        buffer_bytes = layer_buffers.weights * gathered_layer_count + layer_buffers.gradient + tied_gradient_bytes
        # Once all pending reductions belong to this group, consecutive layers differ only by `delta_per_layer`.
        simulated_count = min(layer_count, MAX_REDUCTIONS_IN_FLIGHT + 1)
        for index in range(simulated_count):
            skipped_delta = (layer_count - simulated_count) * delta_per_layer * (index == simulated_count - 1)
            activation_bytes = live_bytes + max(0, skipped_delta) - layer_bytes.saved + layer_peak
            peaks.append((activation_bytes, 0, sum(pending_reductions) + buffer_bytes))
            live_bytes += skipped_delta + delta_per_layer
            start_reductions(layer_buffers)

    has_embedding_norm = stage.has_embedding and bool(model.module_names.embedding_norm)  # the norm saves its input
    if stage.has_embedding:
        tied_gradient_bytes = 0
        buffer_bytes = sum(pending_reductions) + embedding_buffers.gradient
        buffer_bytes += embedding_buffers.weights * has_embedding_norm
        peaks.append((live_bytes + 2 * residual_bytes + 4 * shape.token_count * model.hidden_size, 0, buffer_bytes))
        live_bytes += residual_bytes
        start_reductions(embedding_buffers)

    saved_bytes = output_bytes + residual_bytes * has_embedding_norm
    deferred_bytes = 0
    for layer_count, layer_bytes, _ in layer_groups:
        saved_bytes += layer_count * layer_bytes.saved
        deferred_bytes += layer_count * layer_bytes.deferred
    return _BackwardBytes(saved_bytes, deferred_bytes, max(peaks, key=sum))


@functools.lru_cache(2**14)
def _estimate_optimizer_temporaries(
    workload: Workload, sharding: _Sharding, is_compiled: bool, stages: tuple[StageContents, ...]
) -> int:
    """An eager update allocates four fp32 copies of its chunk, or seven if it rounds the moments to bf16."""
    model = workload.architecture
    optimizer_name = workload.config.optimizer.name
    is_muon = optimizer_name == "muon"
    kinds = {kind for stage in stages for kind, _ in stage.layers}
    largest_matrix_size = 0  # elements of the largest unsharded parameter of a layer
    for kind in kinds:
        moe = model.get_layer_moe(kind.layer_index)
        intermediate_size = moe.intermediate_size if moe else model.intermediate_size
        feature_count = max(intermediate_size, model.num_heads * model.head_dim)
        largest_matrix_size = max(largest_matrix_size, feature_count * model.hidden_size)

    chunk_length = 0
    if any(stage.has_embedding or stage.has_head for stage in stages):
        is_trainable = workload.trains_head or workload.trains_embedding
        chunk_length = count_embedding_parameters(workload, sharding.tp) * is_trainable // sharding.shard_counts[0]
    if not is_muon:
        for kind in kinds:
            layer_parameters = count_layer_parameters(workload, sharding.tp, sharding.ep, kind)
            for counts, shard_count in zip(layer_parameters, sharding.shard_counts, strict=True):
                max_length = largest_matrix_size // sharding.tp if optimizer_name == "lamb" else counts.trainable
                chunk_length = max(chunk_length, min(counts.trainable // shard_count, max_length))

    staging_bytes = 0
    if workload.cluster.is_cpu:
        chunk_length = min(chunk_length, _CPU_UPDATE_CHUNK_LENGTH)
    elif sharding.offload != "none":
        chunk_length = min(chunk_length, STREAMED_CHUNK_LENGTH)
        element_bytes = 4 + workload.moment_bytes + 4 * (sharding.zero_stage >= 2)
        element_bytes += workload.itemsize * (sharding.offload == "parameters")
        staging_bytes = STREAMED_CHUNKS_IN_FLIGHT * element_bytes * max(chunk_length, largest_matrix_size * is_muon)
    copy_count = 7 if workload.config.optimizer.state_dtype == "bf16" else 4
    update_bytes = 0 if is_compiled else 4 * copy_count * chunk_length
    orthogonalization_bytes = 4 * (6 * largest_matrix_size + 2 * model.hidden_size**2) * is_muon
    return staging_bytes + max(orthogonalization_bytes, update_bytes)
