"""Ranks the layouts of a workload."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fivefold.distributed.layout import (
    ParallelLayout,
    get_divisors,
    is_valid_layout,
    iterate_valid_layouts,
    resolve_layout,
)
from fivefold.planner import memory, micro_batch
from fivefold.planner.estimates import Estimate
from fivefold.planner.workload import Candidate, Workload

_RECOMPUTE_MODES = ("none", "selective", "full")
_REFINED_LAYOUT_COUNT = 24
_MIN_LOCAL_SEQ_LEN = 128  # tokens of one sequence on a context-parallel rank
_BASELINE_SETTINGS = {"schedule": "1f1b", "context": "ring", "shard_size": None, "stages_per_rank": 2}


@dataclass
class LayoutSearch:
    """Evaluates every valid dp, tp, pp, cp, ep and ZeRO stage, each at its best micro-batch size and recomputation.

    The fastest layouts are then refined over schedules, context parallelism methods and hybrid shard sizes.
    """

    workload: Workload
    fixed_keys: Collection[str] = ()
    """Run file keys, such as `parallel.tp`, that the search does not change."""
    evaluated: list[Estimate] = field(default_factory=list)
    """Every evaluated candidate that fits."""
    oversized_layouts: list[ParallelLayout] = field(default_factory=list)

    def rank_layouts(self) -> list[Estimate]:
        estimates = self._evaluate_layouts(self._iterate_layouts())
        if not estimates and self._is_searchable("offload"):  # offload is slow, so it is tried only if nothing fits
            offloads = [{"offload": "optimizer"}, {"offload": "parameters"}]
            offloaded_layouts: list[ParallelLayout] = []
            for layout in self.oversized_layouts:
                offloaded_layouts.extend(self._iterate_variants(layout, offloads))
            estimates = self._evaluate_layouts(offloaded_layouts)
        # Also refine the fastest layout of each pp, because a better schedule helps deep pipelines most.
        best_index_by_pp = {}
        for index, estimate in reversed(list(enumerate(estimates))):
            best_index_by_pp[estimate.candidate.layout.pp] = index
        for index in {*range(min(_REFINED_LAYOUT_COUNT, len(estimates))), *best_index_by_pp.values()}:
            estimates[index] = self._refine_estimate(estimates[index])
        return sorted(estimates, key=_get_sort_key)

    def _evaluate_layouts(self, layouts: Iterable[ParallelLayout]) -> list[Estimate]:
        estimates = []
        for layout in layouts:
            if estimate := self._find_best_estimate(layout):
                estimates.append(estimate)
            else:
                self.oversized_layouts.append(layout)
        return sorted(estimates, key=_get_sort_key)

    def _is_searchable(self, key: str) -> bool:
        return f"parallel.{key}" not in self.fixed_keys

    def _iterate_layouts(self) -> Iterator[ParallelLayout]:
        workload = self.workload
        config = workload.config
        baseline_settings = {key: value for key, value in _BASELINE_SETTINGS.items() if self._is_searchable(key)}
        template = resolve_layout(config.parallel, workload.world_size).model_copy(update=baseline_settings)
        fixed_axes = [axis for axis in ("dp", "tp", "pp", "cp", "ep", "shard_size") if not self._is_searchable(axis)]
        max_cp = max(1, config.data.seq_len // _MIN_LOCAL_SEQ_LEN)
        for layout in iterate_valid_layouts(
            template, workload.world_size, workload.architecture, config.batch.global_size
        ):
            if any(getattr(layout, axis) != getattr(template, axis) for axis in fixed_axes):
                continue
            if self._is_searchable("cp") and layout.cp > max_cp:
                continue
            zero_stages: list[int] = [template.zero]
            if self._is_searchable("zero"):
                can_shard = layout.dp * layout.cp > 1 or layout.offload == "parameters"
                zero_stages = [0, 1, 2, 3] if can_shard else [0]
            yield from self._iterate_variants(layout, [{"zero": stage} for stage in zero_stages])

    def _iterate_variants(self, layout: ParallelLayout, changes: Iterable[dict[str, Any]]) -> Iterator[ParallelLayout]:
        workload = self.workload
        for change in changes:
            variant = layout.model_copy(update=change)
            is_allowed = all(self._is_searchable(key) or value == getattr(layout, key) for key, value in change.items())
            if is_allowed and is_valid_layout(variant, workload.architecture, workload.config.batch.global_size):
                yield variant

    def _refine_estimate(self, best: Estimate) -> Estimate:
        """Greedily optimize the schedule, then the context parallelism method, then the shard size."""
        layout = best.candidate.layout
        local_world_size = self.workload.local_world_size
        change_groups: list[list[dict[str, Any]]] = []
        if layout.pp > 1:
            change_groups.append([{"schedule": name} for name in ("zero_bubble", "dualpipev")])
            change_groups[-1] += [{"schedule": "interleaved", "stages_per_rank": count} for count in (2, 3, 4, 8)]
        if layout.cp > 1:
            change_groups.append([{"context": "ulysses"}])
        if layout.zero and self.workload.world_size > local_world_size:
            shard_sizes = get_divisors(layout.dp * layout.cp)[1:-1]
            change_groups.append([{"shard_size": size} for size in shard_sizes if size * layout.tp >= local_world_size])
        for changes in change_groups:
            estimates = [best]
            for variant in self._iterate_variants(best.candidate.layout, changes):
                if estimate := self._find_best_estimate(variant):
                    estimates.append(estimate)
            best = min(estimates, key=_get_sort_key)
        return best

    def _find_best_estimate(self, layout: ParallelLayout) -> Estimate | None:
        """Search micro-batch sizes and recomputation modes. Return None if no combination fits."""
        workload = self.workload
        state_bytes = memory.estimate_state_bytes(workload, layout)
        if memory.get_memory_utilization(workload, state_bytes) > 1 or not memory.fits_host_memory(workload, layout):
            return None
        micro_sizes = self._list_micro_sizes(layout)
        estimates: list[Estimate] = []
        is_recompute_fixed = "recompute" in self.fixed_keys or workload.config.offload_activations
        recompute_modes = [workload.config.recompute] if is_recompute_fixed else _RECOMPUTE_MODES
        for recompute in recompute_modes:
            # Throughput rises with the micro-batch size and then falls. More recomputation only helps if memory ended
            # that rise, so each mode continues from the size at which the previous mode stopped.
            previous = None
            while micro_sizes:
                candidate = Candidate(layout, micro_sizes[0], recompute)
                peak = memory.estimate_peak_memory(workload, candidate)
                exceeds_device_memory = memory.get_memory_utilization(workload, peak.total) > 1
                if exceeds_device_memory or not memory.fits_host_memory(workload, layout, candidate):
                    break
                estimate = Estimate.from_candidate(workload, candidate, peak)
                estimates.append(estimate)
                if estimate.seconds.crowding:
                    break
                micro_sizes = [] if previous and estimate.step_s > previous.step_s else micro_sizes[1:]
                previous = estimate
        self.evaluated += estimates
        return min(estimates, key=_get_sort_key, default=None)

    def _list_micro_sizes(self, layout: ParallelLayout) -> list[int]:
        workload = self.workload
        if "batch.micro_size" in self.fixed_keys:
            return [micro_batch.resolve_micro_size(workload, layout)]
        if workload.cluster.is_cpu:  # the cache limits a CPU's micro-batch size, and the time model omits it
            return sorted({micro_batch.choose_auto_micro_size(workload, layout, mode) for mode in _RECOMPUTE_MODES})
        local_batch_size = -(-workload.config.batch.global_size // layout.dp)
        micro_sizes = set()
        micro_batch_count = 1
        while micro_batch_count < 2 * local_batch_size:
            micro_sizes.add(-(-local_batch_size // micro_batch_count))
            micro_batch_count *= 2
        return sorted(micro_sizes)


def _get_sort_key(estimate: Estimate) -> tuple[float, int]:
    return estimate.step_s, estimate.peak_bytes
