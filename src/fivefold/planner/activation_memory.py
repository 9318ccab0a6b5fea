"""Activation memory of one micro-batch in one layer or head: the tensors that kernels save, and their temporaries.

An eager kernel allocates one tensor per operation, mostly in fp32. The multipliers here come from the kernels' source.
The model assumes one document per sequence and uniform routing across experts.
"""

import functools
from typing import NamedTuple

from fivefold.kernels import tile_sizes
from fivefold.planner.workload import LayerKind, LayerPartition, LocalLayerShape, Workload, get_local_layer_shape


class LayerBytes(NamedTuple):
    saved: int
    """Allocated from the layer's forward pass until its backward pass."""
    peak: int
    """The maximum during either pass, including `saved`."""
    deferred: int
    """Retained for the weight gradients when the pipeline schedule defers them."""
    peak_with_deferral: int


class HeadBytes(NamedTuple):
    saved: int
    """The final norm's input, its output, and that output's gradient, which the head computes in its forward pass."""
    forward_temporaries: int
    """In addition to `saved`, before the first write to the gradient of the head's weight."""
    backward_temporaries: int


class _AttentionBytes(NamedTuple):
    saved: int
    """In addition to q, k, v and the output."""
    forward_temporaries: int
    backward_temporaries: int


def offloads_inputs(workload: Workload, partition: LayerPartition) -> bool:
    """Return whether the inputs of recomputed layers move to host memory. On a CPU, that is the device's memory."""
    return workload.config.offload_activations and partition.recompute == "full" and not workload.cluster.is_cpu


