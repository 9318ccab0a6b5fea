"""Merges the tensor-parallel shards of an AutoTP checkpoint, using `universal_checkpoint_info` in its model file."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from fivefold.checkpoint.formats.deepspeed.lazy_tensor import LazyTensor, ModelParallelPartition
from fivefold.checkpoint.formats.deepspeed.model_files import ModelState
from fivefold.utils.errors import UserError

_SCALE_EXPONENTS = {"param": 1, "buffer": 1, "exp_avg": -1, "exp_avg_sq": -2}
"""Exponent of a piece's `scale`, by tensor kind: a weight multiplied by `scale` has its gradient divided by it."""
_UNSUPPORTED_PATTERN_KEYS = (
    "parameter_to_average_patterns",
    "parameter_with_2_sub_params_cat_dim_0",
    "autotp_unsupported_parameter_patterns",
)


def join_tensor_parallel(model: ModelState, partitions: list[ModelParallelPartition]) -> ModelParallelPartition:
    info = model.state.get("universal_checkpoint_info") or {}
    if not any(key.endswith("patterns") or key == "affine_map" for key in info):
        raise UserError(
            f"{model.file.path} is one of {len(partitions)} tensor-parallel parts, but does not say how its tensors "
            "were split. DeepSpeed records that only for AutoTP."
        )
    affine_map = info.get("affine_map", {})
    if affine_map.get("version", 1) > 1:
        raise UserError(
            f"{model.file.path} describes its split in a newer format (affine map {affine_map['version']})."
        )
    affine_entries = [(re.compile(pattern), entry) for pattern, entry in affine_map.get("params", {}).items()]
    tensors = {}
    for key in partitions[0].tensors:
        kind, _, name = key.partition("/")
        shards = [partition.tensors[key] for partition in partitions]
        entry = next((entry for pattern, entry in affine_entries if pattern.match(name)), None)
        if entry is not None:
            tensors[key] = _merge_by_affine_map(entry, shards, _SCALE_EXPONENTS[kind])
        elif kind == "buffer":
            tensors[key] = shards[0]
        else:
            tensors[key] = _merge_by_patterns(info, name, shards)
    return replace(partitions[0], tensors=tensors)


def _merge_by_patterns(info: dict[str, Any], name: str, shards: list[LazyTensor]) -> LazyTensor:
    """Merges a parameter that is not in the affine map. The pattern lists in `info` give its sharded axis."""

    def matches_any(patterns: Any) -> bool:
        return any(re.match(pattern, name) for pattern in patterns or ())

    unsupported_patterns = [entry["patterns"] for entry in info.get("parameter_with_sub_params", ())]
    unsupported_patterns += [info.get(key) for key in _UNSUPPORTED_PATTERN_KEYS]
    if any(map(matches_any, unsupported_patterns)):
        raise ValueError(f"{name} is split in a way that universal_checkpoint_info does not describe fully")
    if matches_any(info.get("tp_replicated_parameter_patterns")):
        return shards[0]
    axis = 1 if matches_any(info.get("parameter_with_row_parallelism_patterns")) else 0
    shape = list(shards[0].shape)
    shape[axis] = sum(shard.shape[axis] for shard in shards)
    if matches_any(info.get("vocabulary_parameter_patterns")):
        shape[0] = min(shape[0], info.get("original_vocab_size") or shape[0])

    def read_into(out: np.ndarray, start: int, verify: bool) -> None:
        full_tensor = np.concatenate([shard.read(verify=verify).reshape(shard.shape) for shard in shards], axis)
        out[:] = full_tensor.reshape(-1)[start : start + len(out)]

    return LazyTensor(tuple(shape), shards[0].dtype, read_into)


def _merge_by_affine_map(entry: dict[str, Any], shards: list[LazyTensor], scale_exponent: int) -> LazyTensor:
    """Each piece in `entry` is a strided block: `source` locates it in the full tensor, and `dest` in a shard."""
    shape = tuple(map(int, entry["logical_shape"]))
    element_count = math.prod(shape)
    pieces_by_rank = {}
    for rank_key, rank_entry in entry["ranks"].items():
        rank = int(rank_key)
        # A replicated piece is read from the lowest rank that holds it.
        pieces_by_rank[rank] = [piece for piece in rank_entry["pieces"] if rank == min(piece["locations"])]
    covered_count = 0
    for rank, pieces in pieces_by_rank.items():
        for piece in pieces:
            _check_piece_bounds(piece["shape"], piece["source"], element_count)
            _check_piece_bounds(piece["shape"], piece["dest"], math.prod(shards[rank].shape))
            covered_count += math.prod(piece["shape"])
    if covered_count < element_count:
        raise ValueError(f"the tensor-parallel pieces of a tensor of shape {shape} do not cover it")

    def read_into(out: np.ndarray, start: int, verify: bool) -> None:
        full_tensor = np.zeros(element_count, out.dtype)
        for rank, pieces in pieces_by_rank.items():
            if not pieces:
                continue
            shard = shards[rank].read(verify=verify)
            for piece in pieces:
                block = _get_strided_view(shard, piece["shape"], *piece["dest"])
                scale = piece.get("scale", 1)
                destination = _get_strided_view(full_tensor, piece["shape"], *piece["source"])
                destination[...] = block if scale == 1 else block / scale**scale_exponent
        out[:] = full_tensor[start : start + len(out)]

    return LazyTensor(shape, shards[0].dtype, read_into)


def _check_piece_bounds(shape: list[int], location: tuple[int, list[int]], element_count: int) -> None:
    offset, strides = location
    last_index = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (last_index >= element_count and all(shape)):
        raise ValueError("a tensor-parallel piece lies outside its tensor")


def _get_strided_view(flat_array: np.ndarray, shape: list[int], offset: int, strides: list[int]) -> np.ndarray:
    return np.lib.stride_tricks.as_strided(
        flat_array[offset:], shape, [stride * flat_array.itemsize for stride in strides]
    )
