"""Validates a parallel layout for a model, and finds the nearest valid one.

This module does not import torch, so validation runs before the ranks start.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from fivefold.config import ParallelConfig, RunConfig
from fivefold.models import cost
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.block_validation import find_block_layout_error
from fivefold.utils.errors import UserError

PARALLEL_AXES = ("dp", "tp", "pp", "cp", "ep")
MAX_WORLD_SIZE = 2**17


class ParallelLayout(ParallelConfig):
    """The run file's `parallel` section, with `dp` resolved to an integer."""

    dp: int = 1

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def is_v_schedule(self) -> bool:
        """Whether stages map to ranks in ascending, then descending order, so that rank 0 also has the last stage."""
        return self.schedule in ("zero_bubble", "dualpipev")

    @property
    def stage_ranks(self) -> list[int]:
        """The pipeline rank of each stage."""
        ascending_ranks = list(range(self.pp))
        if self.pp > 1 and self.is_v_schedule:
            return ascending_ranks + ascending_ranks[::-1]
        return ascending_ranks * (self.stages_per_rank if self.pp > 1 and self.schedule == "interleaved" else 1)

    @property
    def shard_count(self) -> int:
        """The number of ranks across which ZeRO shards a dense weight's state."""
        return (self.shard_size or self.dp * self.cp) if self.zero else 1

    @property
    def expert_shard_count(self) -> int:
        return math.gcd(self.shard_count // math.gcd(self.shard_count, self.ep), self.dp * self.cp // self.ep)

    def __str__(self) -> str:
        sizes = [f"{axis}={getattr(self, axis)}" for axis in PARALLEL_AXES if getattr(self, axis) > 1]
        if self.zero > 0:
            sizes.append(f"zero={self.zero}")
        return " ".join(sizes) or "one process"


def check_sequence_length(config: RunConfig, architecture: Architecture) -> None:
    if architecture.max_sequence_length and architecture.max_sequence_length < config.data.seq_len:
        raise UserError(
            f"data.seq_len is {config.data.seq_len}, but the model takes at most {architecture.max_sequence_length}"
        )


def resolve_layout(requested: ParallelConfig, world_size: int | None) -> ParallelLayout:
    dp = (
        max(1, (world_size or 1) // (requested.tp * requested.pp * requested.cp))
        if requested.dp == "auto"
        else requested.dp
    )
    return ParallelLayout.model_validate(requested.model_dump(exclude={"auto"}) | {"dp": dp})


def choose_layout(
    config: RunConfig, architecture: Architecture, world_size: int | None, is_elastic: bool = False
) -> ParallelLayout:
    """Return the configured layout, or raise `UserError` with the nearest valid one.

    `world_size` is the job's rank count, if known. With `is_elastic`, use the largest valid layout that fits the job.
    """
    requested = config.parallel
    global_batch_size = config.batch.global_size
    layout = resolve_layout(requested, world_size)
    if layout.world_size > MAX_WORLD_SIZE:
        raise UserError(f"the layout has {layout.world_size:,} ranks, and the limit is {MAX_WORLD_SIZE:,}")
    if layout.offload == "parameters" and layout.zero != 3:
        raise UserError("parallel.offload: parameters needs parallel.zero: 3")
    error_message = _find_layout_error(layout, architecture, global_batch_size)
    if world_size not in (None, layout.world_size):
        error_message = error_message or f"dp x tp x pp x cp is {layout.world_size}, but the job has {world_size} ranks"
    if error_message is None:
        return layout
    max_world_size = world_size or layout.world_size
    candidates = (
        _find_nearest_layout(layout, rank_count, architecture, global_batch_size)
        for rank_count in range(max_world_size, 0, -1)
    )
    nearest = next(candidate for candidate in candidates if candidate is not None)
    if is_elastic and (requested.dp == "auto" or max_world_size < layout.world_size):
        return nearest
    overrides = [f"parallel.{key}={value}" for key, value in nearest if value != getattr(layout, key)]
    world_size_note = f", on {nearest.world_size} ranks" if nearest.world_size < max_world_size else ""
    raise UserError(
        f"{error_message}. The nearest layout that works{world_size_note}: {' '.join(overrides) or nearest}"
    )


def is_valid_layout(layout: ParallelLayout, architecture: Architecture, global_batch_size: int) -> bool:
    is_offload_valid = layout.offload != "parameters" or layout.zero == 3
    return is_offload_valid and _find_layout_error(layout, architecture, global_batch_size) is None


def _find_layout_error(layout: ParallelLayout, architecture: Architecture, global_batch_size: int) -> str | None:
    tp = layout.tp
    dp_cp_size = layout.dp * layout.cp
    stage_count = len(layout.stage_ranks)
    moe_layer_count = len(architecture.moe.layer_indices) if architecture.moe else 0
    intermediate_sizes = [architecture.intermediate_size] if moe_layer_count < architecture.num_layers else []
    if architecture.moe:
        intermediate_sizes.append(architecture.moe.intermediate_size)
    if global_batch_size < layout.dp:
        return f"batch.global_size ({global_batch_size}) is smaller than parallel.dp ({layout.dp})"
    if architecture.num_heads % tp:
        return f"parallel.tp ({tp}) does not divide the model's {architecture.num_heads} attention heads"
    if architecture.num_kv_heads % tp and tp % architecture.num_kv_heads:
        return (
            f"parallel.tp ({tp}) neither divides nor is a multiple of "
            f"the model's {architecture.num_kv_heads} key-value heads"
        )
    if any(size % tp for size in intermediate_sizes) or architecture.vocab_size < tp:
        return (
            f"parallel.tp ({tp}) does not divide the MLP's intermediate size ({min(intermediate_sizes)}), "
            "or exceeds the vocabulary size"
        )
    if layout.context == "ulysses" and architecture.num_heads % (tp * layout.cp):
        return (
            f"under ulysses, tp x cp ({tp * layout.cp}) must divide "
            f"the model's {architecture.num_heads} attention heads"
        )
    if layout.pp > architecture.num_layers or stage_count > architecture.num_layers + 2:
        return f"parallel.pp ({layout.pp}) makes {stage_count} stages, too many for {architecture.num_layers} layers"
    if layout.ep > 1 and not architecture.moe:
        return f"parallel.ep is {layout.ep}, but the model has no experts"
    if architecture.moe and architecture.moe.num_experts % layout.ep:
        return f"parallel.ep ({layout.ep}) does not divide the model's {architecture.moe.num_experts} experts"
    if dp_cp_size % layout.ep:
        return f"parallel.ep ({layout.ep}) does not divide dp x cp ({dp_cp_size})"
    if dp_cp_size % (layout.shard_size or 1):
        return f"parallel.shard_size ({layout.shard_size}) does not divide dp x cp ({dp_cp_size})"
    return find_block_layout_error(architecture, tp, layout.cp)


def get_divisors(n: int) -> list[int]:
    small_divisors = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small_divisors, *(n // d for d in small_divisors)})


def iterate_valid_layouts(
    base_layout: ParallelLayout, world_size: int, architecture: Architecture, global_batch_size: int
) -> Iterator[ParallelLayout]:
    """Yield the valid layouts of exactly `world_size` ranks that keep the other options of `base_layout`."""
    num_experts = architecture.moe.num_experts if architecture.moe else 1
    for tp, pp in itertools.product(
        get_divisors(math.gcd(world_size, architecture.num_heads)), get_divisors(world_size)
    ):
        if world_size % (tp * pp) or pp > architecture.num_layers:
            continue
        dp_cp_size = world_size // (tp * pp)
        shard_size = base_layout.shard_size and math.gcd(base_layout.shard_size, dp_cp_size)
        for cp, ep in itertools.product(get_divisors(dp_cp_size), get_divisors(math.gcd(dp_cp_size, num_experts))):
            layout = base_layout.model_copy(
                update={"dp": dp_cp_size // cp, "tp": tp, "pp": pp, "cp": cp, "ep": ep, "shard_size": shard_size}
            )
            if _find_layout_error(layout, architecture, global_batch_size) is None:
                yield layout


def _find_nearest_layout(
    layout: ParallelLayout, world_size: int, architecture: Architecture, global_batch_size: int
) -> ParallelLayout | None:
    def compute_distance(candidate: ParallelLayout) -> float:
        # A change of dp has half the weight, because it does not change how the model is partitioned.
        return sum(
            abs(math.log(getattr(candidate, axis) / getattr(layout, axis))) * (0.5 if axis == "dp" else 1)
            for axis in PARALLEL_AXES
        )

    return min(
        iterate_valid_layouts(layout, world_size, architecture, global_batch_size), key=compute_distance, default=None
    )


def partition_stages(architecture: Architecture, stage_count: int, seq_len: int) -> list[range]:
    """Partition [embedding, layer 0, ..., last layer, head] into `stage_count` contiguous ranges of balanced FLOPs."""
    if stage_count == 1:
        return [range(architecture.num_layers + 2)]
    costs = [0.0, *(cost.get_layer_flops(architecture, i, seq_len / 2) for i in range(architecture.num_layers))]
    costs.append(cost.get_head_flops(architecture) * cost.get_label_fraction(architecture))
    cumulative_cost = np.cumsum([0.0, *costs]) / sum(costs)
    # The slowest stage limits throughput. A sum of 8th powers approximates the maximum and also balances the others.
    is_empty_range = np.tri(len(cumulative_cost), dtype=bool)
    penalty = np.where(is_empty_range, np.inf, (cumulative_cost - cumulative_cost[:, None]) ** 8)  # [start, stop]
    min_penalty = penalty[0]
    best_starts = []
    for _ in range(stage_count - 1):
        total_penalty = min_penalty[:, None] + penalty
        best_starts.append(total_penalty.argmin(0))
        min_penalty = total_penalty.min(0)
    boundaries = [len(costs)]
    for start_by_stop in reversed(best_starts):
        boundaries.append(int(start_by_stop[boundaries[-1]]))
    return [range(start, stop) for start, stop in itertools.pairwise([0, *reversed(boundaries)])]


def get_padded_token_count(sequence_count: int, seq_len: int, tp: int, cp: int) -> int:
    """Return the token count of a micro-batch of full-length sequences.

    If `seq_len` cannot be split evenly across `tp` and `cp`, the sequences are concatenated and padded.
    """
    multiple = tp * (2 * cp if cp > 1 else 1)
    alignment = 1 if seq_len % multiple == 0 else math.lcm(64, multiple)
    return -(-sequence_count * seq_len // alignment) * alignment


def get_partition_range(total: int, partition_count: int, index: int) -> range:
    """Return partition `index` of `range(total)`. Lengths differ by at most one, with the longer partitions first."""
    size, remainder = divmod(total, partition_count)
    return range(index * size + min(index, remainder), (index + 1) * size + min(index + 1, remainder))
