"""Describes an arbitrary module to the optimizer, the monitor and checkpoints, with one spec per parameter."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fivefold.distributed.module_sharding.sharding_units import find_repeated_blocks
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.utils.errors import UserError


class NdParameterSpec(ParameterSpec):
    """The spec of an N-dimensional tensor. Rows index dimension 0, and columns the flattened remaining dimensions."""

    @property
    def _strides(self) -> list[int]:
        return [math.prod(self.full_shape[dim:]) for dim in range(1, len(self.full_shape) + 1)]

    @property
    def region(self) -> tuple[slice, ...]:
        first_column = self.columns[0]
        last_column = self.columns[-1]
        inner_slices = [
            slice(first_column // stride % size, last_column // stride % size + 1)
            for size, stride in zip(self.full_shape[1:], self._strides[1:], strict=True)
        ]
        return (slice(self.rows.start, self.rows.stop), *inner_slices)[: len(self.full_shape)]

    def iterate_regions(self, start: int, stop: int) -> Iterator[tuple[int, ParameterSpec]]:
        """Also splits partial rows, until every region is rectangular in all dimensions."""
        stride_pairs = list(itertools.pairwise(self._strides)) or [(1, 1)]
        for offset, region in super().iterate_regions(start, stop):
            column = region.columns.start
            end_column = region.columns.stop
            while column < end_column:
                outer_stride, stride = next(
                    (outer, inner)
                    for outer, inner in stride_pairs
                    if column % inner == 0 and column + inner <= end_column
                )
                next_column = min(end_column // stride * stride, (column // outer_stride + 1) * outer_stride)
                yield offset + column - region.columns.start, replace(region, columns=range(column, next_column))
                column = next_column


class ModuleSpec:
    """A module's tensors by name. A shared parameter is listed under its first name, and the others are aliases."""

    def __init__(self, module: nn.Module, is_trainable: Callable[[nn.Parameter], bool]) -> None:
        self.module = module
        self.parameters: dict[str, nn.Parameter] = {}
        self.parameter_names: dict[Tensor, str] = {}
        self.aliases: dict[str, str] = {}
        self.parameter_specs: dict[str, ParameterSpec] = {}
        self.architecture: Any = None
        """Set by the trainer only."""
        block_modules = [child for block in find_repeated_blocks(module) for child in block.modules()]
        block_parameters = {
            p for child in block_modules if not isinstance(child, nn.Embedding) for p in child.parameters(False)
        }
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if not _is_managed_parameter(name, parameter):
                continue
            if self.parameter_names.setdefault(parameter, name) != name:
                self.aliases[name] = self.parameter_names[parameter]
                continue
            shape = tuple(parameter.shape)
            self.parameters[name] = parameter
            self.parameter_specs[name] = NdParameterSpec(
                name,
                shape,
                range(math.prod(shape[:1])),
                range(math.prod(shape[1:])),
                is_hidden_matrix=len(shape) == 2 and parameter in block_parameters,
                is_frozen=not (parameter.requires_grad and is_trainable(parameter)),
            )
        if not self.parameter_specs:
            raise UserError(f"this {type(module).__name__} has no parameters")

    def get_buffers(self) -> dict[str, Tensor]:
        """Return the state dict's tensors that the engine does not manage. Every rank has a separate copy."""
        tensors: dict[str, Tensor] = {
            name: parameter
            for name, parameter in self.module.named_parameters()
            if parameter not in self.parameter_names
        }
        for prefix, child in self.module.named_modules():
            for name, buffer in child.named_buffers(prefix, recurse=False):
                if name.rpartition(".")[2] not in child._non_persistent_buffers_set:
                    tensors[name] = buffer
        return {name: tensor for name, tensor in tensors.items() if tensor.numel()}

    def should_save(self, spec: ParameterSpec) -> bool:
        return True

    @property
    def saved_config(self) -> dict[str, Any] | None:
        """A transformers model's config.json."""
        if self.architecture:
            return self.architecture.hf_config
        config = getattr(self.module, "config", None)
        if config is None or not hasattr(config, "to_json_string") or not hasattr(self.module, "save_pretrained"):
            return None
        return json.loads(config.to_json_string()) | {"architectures": [type(self.module).__name__]}


def _is_managed_parameter(name: str, parameter: nn.Parameter) -> bool:
    """Integer parameters, such as quantized weights, and empty parameters are not managed."""
    if nn.parameter.is_lazy(parameter):
        raise UserError(f"{name} is lazy and has no shape yet: call the model once before creating the engine")
    if parameter.is_complex() or parameter.layout != torch.strided or hasattr(parameter, "device_mesh"):
        raise UserError(f"{name} is complex, sparse or already distributed, and the engine takes plain real tensors")
    return parameter.is_floating_point() and parameter.numel() > 0
