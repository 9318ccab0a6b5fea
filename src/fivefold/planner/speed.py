"""The step time model.

A layer's time is its matmul time, plus its memory traffic, plus its blocking collectives; or the host's kernel launch
time, if that is longer. A stage's time is the sum of its layers, and the pipeline adds its bubble. ZeRO communication
overlaps with the available computation. The optimizer step is modelled as memory traffic.
"""

import functools
import math
from typing import NamedTuple

from fivefold.config.registries import TASKS
from fivefold.distributed.layout import ParallelLayout
from fivefold.planner.network import build_collective_cost_model
from fivefold.planner.parameter_counts import count_embedding_parameters, count_rank_parameters
from fivefold.planner.pipeline_model import (
    StageAssignment,
    StageContents,
    estimate_pipeline_seconds,
    get_stage_assignments,
)
from fivefold.planner.workload import Candidate, LayerKind, LayerPartition, Workload, get_local_layer_shape
from fivefold.utils.record_schema import RecordSchema

_EAGER_TRAFFIC_FACTOR = 4  # on memory traffic between matmuls: each eager operation makes its own fp32 pass
_UNFUSED_ACCUMULATION_BYTES = 10  # reads a 16-bit gradient, and reads and writes the fp32 one
_HOST_BYTES_PER_SECOND = 200e9  # a GPU host's memory bandwidth, for an offloaded optimizer


class TimeBreakdown(NamedTuple):
    """Seconds of one step on the slowest rank. Communication counts only where computation does not overlap it."""

    compute: float = 0
    recompute: float = 0
    launch: float = 0
    """The device waits for the host."""
    tensor: float = 0
    context: float = 0
    expert: float = 0
    pipeline: float = 0
    """Sends between stages."""
    bubble: float = 0
    data: float = 0
    """Gradient reductions and ZeRO's all-gathers."""
    optimizer: float = 0
    stragglers: float = 0
    crowding: float = 0
    """The allocator's retries when the memory is nearly full."""

    @property
    def total(self) -> float:
        return sum(self)


TIME_BREAKDOWN_SCHEMA = RecordSchema(
    TimeBreakdown,
    {
        "compute": "compute",
        "recompute": "recompute",
        "launch": "launch",
        "tensor": "tensor",
        "context": "context",
        "expert": "expert",
        "pipeline": "pipeline",
        "bubble": "bubble",
        "data": "data",
        "optimizer": "optimizer",
        "stragglers": "stragglers",
        "crowding": "crowding",
    },
)


