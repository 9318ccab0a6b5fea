"""Weights and moments on XLA devices: one array per stack of parameters, sharded according to their specs.

An array has shape [stack, rows, columns], oriented as the model uses it, or [stack, rows] for vectors. XLA requires
even sharding, so some arrays are padded with zeros, which receive no gradient and stay zero.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fivefold.backends.xla.layer_stacks import StackKey, build_layer_stacks
from fivefold.checkpoint import TensorShard
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.transformer import Transformer
from fivefold.optim.base_optimizer import BaseOptimizer

ArraysByKey = dict[StackKey, Array]


def get_local_shape(spec: ParameterSpec) -> tuple[int, ...]:
    return (len(spec.rows), len(spec.columns))[: len(spec.full_shape)]


class XlaState:
    """The arrays are allocated by `fill_arrays`."""

    def __init__(self, model: Transformer, optimizer: BaseOptimizer, mesh: Mesh) -> None:
        self.optimizer = optimizer
        self.mesh = mesh
        self.stacks = build_layer_stacks(model)
        self.specs = {key: stack[0] for key, stack in self.stacks.items()}
        """The first spec of each stack, which represents the others."""
        self.arrays: dict[str, ArraysByKey] = {kind: {} for kind in ("param", *optimizer.get_state_keys(None))}

    def _get_specs_with(self, kind: str) -> dict[StackKey, ParameterSpec]:
        return {
            key: spec
            for key, spec in self.specs.items()
            if kind == "param" or kind in self.optimizer.get_state_keys(spec)
        }

    def _get_partition_axes(self, spec: ParameterSpec, includes_zero: bool) -> list[tuple[str, ...]]:
        """Return the mesh axes of each dimension. ZeRO shards the dimension that tensor parallelism does not."""
        axes: list[tuple[str, ...]] = [()] * len(spec.full_shape)
        if spec.tp_split:
            axes[spec.tp_split == "columns"] += ("tp",)
        if includes_zero:
            axes[-1 if spec.tp_split not in (None, "columns") else 0] += ("shards",)
        return axes

    def get_sharding(self, spec: ParameterSpec, includes_zero: bool = True) -> NamedSharding:
        """With `includes_zero=False`, return the sharding that a matmul needs: tensor parallelism only."""
        return NamedSharding(self.mesh, PartitionSpec(None, *self._get_partition_axes(spec, includes_zero)))

    def get_shardings(self) -> dict[str, dict[StackKey, NamedSharding]]:
        return {
            kind: {key: self.get_sharding(spec) for key, spec in self._get_specs_with(kind).items()}
            for kind in self.arrays
        }

    def _get_padded_shape(self, stack: tuple[ParameterSpec, ...]) -> tuple[int, ...]:
        shard_counts = (
            math.prod(self.mesh.shape[axis] for axis in axes) for axes in self._get_partition_axes(stack[0], True)
        )
        padded_sizes = [
            -(-size // count) * count for size, count in zip(get_local_shape(stack[0]), shard_counts, strict=True)
        ]
        return len(stack), *padded_sizes

    def fill_arrays(self, kind: str, read_values: Callable[[ParameterSpec], np.ndarray] | None) -> None:
        """Allocate the arrays of `kind` from `read_values`, or with zeros if it is None."""

        def make_shard(stack: tuple[ParameterSpec, ...], index: Any) -> np.ndarray:
            out = np.zeros(self.get_sharding(stack[0]).shard_shape(self._get_padded_shape(stack)), np.float32)
            for region_spec, view in _iterate_shard_regions(stack, index, out):
                if read_values:
                    view[:] = read_values(region_spec).reshape(view.shape)
            return out

        for key, spec in self._get_specs_with(kind).items():
            shape = self._get_padded_shape(self.stacks[key])
            sharding = self.get_sharding(spec)
            self.arrays[kind][key] = jax.make_array_from_callback(
                shape, sharding, partial(make_shard, self.stacks[key])
            )

    def iterate_shards(self, kind: str, arrays: ArraysByKey) -> Iterator[TensorShard]:
        """Yield host copies, because the next step overwrites the arrays. They cover each spec exactly once."""
        for key, array in arrays.items():
            for shard in array.addressable_shards:
                if shard.replica_id != 0:
                    continue
                for region_spec, view in _iterate_shard_regions(self.stacks[key], shard.index, np.array(shard.data)):
                    values = view.T if region_spec.is_transposed else view
                    yield TensorShard(f"{kind}/{region_spec.name}", region_spec.full_shape, region_spec.region, values)

    def wait_for_parameters(self) -> None:
        jax.block_until_ready(self.arrays)


def _iterate_shard_regions(
    stack: tuple[ParameterSpec, ...], index: tuple[slice, ...], shard: np.ndarray
) -> Iterator[tuple[ParameterSpec, np.ndarray]]:
    """For each spec in `stack`, yield the region that `shard` holds and the view of its values, without padding."""
    rows, columns = (*index, slice(None))[1:3]
    for spec, values in zip(stack, shard, strict=True):
        region_spec = replace(spec, rows=spec.rows[rows], columns=spec.columns[columns])
        if region_spec.numel:
            yield region_spec, values[tuple(map(slice, get_local_shape(region_spec)))]
