"""How transformers maps the tensors in a model directory to the parameters of a model that is not built in."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fivefold.checkpoint import Checkpoint
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.formats.peft import adapters
from fivefold.checkpoint.source_layout import SourceLayout, TensorConcatenation, TensorSlice
from fivefold.models.fallback.transformers_model import build_transformers_config


def build_meta_model(settings: dict[str, Any], **options: Any) -> Any:
    """Build the model with parameters on the meta device and materialized buffers."""
    import transformers

    def move_to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move_to_meta), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(
            build_transformers_config(settings), dtype=torch.float32, **options
        )


class NameMapping(NamedTuple):
    renamed: dict[str, str]
    """Source name -> model name, for tensors that are loaded unchanged."""
    converted: dict[str, str]
    """Source name -> name of the first model tensor that it is stacked, split or transposed into."""
    transforms: list[Any]
    """transformers' weight transforms that apply to this source."""


def map_source_names(module: Any, source: Checkpoint) -> NameMapping:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = copy.deepcopy(get_model_conversion_mapping(module))
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    model_tensors = _make_meta_state_dict(module)
    prefix = module.base_model_prefix
    renamed = {}
    converted = {}
    for source_name in adapters.get_parameter_names(source):
        name, pattern = rename_source_key(source_name, renamings, converters, prefix, model_tensors)
        if name not in model_tensors and source_name in model_tensors:
            name, pattern = source_name, None
        if name not in model_tensors:
            continue
        if pattern is None:
            renamed[source_name] = name
        else:
            converted[source_name] = name
    return NameMapping(renamed, converted, [transform for transform in transforms if transform.was_used()])


def _make_meta_state_dict(module: nn.Module) -> dict[str, Tensor]:
    named_tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    non_persistent_names = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, child in module.named_modules(remove_duplicate=False)
        for name in child._non_persistent_buffers_set
    }
    return {
        name: torch.empty(tensor.shape, device="meta")
        for name, tensor in named_tensors
        if name not in non_persistent_names
    }


def _find_aliases(module: nn.Module) -> dict[str, str]:
    first_names = {parameter: name for name, parameter in module.named_parameters()}
    named_parameters = module.named_parameters(remove_duplicate=False)
    return {name: first_names[parameter] for name, parameter in named_parameters if first_names[parameter] != name}


def has_distinct_tied_weights(settings: dict[str, Any], source: Checkpoint) -> bool:
    """Whether the source stores different values for two weights that the config ties."""
    module = build_meta_model(settings)
    source_names = {name: source_name for source_name, name in map_source_names(module, source).renamed.items()}
    source_aliases = {
        source_names[alias]: source_names[name]
        for alias, name in _find_aliases(module).items()
        if alias in source_names and name in source_names
    }
    return hf.find_distinct_alias(source, source_aliases) is not None


def describe_conversion(module: Any, source: Checkpoint) -> tuple[SourceLayout, set[str]]:
    """Returns the inverse of transformers' loading of the source, and the source names that it loads."""
    mapping = map_source_names(module, source)
    aliases = _find_aliases(module)
    layout = SourceLayout({source_name: aliases.get(name, name) for source_name, name in mapping.renamed.items()})
    if mapping.converted:
        layout.assembled = _invert_converters(module, source, mapping)
    source_config = source.metadata.model_config or {}
    if "text_config" in source_config:
        layout.architectures = source_config.get("architectures")
    return layout, {*mapping.renamed, *mapping.converted}


def _invert_converters(module: Any, source: Checkpoint, mapping: NameMapping) -> dict[str, TensorConcatenation]:
    """Traces transformers' own inverse conversion on meta tensors, which reads no data.

    A model tensor whose conversion is not made of slices is left out, and is exported as the model holds it.
    """
    from transformers.core_model_loading import revert_weight_conversion

    model_tensors = _make_meta_state_dict(module)
    tracer = _SliceTracer(model_tensors)
    owner = copy.copy(module)
    owner._weight_conversions = mapping.transforms
    with tracer:
        source_tensors = revert_weight_conversion(owner, dict(model_tensors))

    groups: dict[str, dict[str, TensorConcatenation | None]] = defaultdict(dict)
    for source_name, name in mapping.converted.items():
        prefixed_name = f"{module.base_model_prefix}.{source_name}"
        tensor = source_tensors.get(source_name, source_tensors.get(prefixed_name))
        assembly = None
        if tensor is not None and tensor.shape == source.tensors[f"param/{source_name}"].shape:
            assembly = tracer.describe(tensor)
        groups[name][source_name] = assembly
    return {
        source_name: assembly
        for group in groups.values()
        for source_name, assembly in group.items()
        if assembly and all(group.values())
    }


class _SliceTracer(TorchFunctionMode):
    """Keeps views as views and records concatenations, so that each result can be traced to its model tensors."""

    def __init__(self, model_tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {tensor: name for name, tensor in model_tensors.items()}
        self._concatenations: dict[Tensor, tuple[list[Tensor], int]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.contiguous, Tensor.clone):
            return args[0]
        result = func(*args, **kwargs)
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self._concatenations[result] = (list(args[0]), dim)
        return result

    def describe(self, tensor: Tensor) -> TensorConcatenation | None:
        views, dim = self._concatenations.get(tensor, ([tensor], 0))
        slices = [tensor_slice for view in views if (tensor_slice := self._describe_view(view))]
        return TensorConcatenation(list(tensor.shape), dim, slices) if len(slices) == len(views) else None

    def _describe_view(self, view: Tensor) -> TensorSlice | None:
        base = view if view._base is None else view._base
        if base not in self._names:
            return None
        transposed = view.ndim > 1 and view.stride(-1) > view.stride(-2)
        if transposed:
            view = view.mT
        dimensions = list(zip(view.shape, view.stride(), strict=True))
        strides = [stride for size, stride in dimensions if size > 1]
        first_offset = int(view.storage_offset())
        last_offset = first_offset + sum((size - 1) * stride for size, stride in dimensions)
        corners = np.unravel_index([first_offset, last_offset], tuple(base.shape))
        bounds = [[int(first), int(last) + 1] for first, last in corners]
        is_box = math.prod(stop - start for start, stop in bounds) == view.numel()
        if not is_box or strides != sorted(strides, reverse=True):
            return None
        return TensorSlice(self._names[base], bounds, list(view.shape), transposed)