def estimate_step_time(workload: Workload, candidate: Candidate, memory_utilization: float) -> TimeBreakdown:
    """`memory_utilization` is the fraction of the device's memory in use at the peak."""
    layout = candidate.layout
    software = workload.cluster.software
    micro_batch_count, partition = workload.split_micro_batches(candidate)
    pp_group = build_collective_cost_model(workload, layout.pp, workload.world_size // layout.pp)
    timings = [
        (_estimate_micro_batch_seconds(workload, partition, assignment.stages, pp_group.node_count > 1), assignment)
        for assignment in get_stage_assignments(workload, layout)
    ]
    slowest_components, slowest_assignment = max(timings, key=lambda timing: sum(timing[0]))
    micro_batch_seconds = sum(slowest_components)
    send_seconds = 0.0
    if layout.pp > 1:
        shape = get_local_layer_shape(workload, partition, workload.layer_kinds[0])
        message_seconds = pp_group.get_send_seconds(4 * workload.architecture.hidden_size * shape.residual_token_count)
        send_seconds = 2 * len(slowest_assignment.stages) * message_seconds * (1 - software.overlap.pipeline)
    rank_seconds = [(sum(components) + send_seconds, len(assignment.ranks)) for components, assignment in timings]
    pipeline_seconds = estimate_pipeline_seconds(layout, micro_batch_count, rank_seconds)
    bubble = max(0, pipeline_seconds - micro_batch_count * (micro_batch_seconds + send_seconds))

    node_count = -(-workload.world_size // workload.local_world_size)
    straggler_probability = 1 - math.exp(-(((node_count - 1) / software.straggler_nodes) ** 4))
    stall_seconds = straggler_probability * software.straggler_ms * 1e-3
    stragglers = (micro_batch_count + layout.pp - 1) * stall_seconds
    overlap_seconds = micro_batch_seconds + stall_seconds
    update_timings = [
        (
            _estimate_data_parallel_seconds(workload, layout, assignment, micro_batch_count, overlap_seconds),
            _estimate_optimizer_seconds(workload, layout, assignment, micro_batch_count, partition.is_compiled),
        )
        for _, assignment in timings
    ]
    data, optimizer = max(update_timings, key=sum)
    crowding = pipeline_seconds * software.crowding * min(1, max(0, memory_utilization - software.crowded) / 0.1)

    # If the local batch does not divide evenly, some micro-batches have one sequence fewer.
    local_batch_size = -(-workload.config.batch.global_size // layout.dp)
    effective_micro_batch_count = local_batch_size / partition.micro_size
    step_components = [effective_micro_batch_count * seconds for seconds in slowest_components]
    pipeline = micro_batch_count * send_seconds
    return TimeBreakdown._make([*step_components, pipeline, bubble, data, optimizer, stragglers, crowding])


def estimate_stage_seconds(workload: Workload, candidate: Candidate) -> dict[int, float]:
    """Return the forward and backward time of one micro-batch, by pipeline stage index."""
    layout = candidate.layout
    _, partition = workload.split_micro_batches(candidate)
    spans_nodes = build_collective_cost_model(workload, layout.pp, workload.world_size // layout.pp).node_count > 1
    stage_seconds = {}
    for assignment in get_stage_assignments(workload, layout):
        for rank in assignment.ranks:
            stage_indices = [index for index, stage_rank in enumerate(layout.stage_ranks) if stage_rank == rank]
            for index, stage in zip(stage_indices, assignment.stages, strict=True):
                stage_seconds[index] = sum(_estimate_micro_batch_seconds(workload, partition, (stage,), spans_nodes))
    return stage_seconds


def _estimate_micro_batch_seconds(
    workload: Workload, partition: LayerPartition, stages: tuple[StageContents, ...], pipeline_spans_nodes: bool
) -> list[float]:
    """Return the first six fields of `TimeBreakdown`, for one micro-batch."""
    totals = [0.0] * 6
    for stage in stages:
        for kind, layer_count in stage.layers:
            components = _estimate_layer_seconds(workload, partition, kind, pipeline_spans_nodes)
            totals = [total + layer_count * seconds for total, seconds in zip(totals, components, strict=True)]
        if stage.has_head:
            compute, tensor = _estimate_head_seconds(workload, partition)
            totals[0] += compute
            totals[3] += tensor
    return totals


def _estimate_memory_seconds(workload: Workload, byte_count: float) -> float:
    cluster = workload.cluster
    return byte_count / (cluster.device.memory_gb_s * 1e9 * workload.cores_per_rank * cluster.software.memory)


def _get_non_fp8_flops(workload: Workload) -> float:
    """Return the peak FLOP/s of the operations that stay in 16 bits under fp8."""
    return workload.peak_flops / 2 if workload.precision == "fp8" else workload.peak_flops


def _get_fp32_flops(workload: Workload) -> float:
    tflops = workload.cluster.device.tflops
    return tflops.get("fp32", min(tflops.values())) * 1e12 * workload.cores_per_rank


def _estimate_matmul_seconds(
    workload: Workload,
    row_count: float,
    in_features: int,
    out_features: int,
    group_count: int = 1,
    allows_fp8: bool = True,
) -> float:
    """Time [row_count, in_features] x [in_features, out_features]. Memory traffic dominates if a dimension is small."""
    software = workload.cluster.software
    element_count = row_count * (in_features + out_features) + group_count * in_features * out_features
    flops_per_second = _get_non_fp8_flops(workload) * software.matmul
    if allows_fp8 and workload.precision == "fp8":
        flops_per_second = workload.peak_flops * (software.fp8_matmul or software.matmul)
    compute_seconds = 2 * row_count * in_features * out_features / flops_per_second
    return compute_seconds + _estimate_memory_seconds(workload, workload.itemsize * element_count)


def _estimate_accumulation_seconds(workload: Workload, parameter_count: int, is_fp8: bool) -> float:
    """An fp8 matmul cannot accumulate into its output, so a separate kernel adds its result to the fp32 gradient."""
    if workload.itemsize == 4:
        return _estimate_memory_seconds(workload, 4 * parameter_count)
    bytes_per_parameter = _UNFUSED_ACCUMULATION_BYTES if is_fp8 else workload.cluster.software.accumulation_bytes
    return _estimate_memory_seconds(workload, parameter_count * bytes_per_parameter)


def _get_layer_host_us(workload: Workload, partition: LayerPartition) -> float:
    """The conditions mirror those under which the engine captures CUDA graphs, except for its free memory check."""
    config = workload.config
    model = workload.architecture
    software = workload.cluster.software
    reads_group_sizes = model.moe and (partition.ep > 1 or not partition.is_compiled)
    has_offload = config.parallel.offload != "none" or config.offload_activations
    can_capture = config.cuda_graphs and workload.itemsize == 2 and not has_offload
    can_capture = can_capture and not TASKS[config.task].has_custom_loss
    if software.graph_layer_us is None or not can_capture or reads_group_sizes or model.head_type == "span":
        return software.layer_us
    return software.graph_layer_us


def _estimate_layer_compute_seconds(
    workload: Workload, partition: LayerPartition, kind: LayerKind
) -> tuple[float, float, float]:
    """Return the seconds of all computation, of recomputation, and of one forward pass of attention."""
    shape = get_local_layer_shape(workload, partition, kind)
    software = workload.cluster.software
    hidden_size = workload.architecture.hidden_size
    itemsize = workload.itemsize
    token_count = shape.token_count
    mlp_row_count = shape.mlp_row_count
    traffic_factor = 1 if partition.is_compiled else _EAGER_TRAFFIC_FACTOR
    is_fp8 = workload.precision == "fp8"

    # (row_count, feature_count, group_count) of the QKV, out, up and down projections.
    projections = [
        (token_count, shape.qkv_size, 1),
        (token_count, shape.q_size, 1),
        (mlp_row_count, shape.up_size, shape.num_local_experts),
        (mlp_row_count, shape.intermediate_size, shape.num_local_experts),
    ]
    matmul_seconds = [
        _estimate_matmul_seconds(workload, row_count, hidden_size, feature_count, group_count)
        for row_count, feature_count, group_count in projections
    ]
    attention_flops_per_second = _get_non_fp8_flops(workload) * software.attention
    attention_slowdown = (traffic_factor if workload.cluster.is_cpu else 1) ** 0.5
    attention_flops = 4 * token_count * shape.q_size * shape.mean_key_count
    attention_seconds = attention_flops / attention_flops_per_second * attention_slowdown
    attention_seconds += shape.custom_block_flops / attention_flops_per_second

    norm_bytes = shape.residual_token_count * hidden_size * (20 + 4 * itemsize)
    activation_bytes = mlp_row_count * (shape.up_size + shape.intermediate_size) * itemsize
    copy_bytes = 2 * token_count * shape.qkv_size * itemsize
    if shape.moe:
        copy_bytes += 4 * mlp_row_count * hidden_size * itemsize
    elementwise_bytes = traffic_factor * (norm_bytes + activation_bytes + copy_bytes)
    elementwise_seconds = _estimate_memory_seconds(workload, elementwise_bytes)

    # LoRA's low-rank matmuls run once forward and twice backward, and a third of them read the tensor they add to.
    adapter_seconds = []
    for (row_count, feature_count, _), (lora_rank_sum, _) in zip(projections, kind.lora_shapes, strict=True):
        if lora_rank_sum:
            total_features = hidden_size + feature_count
            low_rank_seconds = _estimate_matmul_seconds(workload, row_count, lora_rank_sum, total_features)
            read_seconds = _estimate_memory_seconds(workload, itemsize * row_count * total_features / 3)
            adapter_seconds.append(low_rank_seconds + read_seconds)
    lora_seconds = sum(adapter_seconds)

    forward = sum(matmul_seconds) + lora_seconds + attention_seconds + elementwise_seconds
    backward = sum(matmul_seconds) + 2 * lora_seconds + 2 * attention_seconds + 1.5 * elementwise_seconds
    has_fp8_weight_grad = is_fp8 and shape.num_local_experts == 1
    for seconds, parameter_count, is_trainable in zip(
        matmul_seconds, shape.matrix_parameter_counts, kind.trainable_projections, strict=True
    ):
        if is_trainable:
            backward += seconds + _estimate_accumulation_seconds(workload, parameter_count, has_fp8_weight_grad)
    if is_fp8:
        input_count = token_count * (hidden_size + shape.q_size)
        input_count += mlp_row_count * (hidden_size + shape.intermediate_size)
        gradient_count = token_count * (hidden_size + shape.qkv_size) + mlp_row_count * (hidden_size + shape.up_size)
        forward += _estimate_memory_seconds(workload, software.fp8_cast_bytes * input_count)
        backward += _estimate_memory_seconds(workload, software.fp8_cast_bytes * gradient_count)
    if kind.skips_backward:
        return forward, 0.0, attention_seconds

    recompute = 0.0
    if partition.recompute == "full":
        recompute = forward
    elif partition.recompute != "none":
        recompute = _estimate_memory_seconds(workload, traffic_factor * (norm_bytes / 2 + activation_bytes))
    return forward + backward, recompute, attention_seconds


@functools.lru_cache(2**14)
def _estimate_layer_seconds(
    workload: Workload, partition: LayerPartition, kind: LayerKind, pipeline_spans_nodes: bool
) -> tuple[float, ...]:
    """Return the first six fields of `TimeBreakdown`, for one micro-batch in one layer."""
    shape = get_local_layer_shape(workload, partition, kind)
    software = workload.cluster.software
    hidden_size = workload.architecture.hidden_size
    itemsize = workload.itemsize
    token_count = shape.token_count
    cp = partition.cp
    compute, recompute, attention_seconds = _estimate_layer_compute_seconds(workload, partition, kind)
    pass_count = 1 if kind.skips_backward else 2 + (partition.recompute == "full")

    collective_count = 0
    tensor = 0.0
    if partition.tp > 1:
        # Each pass has two all-gathers and two reduce-scatters, and weight gradients gather their inputs again.
        tp_group = build_collective_cost_model(workload, partition.tp, 1)
        collective_count = 4 * pass_count + 2 * (partition.sequence_parallel and not kind.skips_backward)
        gather_seconds = tp_group.get_all_gather_seconds(token_count * hidden_size * itemsize)
        tensor = collective_count * (gather_seconds * (1 - software.overlap.tensor) + tp_group.stall_seconds)
    host_us = _get_layer_host_us(workload, partition) * (pass_count + 1) / 3
    host_us += collective_count * partition.tp * software.pipeline_rank_us * pipeline_spans_nodes

    context = 0.0
    cp_group = build_collective_cost_model(workload, cp, partition.tp)
    if cp > 1 and partition.uses_ring_attention:
        # Keys and values circulate in every pass, and their fp32 gradients in the backward pass.
        send_seconds = cp_group.get_send_seconds(2 * token_count * shape.kv_size * itemsize) * (cp - 1) * pass_count
        send_seconds += cp_group.get_send_seconds(8 * token_count * shape.kv_size) * cp * (not kind.skips_backward)
        overlap_seconds = attention_seconds * (2 * pass_count - 1) * (1 - 1 / cp)
        context = send_seconds - software.overlap.ring * min(send_seconds, overlap_seconds)
        context += _estimate_memory_seconds(workload, 24 * token_count * shape.q_size * cp)  # merges partial outputs
        collective_count += 3 * cp * pass_count
    elif cp > 1:
        feature_count = 2 * shape.q_size + 2 * max(shape.kv_size, cp * workload.architecture.head_dim)
        exchanged_bytes = token_count * feature_count * itemsize
        context = 2 * pass_count * cp_group.get_all_to_all_seconds(exchanged_bytes / 2)
        context += _estimate_memory_seconds(workload, 4 * pass_count * exchanged_bytes)
        collective_count += 2 * pass_count

    expert = 0.0
    if shape.moe and partition.ep > 1:
        ep_group = build_collective_cost_model(workload, partition.ep, partition.tp)
        routed_bytes = shape.mlp_row_count * hidden_size * itemsize
        copy_seconds = _estimate_memory_seconds(workload, 2 * routed_bytes)
        expert = 2 * pass_count * (ep_group.get_all_to_all_seconds(routed_bytes) + copy_seconds)
        collective_count += 3 * pass_count

    host_seconds = (host_us + collective_count * software.collective_us) * 1e-6
    device_seconds = compute + recompute + tensor + context + expert
    # On a CPU, host and device time add up. A GPU runs asynchronously, so the total is a smooth maximum of the two.
    launch = host_seconds
    if not workload.cluster.is_cpu:
        launch = (device_seconds**8 + host_seconds**8) ** (1 / 8) - device_seconds
    return compute, recompute, launch, tensor, context, expert


@functools.lru_cache(2**12)
def _estimate_head_seconds(workload: Workload, partition: LayerPartition) -> tuple[float, float]:
    """Return the seconds of computation and of tensor-parallel communication. The latter includes the embedding's."""
    model = workload.architecture
    software = workload.cluster.software
    hidden_size = model.hidden_size
    local_vocab_size = model.vocab_size // partition.tp
    token_count = get_local_layer_shape(workload, partition, workload.layer_kinds[0]).token_count
    row_count = token_count * workload.label_fraction
    has_fp8_backward = workload.precision == "fp8" and software.fp8_head_backward and model.head_type != "masked_token"
    traffic_factor = 1 if partition.is_compiled else _EAGER_TRAFFIC_FACTOR

    forward = _estimate_matmul_seconds(workload, row_count, hidden_size, local_vocab_size, allows_fp8=False)
    backward = _estimate_matmul_seconds(workload, row_count, hidden_size, local_vocab_size, allows_fp8=has_fp8_backward)
    backward *= 1 + workload.trains_head
    compute = (forward + backward) * bool(row_count)
    compute += _estimate_memory_seconds(workload, row_count * local_vocab_size * software.logit_bytes * traffic_factor)
    if workload.trains_head:
        compute += _estimate_accumulation_seconds(workload, local_vocab_size * hidden_size, has_fp8_backward)
    tp_group = build_collective_cost_model(workload, partition.tp, 1)
    gather_seconds = tp_group.get_all_gather_seconds(token_count * hidden_size * workload.itemsize)
    return compute, 4 * (gather_seconds + tp_group.stall_seconds)


def _estimate_data_parallel_seconds(
    workload: Workload,
    layout: ParallelLayout,
    assignment: StageAssignment,
    micro_batch_count: int,
    micro_batch_seconds: float,
) -> float:
    """Return the data-parallel communication time per step that computation does not overlap."""
    parameters = count_rank_parameters(workload, layout.tp, layout.ep, assignment.stages)
    every_micro_batch_seconds = 0.0
    last_micro_batch_seconds = 0.0
    after_backward_seconds = 0.0
    for counts, shard_count, ep in (
        (parameters.dense, layout.shard_count, 1),
        (parameters.experts, layout.expert_shard_count, layout.ep),
    ):
        if not counts.total:
            continue
        replica_count = layout.dp * layout.cp // ep // shard_count
        shard_group = build_collective_cost_model(workload, shard_count, layout.tp * ep)
        replica_group = build_collective_cost_model(workload, replica_count, layout.tp * ep * shard_count)
        gathered_count = counts.total if layout.zero == 3 else counts.trainable
        reduce_scatter = shard_group.get_all_gather_seconds(4 * counts.trainable, counts.bucket_count)
        all_reduce = replica_group.get_all_reduce_seconds(4 * counts.trainable / shard_count, counts.bucket_count)
        all_gather = shard_group.get_all_gather_seconds(workload.itemsize * gathered_count, counts.bucket_count)
        if shard_count == 1 and layout.zero < 2:
            last_micro_batch_seconds += all_reduce
        elif layout.zero == 1:
            last_micro_batch_seconds = last_micro_batch_seconds + reduce_scatter + all_gather
            after_backward_seconds += all_reduce
        else:
            every_micro_batch_seconds = every_micro_batch_seconds + reduce_scatter + 2 * all_gather * (layout.zero == 3)
            after_backward_seconds += all_reduce
            last_micro_batch_seconds += all_gather * (layout.zero == 2)
            if micro_batch_count > 1:
                every_micro_batch_seconds += _estimate_memory_seconds(workload, 12 * counts.trainable / shard_count)

    embedding_count = count_embedding_parameters(workload, layout.tp)
    has_embedding = any(stage.has_embedding for stage in assignment.stages)
    has_head = any(stage.has_head for stage in assignment.stages)
    if workload.architecture.tie_word_embeddings and layout.stage_ranks[-1] and (has_embedding or has_head):
        tied_group = build_collective_cost_model(workload, 2, workload.world_size // 2)
        tied_grad_bytes = 4 * embedding_count * workload.trains_embedding / layout.shard_count
        after_backward_seconds += tied_group.get_all_reduce_seconds(tied_grad_bytes)

    overlap = workload.cluster.software.overlap
    overlap_fraction = (overlap.zero0, overlap.zero1, overlap.zero2, overlap.zero2)[layout.zero]
    # The embedding's gradient is computed last and its weights are needed first, so nothing overlaps its collectives.
    overlap_fraction *= 1 - embedding_count * has_embedding / max(1, parameters.dense.total + parameters.experts.total)
    every_overlap_seconds = min(overlap_fraction * every_micro_batch_seconds, micro_batch_seconds)
    last_overlap_seconds = min(overlap_fraction * last_micro_batch_seconds, micro_batch_seconds * 2 / 3)
    exposed_seconds = micro_batch_count * (every_micro_batch_seconds - every_overlap_seconds)
    return exposed_seconds + last_micro_batch_seconds - last_overlap_seconds + after_backward_seconds


def _estimate_optimizer_seconds(
    workload: Workload, layout: ParallelLayout, assignment: StageAssignment, micro_batch_count: int, is_compiled: bool
) -> float:
    cluster = workload.cluster
    itemsize = workload.itemsize
    optimizer_name = workload.config.optimizer.name
    parameters = count_rank_parameters(workload, layout.tp, layout.ep, assignment.stages)
    local_count = parameters.dense.trainable / layout.shard_count
    if parameters.experts.total:
        local_count += parameters.experts.trainable / layout.expert_shard_count

    # The gradient norm reads the gradient. The update reads it again, and reads and writes master weights and moments.
    traffic_factor = 1 if is_compiled else _EAGER_TRAFFIC_FACTOR
    update_bytes = local_count * (16 + 2 * workload.moment_bytes + itemsize % 4) * traffic_factor
    seconds = cluster.software.step_ms * 1e-3 + _estimate_memory_seconds(workload, update_bytes)
    if layout.offload != "none" and not cluster.is_cpu:
        # The link is full duplex, so the streamed update costs one direction: the upload of masters and moments.
        bytes_per_parameter = (4 + workload.moment_bytes) * (2 if optimizer_name == "lamb" else 1)
        bytes_per_parameter += 4 * (micro_batch_count + 1) * (layout.zero >= 2)
        bytes_per_parameter += itemsize * 2 * micro_batch_count * (layout.offload == "parameters")
        bandwidth = min(cluster.device.host_gb_s * 1e9, _HOST_BYTES_PER_SECOND / 2 / workload.local_world_size)
        seconds += local_count * bytes_per_parameter / bandwidth
    if optimizer_name == "muon":
        flops_per_second = _get_fp32_flops(workload) * cluster.software.matmul
        seconds += parameters.muon_flops * layout.pp / workload.world_size / flops_per_second
    return seconds
