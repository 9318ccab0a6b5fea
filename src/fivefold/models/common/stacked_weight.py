"""Parameter storage: specs stacked by rows, so that Q, K and V, or all experts, run as one matmul."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fivefold.checkpoint.formats.peft.adapters import is_trained_under_lora
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.utils.errors import UserError


class StackedWeight(nn.Module):
    """`value` stays on the meta device until it is bound to allocated storage."""

    def __init__(self, specs: Iterable[ParameterSpec]) -> None:
        super().__init__()
        self.specs = list(specs)
        self.is_trainable = True
        """Whether any spec is trainable, on any rank."""
        self.has_no_master_copy = False
        """Whether the weight is frozen under LoRA, and therefore stored only in the compute dtype."""
        self.value = nn.Parameter(torch.empty(self.shape, device="meta"))

    @property
    def shape(self) -> tuple[int, ...]:
        row_count = sum(len(spec.rows) for spec in self.specs)
        return (row_count, len(self.specs[0].columns))[: len(self.specs[0].full_shape)]

    @property
    def numel(self) -> int:
        return sum(spec.numel for spec in self.specs)


def get_weight_value(weight: StackedWeight | None) -> nn.Parameter | None:
    return None if weight is None else weight.value


def collect_weights(module: nn.Module) -> list[StackedWeight]:
    return [child for child in module.modules() if isinstance(child, StackedWeight)]


def make_matrix_spec(name: str, rows: int, columns: int, transposed: bool = False, **fields: Any) -> ParameterSpec:
    shape = (columns, rows) if transposed else (rows, columns)
    return ParameterSpec(f"{name}.weight", shape, range(rows), range(columns), transposed, **fields)


def make_vector_spec(name: str, size: int, **fields: Any) -> ParameterSpec:
    return ParameterSpec(name, (size,), range(size), range(1), **fields)


def freeze_parameters(model: nn.Module, patterns: Sequence[str], aliases: dict[str, str], lora: bool) -> None:
    names = {spec.name: spec.name for weight in collect_weights(model) for spec in weight.specs} | aliases
    frozen_names = {name for name in names.values() if lora and not is_trained_under_lora(name)}
    for pattern in patterns:
        matched_names = [names[name] for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not matched_names:
            example = list(names)[min(2, len(names) - 1)]
            raise UserError(f"model.freeze: '{pattern}' matches no parameter; their names are like '{example}'")
        frozen_names.update(matched_names)
    if frozen_names >= set(names.values()):
        raise UserError("model.freeze matches every parameter, which leaves nothing to train")
    if not frozen_names:
        return
    for weight in collect_weights(model):
        weight.specs = [replace(spec, is_frozen=spec.name in frozen_names) for spec in weight.specs]
        weight.is_trainable = not all(spec.is_frozen for spec in weight.specs)
        weight.has_no_master_copy = lora and not weight.is_trainable
