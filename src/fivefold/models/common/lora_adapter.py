"""The LoRA adapters of one stacked weight. Q, K and V share one matmul for A and one for B."""

import itertools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fivefold.kernels.linear import apply_grouped_linear
from fivefold.kernels.lora_linear import LoraOperands, apply_lora_linear
from fivefold.models.common.architecture import LoraSpec
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.lora import is_lora_target, make_lora_specs
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import StackedWeight


def get_adapted_indices(lora: LoraSpec | None, specs: Sequence[ParameterSpec]) -> list[int]:
    return [
        index
        for index, spec in enumerate(specs)
        if is_lora_target(lora, spec.name.removesuffix(".weight"), spec.expert_index)
    ]


class LoraAdapter(nn.Module):
    def __init__(self, lora: LoraSpec, specs: Sequence[ParameterSpec]) -> None:
        super().__init__()
        self.lora = lora
        self.spec_indices = get_adapted_indices(lora, specs)
        spec_pairs = [make_lora_specs(lora, specs[spec_index]) for spec_index in self.spec_indices]
        a_specs, b_specs = zip(*spec_pairs, strict=True)
        self.lora_a = StackedWeight(dict.fromkeys(a_specs))  # the specs of one stored tensor share its A
        self.lora_b = StackedWeight(b_specs)
        self.a_rows = [self.lora_a.specs.index(spec) * lora.rank for spec in a_specs]
        # Bit 29 keeps the id distinct from the layers' dropout sites.
        self.dropout_site = zlib.crc32(specs[0].name.encode()) >> 2 | 2**29

    def forward(self, x: Tensor, weight: StackedWeight, bias: Tensor | None, inputs: ModelInputs) -> Tensor:
        row_offsets = [0, *itertools.accumulate(len(spec.rows) for spec in weight.specs)]
        blocks = [
            (slice(row_offsets[spec_index], row_offsets[spec_index + 1]), slice(row, row + self.lora.rank))
            for spec_index, row in zip(self.spec_indices, self.a_rows, strict=True)
        ]
        dropout = inputs.get_input_dropout(self.lora.dropout, self.dropout_site, weight.specs[0].columns)
        operands = LoraOperands(self.lora_a.value, self.lora_b.value, blocks, self.lora.scale, dropout)
        return apply_lora_linear(x, weight.value, bias, operands)


class ExpertLoraAdapter(nn.Module):
    """Adapters for stacked experts. `matrices_per_expert` is 2 for the gate and up projections, and 1 for down."""

    def __init__(self, lora: LoraSpec, specs: Sequence[ParameterSpec], matrices_per_expert: int) -> None:
        super().__init__()
        self.scale = lora.scale
        self.matrices_per_expert = matrices_per_expert
        self.spec_indices = get_adapted_indices(lora, specs[:matrices_per_expert])
        self.lora_a = nn.ModuleList()
        self.lora_b = nn.ModuleList()
        for spec_index in self.spec_indices:
            spec_pairs = [make_lora_specs(lora, spec) for spec in specs[spec_index::matrices_per_expert]]
            a_specs, b_specs = zip(*spec_pairs, strict=True)
            self.lora_a.append(StackedWeight(a_specs))
            self.lora_b.append(StackedWeight(b_specs))

    def forward(self, x: Tensor, y: Tensor, group_ends: Tensor) -> Tensor:
        """Add the LoRA updates to `y`, the output of the frozen stacked weight for `x`."""
        outputs = list(y.chunk(self.matrices_per_expert, 1))
        for spec_index, a, b in zip(self.spec_indices, self.lora_a, self.lora_b, strict=True):
            assert isinstance(a, StackedWeight) and isinstance(b, StackedWeight)
            update = apply_grouped_linear(apply_grouped_linear(x, a.value, group_ends), b.value, group_ends)
            outputs[spec_index] = outputs[spec_index].add(update, alpha=self.scale)
        return torch.cat(outputs, 1) if self.matrices_per_expert > 1 else outputs[0]