@functools.lru_cache(2**14)
def estimate_layer_bytes(workload: Workload, partition: LayerPartition, kind: LayerKind) -> LayerBytes:
    shape = get_local_layer_shape(workload, partition, kind)
    model = workload.architecture
    itemsize = workload.itemsize
    token_count = shape.token_count
    mlp_row_count = shape.mlp_row_count
    moe = shape.moe
    is_eager = not partition.is_compiled
    is_selective = partition.recompute == "selective"
    is_16_bit = itemsize < 4
    gathers_inputs = shape.residual_token_count < token_count

    # Tensor sizes in bytes. The residual stream is fp32. `local_hidden` is a norm's output for this rank's tokens, and
    # `full_hidden` is that output after the sequence-parallel all-gather.
    residual = 4 * shape.residual_token_count * model.hidden_size
    local_hidden = itemsize * shape.residual_token_count * model.hidden_size
    full_hidden = itemsize * token_count * model.hidden_size
    qkv = itemsize * token_count * shape.qkv_size
    attention_output = itemsize * token_count * shape.q_size
    up_output = itemsize * mlp_row_count * shape.up_size
    intermediate = itemsize * mlp_row_count * shape.intermediate_size
    routed = itemsize * mlp_row_count * model.hidden_size * bool(moe)

    # Cumulative saved bytes at each point of the forward pass.
    attention = _estimate_attention_bytes(workload, partition, shape, kind)
    saves_qkv_input = kind.saves_input(0) and (is_16_bit if model.post_norm else not is_selective)
    saved_before_attention = residual + local_hidden * saves_qkv_input + qkv * model.qk_norm
    # LoRA saves the output of each A matrix. The attention output is always saved, but its dropout result is extra.
    for projection_index, (lora_rank_sum, _) in enumerate(kind.lora_shapes):
        row_count = mlp_row_count if projection_index >= 2 else token_count
        saved_before_attention += itemsize * lora_rank_sum * row_count
    dropout_output = attention_output * bool(model.lora and model.lora.dropout and kind.saves_input(1))
    saved_after_attention = saved_before_attention + qkv + attention_output + attention.saved + dropout_output
    saved_after_attention += shape.custom_block_saved_bytes
    saved_before_mlp = saved_after_attention + residual + local_hidden * (kind.saves_input(2) and not is_selective)
    if moe:
        saved_before_mlp += routed + token_count * (4 * moe.num_experts + 40 * moe.num_experts_per_token)
    saved = saved_before_mlp + up_output + intermediate * (kind.saves_input(3) and not is_selective) + routed

    # Temporaries of each kernel.
    qkv_grad, out_grad, up_grad, down_grad = _estimate_weight_grad_temporaries(workload, partition, shape, kind)
    if is_eager:
        fp32_intermediate = 4 * mlp_row_count * shape.intermediate_size
        activation_forward = fp32_intermediate * (4 + is_16_bit + (model.activation != "silu"))
        activation_backward = max(activation_forward, fp32_intermediate * (2 + itemsize) * model.has_gated_mlp)
        norm_temporaries = residual * (4 + is_16_bit + model.uses_layer_norm)
    else:
        activation_forward = intermediate
        activation_backward = up_output
        norm_temporaries = residual
    rope_temporaries = max(2 * qkv, 4 * token_count * shape.q_size * (3 + is_16_bit + 2 * model.qk_norm) * is_eager)
    # A matmul's input is recomputed or gathered again for the weight gradient.
    recomputed_input = full_hidden if is_selective or gathers_inputs else 0
    # The gradient of a residual branch's output, unless it aliases the residual stream's gradient.
    branch_grad = full_hidden if is_16_bit or partition.tp > 1 or model.residual_dropout else 0
    reduction_temporaries = full_hidden * (1 + (partition.tp > 1 and workload.cluster.is_cpu))
    mlp_input = routed or recomputed_input
    down_temporaries = max(down_grad + intermediate * is_selective, (activation_forward - intermediate) * is_selective)

    # Cumulative bytes retained for deferred weight gradients, in backward order.
    deferred_after_down = intermediate + (routed or branch_grad or residual)
    deferred_after_mlp = deferred_after_down + up_output + (routed or full_hidden)
    deferred_after_out = deferred_after_mlp + branch_grad
    deferred_before_qkv = deferred_after_out + attention_output
    deferred = deferred_before_qkv + qkv + full_hidden
    # One (live bytes, deferred bytes) pair for each kernel of the backward pass.
    backward_points = [
        (saved + (residual + norm_temporaries) * model.post_norm, 0),
        (saved + branch_grad + routed * (1 + 2 * is_eager * (4 // itemsize)), 0),
        (saved - routed + (routed or branch_grad) + intermediate + down_temporaries, 0),
        (saved_before_mlp + up_output + intermediate + activation_backward, deferred_after_down),
        (saved_before_mlp + up_output + mlp_input + (0 if moe else full_hidden) + up_grad, deferred_after_down),
        (
            saved_after_attention + residual + max(reduction_temporaries, local_hidden + norm_temporaries),
            deferred_after_mlp,
        ),
        (saved_after_attention + residual + branch_grad + attention_output + out_grad, deferred_after_mlp),
        (saved_after_attention + residual + attention_output + attention.backward_temporaries, deferred_after_out),
        (saved_before_attention + residual + qkv + rope_temporaries, deferred_before_qkv),
        (saved_before_attention + residual + qkv + recomputed_input + full_hidden + qkv_grad, deferred_before_qkv),
        (residual + local_hidden + norm_temporaries + residual, deferred),
    ]
    block_input = local_hidden * is_selective + full_hidden * gathers_inputs  # live during the block's forward pass
    forward_peak = block_input + max(
        saved_after_attention + qkv + attention.forward_temporaries,
        saved_before_mlp + up_output + activation_forward,
        saved + 2 * full_hidden + residual,
    )
    if model.post_norm:  # the last norm saves its input, and that input's gradient is a separate tensor
        saved += residual
        for index in range(1, 5):
            live_bytes, deferred_bytes = backward_points[index]
            backward_points[index] = (live_bytes + residual, deferred_bytes)
    if kind.skips_backward:
        largest_temporaries = max(up_output + activation_forward, 2 * qkv + attention.forward_temporaries)
        no_grad_peak = 2 * residual + full_hidden + largest_temporaries
        return LayerBytes(0, no_grad_peak, 0, no_grad_peak)

    # The layer's output and that output's gradient stay allocated until the layer's backward pass ends.
    output_and_grad = 2 * residual
    is_full_recompute = partition.recompute == "full"
    backward_peak = output_and_grad + max(live_bytes for live_bytes, _ in backward_points)
    peak = max(forward_peak + residual * is_full_recompute, backward_peak)
    peak_with_deferral = max(peak, output_and_grad + max(map(sum, backward_points)))
    if is_full_recompute:
        saved = 0 if offloads_inputs(workload, partition) else residual
    return LayerBytes(saved, peak, deferred, peak_with_deferral)


def _estimate_weight_grad_temporaries(
    workload: Workload, partition: LayerPartition, shape: LocalLayerShape, kind: LayerKind
) -> list[int]:
    """Return the bytes of the 16-bit weight gradient that each projection (QKV, out, up, down) materializes.

    A 16-bit matmul writes its weight gradient to a temporary, which is then added to the fp32 gradient. On a GPU,
    dense 16-bit matmuls and compiled grouped matmuls accumulate directly and need no temporary.
    """
    is_16_bit = workload.itemsize < 4
    grad_bytes = []
    for parameter_count, is_trainable in zip(shape.matrix_parameter_counts, kind.trainable_projections, strict=True):
        grad_bytes.append(workload.itemsize * parameter_count * (is_16_bit and is_trainable))
    attention_grad_bytes = grad_bytes[:2]
    mlp_grad_bytes = grad_bytes[2:]
    if workload.cluster.is_cpu:
        return attention_grad_bytes + [size // shape.num_local_experts for size in mlp_grad_bytes]
    has_dense_temporary = workload.precision == "fp8"
    has_mlp_temporary = not partition.is_compiled if shape.moe else has_dense_temporary
    attention_temporaries = [size * has_dense_temporary for size in attention_grad_bytes]
    mlp_temporaries = [size * has_mlp_temporary for size in mlp_grad_bytes]
    return attention_temporaries + mlp_temporaries


def _estimate_attention_bytes(
    workload: Workload, partition: LayerPartition, shape: LocalLayerShape, kind: LayerKind
) -> _AttentionBytes:
    model = workload.architecture
    itemsize = workload.itemsize
    is_cpu = workload.cluster.is_cpu
    token_count = shape.token_count
    num_heads = shape.num_heads
    seq_len = workload.config.data.seq_len
    uses_ring = partition.cp > 1 and partition.uses_ring_attention
    has_dropout = model.attention_dropout > 0

    # Tensor sizes in bytes.
    q = itemsize * token_count * shape.q_size
    kv = 2 * itemsize * token_count * shape.kv_size
    lse = 4 * token_count * num_heads
    saved = lse
    if partition.cp > 1 and not uses_ring:
        # Ulysses: the all-to-all's results replace q, k and v, and the output is saved twice.
        num_heads //= partition.cp
        kv_replica_count = max(1, partition.cp // shape.num_kv_heads)
        saved += q + kv * (kv_replica_count - 1)
        kv *= kv_replica_count
    # Ring attention adds send and receive buffers for key/value blocks, and fp32 accumulators.
    ring_forward = uses_ring * (3 * kv + 8 * token_count * shape.q_size)
    ring_backward = uses_ring * (4 * token_count * shape.q_size + 2 * kv + 2 * kv * 4 // itemsize)
    if not is_cpu and itemsize < 4:
        if uses_ring or has_dropout:  # fivefold's flash attention kernel
            backward = q + kv * (1 + uses_ring) + ring_backward
            return _AttentionBytes(saved + lse * has_dropout, q * uses_ring + ring_forward, backward)
        # The vendor's kernel accumulates dq in fp32, and dk and dv per query head.
        return _AttentionBytes(saved, 0, 3 * q + kv + 2 * q * (shape.kv_size < shape.q_size))

    window = model.sliding_windows[kind.layer_index]
    supports_sdpa = not uses_ring and not has_dropout and (window is None or window >= seq_len)
    is_small = token_count * shape.q_size * seq_len <= tile_sizes.MAX_CPU_SDPA_MULTIPLICATIONS
    if is_cpu and supports_sdpa and is_small and workload.matmul_itemsize == itemsize:  # PyTorch's kernel
        return _AttentionBytes(saved, 0, q + kv)

    # The tiled kernel.
    is_eager = not partition.is_compiled
    score_itemsize = workload.matmul_itemsize
    has_16_bit_scores = score_itemsize < 4
    local_seq_len = max(1, seq_len // partition.cp) if uses_ring else seq_len
    scores_per_head, tile_score_count, previous_tile_score_count = _count_tile_scores(
        local_seq_len, window, model.is_causal, partition.micro_size, num_heads, is_cpu
    )
    max_tile_rows, _ = tile_sizes.CPU_ATTENTION_TILE if is_cpu else tile_sizes.GPU_ATTENTION_TILE
    tile_rows = min(local_seq_len, max_tile_rows)
    batch_chunk_count = max(1, partition.micro_size * num_heads * tile_rows * local_seq_len // tile_score_count)
    operand_copies = (kv + 2 * q * tile_rows // local_seq_len) // batch_chunk_count  # a tile copies its operands
    scores = score_itemsize * tile_score_count
    previous_scores = score_itemsize * previous_tile_score_count  # not yet freed when the next tile starts
    fp32_scores = 4 * tile_score_count
    can_save_scores = is_cpu and partition.recompute != "selective" and not uses_ring and workload.precision != "fp16"
    max_saved_scores = tile_sizes.MAX_SAVED_KEYS_PER_HEAD_DIM * model.head_dim * seq_len
    saves_scores = can_save_scores and scores_per_head <= max_saved_scores
    if saves_scores:
        saved += score_itemsize * scores_per_head * num_heads * partition.micro_size + lse
        softmax_backward = fp32_scores * (2 + has_dropout + has_16_bit_scores) if is_eager else scores
        tile_backward = (previous_scores + scores) * (1 + has_dropout) + softmax_backward
    else:
        softmax_backward = fp32_scores * (4 + has_dropout) + scores * has_16_bit_scores if is_eager else 2 * scores
        tile_backward = 2 * previous_scores + 2 * scores + max(2 * previous_scores, softmax_backward)
    softmax_forward = fp32_scores * (3 + 2 * has_dropout) if is_eager else scores * (1 + has_dropout)
    forward = q + scores + previous_scores * (not saves_scores) + softmax_forward
    backward = q * (1 + saves_scores) + kv * 4 // itemsize + operand_copies + tile_backward
    return _AttentionBytes(saved, forward + ring_forward, backward + ring_backward)


@functools.lru_cache(4096)
def _count_tile_scores(
    seq_len: int, window: int | None, is_causal: bool, batch_size: int, num_heads: int, is_cpu: bool
) -> tuple[int, int, int]:
    """Return three score counts: all tiles of one head of one sequence, the largest tile, and the tile before that."""
    tile_rows, max_tile_scores = tile_sizes.CPU_ATTENTION_TILE if is_cpu else tile_sizes.GPU_ATTENTION_TILE
    alignment = tile_sizes.KEY_ALIGNMENT
    scores_per_head = 0
    last_tile_scores = 0
    largest_and_previous = (0, 0)
    for query_start in range(0, seq_len, tile_rows):
        query_stop = min(query_start + tile_rows, seq_len)
        query_count = query_stop - query_start
        key_count = min(seq_len, -(-query_stop // alignment) * alignment) if is_causal else seq_len
        if window:
            key_count -= max(0, query_start - window + 1) // alignment * alignment
        scores_per_head += query_count * key_count
        sequences_per_tile = min(batch_size, max(1, max_tile_scores // (num_heads * tile_rows * key_count)))
        scores_per_sequence = num_heads * query_count * key_count
        tile_scores = sequences_per_tile * scores_per_sequence
        previous_tile_scores = tile_scores if batch_size >= 2 * sequences_per_tile else last_tile_scores
        largest_and_previous = max(largest_and_previous, (tile_scores, previous_tile_scores))
        last_tile_scores = (batch_size % sequences_per_tile or sequences_per_tile) * scores_per_sequence
    return scores_per_head, *largest_and_previous


@functools.lru_cache(4096)
def estimate_head_bytes(workload: Workload, partition: LayerPartition) -> HeadBytes:
    shape = get_local_layer_shape(workload, partition, workload.layer_kinds[0])
    model = workload.architecture
    hidden_size = model.hidden_size
    residual = 4 * shape.residual_token_count * hidden_size
    if not workload.label_fraction:
        return HeadBytes(residual + 8 * shape.token_count * hidden_size, 0, 0)

    itemsize = workload.itemsize
    logit_itemsize = workload.matmul_itemsize
    is_cpu = workload.cluster.is_cpu
    is_eager = not partition.is_compiled
    is_16_bit = itemsize < 4
    local_vocab_size = -(-model.vocab_size // partition.tp)
    label_count = round(shape.token_count * workload.label_fraction + 1)
    row_count = min(shape.token_count, -(-label_count // 16) * 16)
    chunk_rows = min(row_count, tile_sizes.get_logit_chunk_rows(row_count, local_vocab_size, logit_itemsize, is_cpu))
    block_columns = min(local_vocab_size, tile_sizes.get_logit_block_columns(local_vocab_size, is_cpu))
    fp32_hidden = 4 * chunk_rows * hidden_size
    logits = logit_itemsize * chunk_rows * local_vocab_size
    softmax_bytes_per_logit = 8 + 4 * (logit_itemsize < 4) if is_eager else logit_itemsize
    softmax_bytes_per_column = chunk_rows * softmax_bytes_per_logit
    # If the last block has fewer columns, the peak may be in the block before it.
    remainder_columns = local_vocab_size % block_columns
    loss_temporaries = max(
        softmax_bytes_per_column * block_columns - logit_itemsize * chunk_rows * remainder_columns,
        softmax_bytes_per_column * remainder_columns,
        fp32_hidden * (2 + is_eager),
    )
    weight_grad_temporaries = max(
        itemsize * block_columns * hidden_size * (is_16_bit and is_cpu) + itemsize * chunk_rows * hidden_size,
        fp32_hidden * (1 + is_16_bit),
    )
    transform = row_count * hidden_size * (4 + 2 * itemsize) * (model.head_type == "masked_token")
    saved = residual + 2 * itemsize * row_count * hidden_size + transform
    loss_peak = logits + fp32_hidden + loss_temporaries
    weight_grad_peak = logits + fp32_hidden + weight_grad_temporaries
    return HeadBytes(saved, loss_peak, max(weight_grad_peak, loss_peak * (chunk_rows < row_count)))


def estimate_input_bytes(workload: Workload, partition: LayerPartition) -> int:
    """Return the bytes per micro-batch that all layers share: rotary angles, and tile masks (CPU) or ids (GPU)."""
    shape = get_local_layer_shape(workload, partition, workload.layer_kinds[0])
    model = workload.architecture
    ring_step_count = partition.cp if partition.uses_ring_attention else 1
    mask_bytes = 8 * shape.num_heads * len(set(model.sliding_windows)) * ring_step_count
    rotary_bytes = 8 * model.head_dim * bool(model.rotary)
    return shape.token_count * (rotary_bytes + (mask_bytes if workload.cluster.is_cpu else 16))
