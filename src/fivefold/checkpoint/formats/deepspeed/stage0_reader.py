"""Reads a checkpoint saved without ZeRO, whose optimizer state is keyed by parameter index and has no names.

Names are assigned only if exactly one assignment satisfies all constraints: shapes are equal, each group follows the
model's parameter order, and, in mixed precision, each master weight rounds to its compute-dtype weight.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, Protocol

from fivefold.checkpoint.formats.deepspeed import file_names
from fivefold.checkpoint.formats.deepspeed.flat_layout import FlatGroup
from fivefold.checkpoint.formats.deepspeed.json_state import encode_json_entries
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import (
    ADAM_MOMENT_KEYS,
    FP32,
    LazyTensor,
    ModelParallelPartition,
    join_partitions,
    make_lazy_tensor,
    matches_after_rounding,
    parse_step_count,
)
from fivefold.checkpoint.formats.deepspeed.model_files import ModelState
from fivefold.checkpoint.formats.deepspeed.zero_reader import read_loss_scale
from fivefold.checkpoint.formats.torch_reader import FileTensor

MAX_CANDIDATES = 20_000
"""The search stops above this number of partial assignments, because a unique solution is then unlikely."""
_UNMATCHED_STATE_NOTE = (
    "Only the weights are read. Without ZeRO, DeepSpeed saves optimizer state by position, and the shapes and values "
    "here do not show which parameter each moment belongs to."
)
_INFERRED_NAMES_NOTE = (
    "Without ZeRO, DeepSpeed saves no names for the moments. They are inferred from shapes, values and order."
)


class GroupMatcher(Protocol):
    """Matches weights against an optimizer group in sequence, from position 0 to `end`."""

    end: int

    def advance(self, position: int, weight: FileTensor) -> int | None:
        """Returns the next position if `weight` matches the parameter at `position`, else None."""

    def iterate_tensors(self, weights: dict[str, FileTensor]) -> Iterator[tuple[str, LazyTensor]]: ...


class PerParameterMatcher:
    """One entry per parameter. A parameter that never had a gradient has no moments, and so in fp32 no shape."""

    def __init__(self, entries: list[dict[str, FileTensor]]) -> None:
        self.entries = entries
        self.end = len(entries)
        self.read_sample = cache(lambda tensor: make_lazy_tensor(tensor).read_sample())

    def advance(self, position: int, weight: FileTensor) -> int | None:
        entry = self.entries[position]
        is_match = all(tensor.shape == weight.shape for tensor in entry.values())
        if is_match and "param" in entry:
            is_match = matches_after_rounding(self.read_sample(entry["param"]), self.read_sample(weight))
        return position + 1 if is_match else None

    def iterate_tensors(self, weights: dict[str, FileTensor]) -> Iterator[tuple[str, LazyTensor]]:
        for (name, weight), entry in zip(weights.items(), self.entries, strict=True):
            for kind, tensor in {"param": weight, **entry}.items():
                yield f"{kind}/{name}", make_lazy_tensor(tensor, FP32)


class FlatBufferMatcher:
    """FusedAdam in mixed precision: one flat buffer per group. A position is an element offset."""

    def __init__(self, entry: dict[str, FileTensor]) -> None:
        self.entry = entry
        self.end = entry["param"].size

    def advance(self, position: int, weight: FileTensor) -> int | None:
        if position + weight.size > self.end:
            return None
        is_match = matches_after_rounding(
            make_lazy_tensor(self.entry["param"]).read_sample(position, weight.size),
            make_lazy_tensor(weight).read_sample(),
        )
        return position + weight.size if is_match else None

    def iterate_tensors(self, weights: dict[str, FileTensor]) -> Iterator[tuple[str, LazyTensor]]:
        group = FlatGroup({name: weight.shape for name, weight in weights.items()}, world_size=1, stage=0)
        for name in weights:
            for kind, buffer in self.entry.items():
                yield f"{kind}/{name}", join_partitions(group, name, [buffer])


def read_stage0(models: list[ModelState]) -> ModelParallelPartition:
    """`models` has one model file, or one per pipeline stage."""
    model = models[0]
    buffer_names = set().union(*(stage.buffer_names for stage in models))
    excluded_names = buffer_names | model.aliases.keys()
    weights = {name: tensor for name, tensor in model.module.items() if name not in excluded_names}
    optimizers = _load_optimizer_states(models, weights)
    partition = ModelParallelPartition()
    if all(_match_optimizer_state(states, candidates, partition) for states, candidates in optimizers):
        if len(optimizers) > 1:
            indices_by_name = {name: index for index, name in enumerate(weights)}
            for group in partition.param_groups:
                group["params"] = sorted(set(group["params"]), key=indices_by_name.__getitem__)
        partition.notes.append(_INFERRED_NAMES_NOTE)
        return partition
    for file in model.checkpoint_files.files.values():
        file.verify()  # if corruption caused the mismatch, report the corruption
    tensors = {f"param/{name}": make_lazy_tensor(weight, FP32) for name, weight in weights.items()}
    has_optimizer_state = any(any(states) for states, _ in optimizers)
    note = _UNMATCHED_STATE_NOTE if has_optimizer_state else "The checkpoint holds weights only."
    return ModelParallelPartition(tensors, notes=[note])


def _load_optimizer_states(
    models: list[ModelState], weights: dict[str, FileTensor]
) -> list[tuple[list[Any], dict[str, FileTensor]]]:
    """Returns (optimizer states, candidate weights) pairs: one per expert-parallel rank, or one without experts."""
    model = models[0]
    if not model.state.get("num_experts"):
        return [([stage.state.get("optimizer") for stage in models], weights)]
    checkpoint_files = model.checkpoint_files
    file_count = sum(name.startswith("expp_rank_") for name in checkpoint_files.tag.filenames)
    ep_size = file_count // checkpoint_files.mp_size
    matches = {name: match for name in weights if (match := file_names.EXPERT_NAME_PATTERN.fullmatch(name))}
    expert_counts = {match[1]: int(match[2]) + 1 for match in matches.values()}
    ranks_by_name = {name: int(match[2]) * ep_size // expert_counts[match[1]] for name, match in matches.items()}
    optimizers = []
    for rank in range(max(ep_size, 1)):
        file, state = checkpoint_files.load_file(file_names.get_expert_optimizer_filename(rank, model.mp_rank))
        local_weights = {name: tensor for name, tensor in weights.items() if ranks_by_name.get(name, rank) == rank}
        with file.wrap_parse_errors():
            optimizers.append(([state["optimizer"]], local_weights))
    return optimizers


def _match_optimizer_state(
    states: list[Any], weights: dict[str, FileTensor], partition: ModelParallelPartition
) -> bool:
    """Returns whether `states` match `weights` uniquely, and if so adds their tensors to `partition`.

    `states` has one entry per pipeline stage. Each group is the concatenation of the stages' groups with its index.
    """
    if not all(state and "param_groups" in state.get("optimizer_state_dict", state) for state in states):
        return False
    saved_groups: list[dict[str, Any]] = []
    entries_by_group: list[list[dict[str, FileTensor]]] = []
    for state in states:
        state_dict = state.get("optimizer_state_dict", state)
        masters = [[buffer] for buffer in state.get("fp32_groups_flat", ())] or state.get("fp32_groups")
        for group_index, group in enumerate(state_dict["param_groups"]):
            if group_index == len(saved_groups):
                saved_groups.append(group)
                entries_by_group.append([])
            for index_in_group, parameter_id in enumerate(group["params"]):
                adam_state = state_dict["state"].get(parameter_id, {})
                has_moments = partition.inspect_optimizer_state(adam_state)
                entry = {kind: adam_state[kind] for kind in ADAM_MOMENT_KEYS} if has_moments else {}
                if masters:
                    entry["param"] = masters[group_index][index_in_group]
                entries_by_group[group_index].append(entry)
                # The mixed-precision wrappers start with one step on zero gradients, which leaves the moments at zero.
                update_count = parse_step_count(adam_state.get("step", 0)) - bool(masters)
                partition.update_count = max(partition.update_count, update_count)
    is_flat = "fp32_groups_flat" in states[0]
    if is_flat and len(states) > 1:
        return False
    matchers: list[GroupMatcher] = [
        FlatBufferMatcher(entries[0]) if is_flat else PerParameterMatcher(entries) for entries in entries_by_group
    ]
    has_expert_groups = any(group.get("moe") for group in saved_groups)
    expert_flags = [bool(group.get("moe")) if has_expert_groups else None for group in saved_groups]
    names_by_group = _assign_by_order(matchers, weights, expert_flags) or _assign_by_value(matchers, weights)
    if names_by_group is None:
        return False
    partition.loss_scale = read_loss_scale(states[0])
    if not partition.param_groups:
        partition.param_groups = [
            {**encode_json_entries(group, partition.notes), "params": []} for group in saved_groups
        ]
    for matcher, param_group, names in zip(matchers, partition.param_groups, names_by_group, strict=True):
        partition.tensors.update(matcher.iterate_tensors({name: weights[name] for name in names}))
        param_group["params"] += names
    return True


def _assign_by_value(matchers: list[GroupMatcher], weights: dict[str, FileTensor]) -> list[list[str]] | None:
    """For groups that are not in the model's order. Each master weight must round to exactly one of `weights`."""
    names_by_group = []
    for matcher in matchers:
        if not isinstance(matcher, PerParameterMatcher) or not all("param" in entry for entry in matcher.entries):
            return None
        candidates = []
        for position in range(matcher.end):
            candidates.append([name for name, weight in weights.items() if matcher.advance(position, weight)])
        if any(len(names) != 1 for names in candidates):
            return None
        names_by_group.append([names[0] for names in candidates])
    return names_by_group


