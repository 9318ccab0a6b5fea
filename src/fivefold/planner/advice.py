"""Suggested config changes for a run that does not fit in memory."""

import dataclasses
import math

from fivefold.distributed.layout import MAX_WORLD_SIZE, PARALLEL_AXES
from fivefold.planner import memory
from fivefold.planner.cluster import GIB
from fivefold.planner.estimates import Estimate
from fivefold.planner.search import LayoutSearch
from fivefold.planner.workload import Candidate, Workload

# If the planner wrongly predicted a fit, a suggestion may use at most this fraction of the failed run's peak memory.
_MAX_PEAK_RATIO = 0.85
_MIN_SUGGESTED_SEQ_LEN = 64


def suggest_remedies(search: LayoutSearch) -> list[str]:
    """Return a diagnosis, then suggested changes, for a `search` that found no layout."""
    workload = search.workload
    config = workload.config
    lines = [_describe_failure(search)]
    if search.fixed_keys and (overrides := _find_best_overrides(workload)):
        return [*lines, f"This fits: {overrides}"]

    for world_size in _list_alternative_world_sizes(search):
        if overrides := _find_best_overrides(dataclasses.replace(workload, world_size=world_size)):
            lines.append(f"It fits on {world_size:,} devices: {overrides}")
            break
    seq_len = config.data.seq_len // 2
    while search.oversized_layouts and seq_len >= _MIN_SUGGESTED_SEQ_LEN:
        shorter_config = config.model_copy(update={"data": config.data.model_copy(update={"seq_len": seq_len})})
        if overrides := _find_best_overrides(dataclasses.replace(workload, config=shorter_config)):
            lines.append(f"It fits with shorter sequences: data.seq_len={seq_len} {overrides}")
            break
        seq_len //= 2
    if len(lines) == 1:
        lines.append("It needs a machine with more memory, or a smaller model.")
    return lines


def _describe_failure(search: LayoutSearch) -> str:
    workload = search.workload
    if not search.oversized_layouts:
        model = workload.architecture
        return (
            f"No layout of {workload.world_size:,} ranks is valid for {model.num_heads} heads, "
            f"{model.num_layers} layers and a batch of {workload.config.batch.global_size:,} sequences."
        )
    layout = min(search.oversized_layouts, key=lambda layout: memory.estimate_state_bytes(workload, layout))
    candidate = Candidate(layout, 1, "full")
    capacity_bytes = memory.get_capacity_bytes(workload)
    tensor_bytes = memory.estimate_peak_memory(workload, candidate).total
    required_gib = memory.get_memory_utilization(workload, tensor_bytes) * capacity_bytes / GIB
    text = f"Nothing fits. {candidate} needs {required_gib:,.1f} GiB of each device's {capacity_bytes / GIB:,.1f}"
    return text + ("." if memory.fits_host_memory(workload, layout) else ", and offloads more than its host has.")


def _find_best_overrides(workload: Workload) -> str | None:
    """Return the command-line overrides of the fastest layout, or None if no layout fits."""
    estimates = LayoutSearch(workload).rank_layouts()
    return " ".join(estimates[0].overrides) if estimates else None


def _list_alternative_world_sizes(search: LayoutSearch) -> list[int]:
    """Return the world sizes to try, in order. A cluster with a fixed `node.count` gets no larger ones."""
    world_size = search.workload.world_size
    powers_of_two = [2**exponent for exponent in range(18)]
    if search.oversized_layouts:
        smaller_sizes = []
        larger_sizes = [world_size * factor for factor in powers_of_two[1:] if world_size * factor <= MAX_WORLD_SIZE]
    else:
        smaller_sizes = [size for size in reversed(powers_of_two) if size < world_size]
        larger_sizes = [size for size in powers_of_two if size > world_size]
    return smaller_sizes if search.workload.cluster.node.count else smaller_sizes + larger_sizes


def describe_nearest_fit(failed: Estimate) -> str:
    """Describe the candidate that fits with the fewest and smallest changes from `failed`. Ties go to the fastest."""
    workload = failed.workload
    candidate = failed.candidate
    search = LayoutSearch(workload)
    text = f"{candidate} needs about {(failed.peak_bytes + failed.runtime_bytes) / GIB:,.1f} GiB"
    text += f" of each rank's {failed.capacity_bytes / GIB:,.1f}"
    text += ", so something else may be using the memory." if failed.fits else "."
    if not search.rank_layouts():
        return f"{text} {' '.join(suggest_remedies(search))}"

    # The search stops at the fastest micro-batch size, so the smaller sizes are evaluated here.
    estimates = list(search.evaluated)
    micro_sizes = {max(1, candidate.micro_size >> shift) for shift in range(candidate.micro_size.bit_length())}
    for micro_size in micro_sizes:
        for recompute in ("none", "selective", "full"):
            estimates.append(Estimate.from_candidate(workload, Candidate(candidate.layout, micro_size, recompute)))
    alternatives = [estimate for estimate in estimates if estimate.fits]
    if failed.fits:
        max_peak_bytes = _MAX_PEAK_RATIO * failed.peak_bytes
        alternatives = [estimate for estimate in alternatives if estimate.peak_bytes <= max_peak_bytes]
    if not alternatives:
        return f"{text} No layout of {workload.world_size:,} ranks needs much less."

    def get_sort_key(estimate: Estimate) -> tuple[bool, float, float]:
        return bool(estimate.seconds.crowding), _compute_distance(estimate.candidate, candidate), estimate.step_s

    nearest = min(alternatives, key=get_sort_key)
    required_gib = (nearest.peak_bytes + nearest.runtime_bytes) / GIB
    return f"{text} The nearest that fits, in {required_gib:,.1f} GiB: {' '.join(nearest.overrides)}"


def _compute_distance(candidate: Candidate, original: Candidate) -> float:
    """Count 1 for each doubling or halving of a parallel axis, and 1 for each other setting that differs."""
    layout = candidate.layout
    distance = sum(abs(math.log2(getattr(layout, axis) / getattr(original.layout, axis))) for axis in PARALLEL_AXES)
    distance += sum(value != getattr(original.layout, key) for key, value in layout if key not in PARALLEL_AXES)
    return distance + (candidate.recompute != original.recompute)
