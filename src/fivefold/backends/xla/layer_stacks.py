"""Stacks the weights of identical layers, so that XLA compiles one layer in a loop, whatever the model's depth."""

import itertools

from torch import nn

from fivefold.models.common.lora_adapter import LoraAdapter
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.common.stacked_weight import collect_weights
from fivefold.models.transformer import Transformer, TransformerBlock

StackKey = tuple[str, int]


def get_stack_key(spec: ParameterSpec) -> StackKey:
    return spec.name, spec.rows.start


def collect_parameter_specs(module: nn.Module) -> list[ParameterSpec]:
    return [spec for weight in collect_weights(module) for spec in weight.specs]


def get_dropout_sites(layer: nn.Module) -> list[int]:
    """Return the layer's dropout site IDs. Apart from its weights, only these distinguish it within its group."""
    assert isinstance(layer, TransformerBlock)
    return [
        *layer.dropout_sites,
        *(module.dropout_site for module in layer.modules() if isinstance(module, LoraAdapter)),
    ]


def group_identical_layers(model: Transformer) -> list[list[int]]:
    architecture = model.architecture

    def get_layer_signature(index: int) -> object:
        prefix = architecture.module_names.layer.format(index)
        parameter_signature = [
            (spec.name.removeprefix(prefix), spec.is_frozen) for spec in collect_parameter_specs(model.layers[index])
        ]
        return (
            architecture.sliding_windows[index],
            architecture.attention_scales[index],
            architecture.get_layer_blocks(index),
            parameter_signature,
        )

    return [
        list(layer_indices)
        for _, layer_indices in itertools.groupby(range(architecture.num_layers), get_layer_signature)
    ]


def build_layer_stacks(model: Transformer) -> dict[StackKey, tuple[ParameterSpec, ...]]:
    """Return the stacks, keyed by their first spec. A spec outside the layers forms a stack of length 1."""
    stacks: list[tuple[ParameterSpec, ...]] = []
    for layer_indices in group_identical_layers(model):
        specs_by_layer = [collect_parameter_specs(model.layers[index]) for index in layer_indices]
        stacks += zip(*specs_by_layer, strict=True)
    layer_specs = {spec for stack in stacks for spec in stack}
    stacks += [(spec,) for spec in collect_parameter_specs(model) if spec not in layer_specs]
    return {get_stack_key(stack[0]): stack for stack in stacks}