def _assign_by_order(
    matchers: list[GroupMatcher], weights: dict[str, FileTensor], expert_flags: list[bool | None]
) -> list[list[str]] | None:
    """Returns each group's parameter names if the order-preserving assignment is unique. Other weights are frozen.

    `expert_flags[i]` is True if group i has only expert weights, False if it has none, and None if unconstrained.
    """
    ambiguous = object()
    # Maps the positions of all groups to the assignment that reaches them: a linked list of (previous, group, name).
    assignments: dict[tuple[int, ...], Any] = {(0,) * len(matchers): None}
    # An assignment is pruned once the remaining weights cannot complete its groups. Sizes are in positions.
    is_flat = any(isinstance(matcher, FlatBufferMatcher) for matcher in matchers)
    required_size = sum(matcher.end for matcher in matchers)
    remaining_size = sum(weight.size if is_flat else 1 for weight in weights.values())
    for name, weight in weights.items():
        is_expert = file_names.EXPERT_NAME_PATTERN.fullmatch(name) is not None
        transitions: list[dict[int, int | None]] = [{} for _ in matchers]
        for group_index, matcher in enumerate(matchers):
            if expert_flags[group_index] not in (None, is_expert):
                continue
            for position in {positions[group_index] for positions in assignments}:
                if position < matcher.end:
                    transitions[group_index][position] = matcher.advance(position, weight)
        extended = dict(assignments)
        for positions, assignment in assignments.items():
            for group_index, position in enumerate(positions):
                next_position = transitions[group_index].get(position)
                if next_position is None:
                    continue
                next_positions = (*positions[:group_index], next_position, *positions[group_index + 1 :])
                is_ambiguous = next_positions in extended or assignment is ambiguous
                extended[next_positions] = ambiguous if is_ambiguous else (assignment, group_index, name)
        remaining_size -= weight.size if is_flat else 1
        min_assigned_size = required_size - remaining_size
        assignments = {
            positions: assignment for positions, assignment in extended.items() if sum(positions) >= min_assigned_size
        }
        if len(assignments) > MAX_CANDIDATES:
            return None
    assignment = assignments.get(tuple(matcher.end for matcher in matchers), ambiguous)
    if assignment is ambiguous:
        return None
    names_by_group: list[list[str]] = [[] for _ in matchers]
    while assignment is not None:
        assignment, group_index, name = assignment
        names_by_group[group_index].insert(0, name)
    return names_by_group
