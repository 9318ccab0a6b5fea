"""LoRA: selects the matrices to adapt, and creates the specs of their two factors. `lora_adapter.py` runs them.

From Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021). Names and shapes are those of PEFT.
"""

import fnmatch
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fivefold.checkpoint.formats.peft.adapters import LORA_A_SUFFIX, LORA_B_SUFFIX, LORA_CONFIG_KEY
from fivefold.config import ModelConfig
from fivefold.models.common.architecture import Architecture, LoraSpec
from fivefold.models.common.block_declaration import LinearDeclaration
from fivefold.models.common.layer_declaration import declare_layer
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.utils.errors import UserError


class LinearShape(NamedTuple):
    module: str
    out_features: int
    in_features: int
    projection: int
    """QKV, out, up or down: 0 to 3."""
    expert: int | None = None


def iterate_linear_shapes(model: Architecture, layer: int) -> Iterator[LinearShape]:
    """Yield the layer's linear layers, except the router, under their Hugging Face names."""
    prefix = model.module_names.layer.format(layer)
    for entry in declare_layer(model, layer):
        declaration = entry.declaration
        if isinstance(declaration, LinearDeclaration):
            yield LinearShape(
                f"{prefix}.{declaration.name}", *declaration.shape, entry.projection_index, entry.expert_index
            )


def is_lora_target(lora: LoraSpec | None, module: str, expert: int | None) -> bool:
    if lora is None:
        return False
    if not lora.targets:
        return expert is None
    return any(_matches_target(module, target) for target in lora.targets)


def _matches_target(module: str, target: str) -> bool:
    return fnmatch.fnmatchcase(module, target) or fnmatch.fnmatchcase(module, f"*.{target}")


def read_lora_spec(config: dict[str, Any]) -> LoraSpec | None:
    stored = config.get(LORA_CONFIG_KEY)
    return stored and LoraSpec(stored["rank"], stored["alpha"], stored["dropout"], tuple(sorted(stored["targets"])))


def apply_lora_config(model: Architecture, model_config: ModelConfig) -> Architecture:
    """Enable LoRA. The settings are also added to `hf_config`, so that checkpoints store them."""
    assert model_config.lora is not None
    settings = model_config.lora.model_dump()
    settings |= {"transposed": model.module_names.is_transposed, "source": model_config.source}
    settings["alpha"] = settings["alpha"] or 2.0 * settings["rank"]
    targets = [] if settings["targets"] == ["all-linear"] else settings["targets"]
    settings["targets"] = targets
    config = model.hf_config | {LORA_CONFIG_KEY: settings}
    model = replace(model, hf_config=config, lora=read_lora_spec(config))
    linears_by_layer = [list(iterate_linear_shapes(model, layer)) for layer in range(model.num_layers)]
    for target in targets:
        if not any(_matches_target(linear.module, target) for layer in linears_by_layer for linear in layer):
            known_names = dict.fromkeys(
                linear.module.rpartition(".")[2] for layer in linears_by_layer for linear in layer
            )
            raise UserError(
                f"model.lora.targets: '{target}' matches no matrix of a layer; they are {', '.join(known_names)}"
            )
    for layer in linears_by_layer:
        expert_targets = [
            linear
            for linear in layer
            if linear.expert is not None and is_lora_target(model.lora, linear.module, linear.expert)
        ]
        projection_names = {linear.module.rpartition(".")[2] for linear in expert_targets}
        if expert_targets and model.moe and len(expert_targets) != len(projection_names) * model.moe.num_experts:
            raise UserError(
                f"model.lora.targets matches {expert_targets[0].module}, but not the same matrix of every expert"
            )
        if expert_targets and settings["dropout"]:
            raise UserError("model.lora.dropout is not implemented for experts. Set it to 0, or leave them out")
    return model


def randomize_lora_b(model: Architecture) -> Architecture:
    """Initialize B randomly, for gradient checks: with the default B of zero, the gradient of A is zero."""
    return replace(model, lora=replace(model.lora, b_init_std=0.02)) if model.lora else model


def make_lora_specs(lora: LoraSpec, spec: ParameterSpec) -> tuple[ParameterSpec, ParameterSpec]:
    """Return the specs of A and B for an unsharded `spec`. The factor with its sharded dimension takes its tp_split."""
    module = spec.name.removesuffix(".weight")
    out_features, in_features = spec.full_shape[::-1] if spec.is_transposed else spec.full_shape
    is_row_parallel = spec.tp_split == "columns"
    shared_fields: dict[str, Any] = {"expert_index": spec.expert_index, "is_hidden_matrix": True}
    a_spec = ParameterSpec(
        module + LORA_A_SUFFIX,
        (lora.rank, in_features),
        range(lora.rank),
        spec.columns,
        init_std=(3 * in_features) ** -0.5,  # the standard deviation of PEFT's uniform initialization
        tp_split=spec.tp_split if is_row_parallel else None,
        **shared_fields,
    )
    b_spec = ParameterSpec(
        module + LORA_B_SUFFIX,
        (out_features, lora.rank),
        spec.rows,
        range(lora.rank),
        init_std=lora.b_init_std,
        tp_split=None if is_row_parallel else spec.tp_split,
        **shared_fields,
    )
    return a_spec, b_spec
