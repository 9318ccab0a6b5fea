"""Detects changes to a transformers model that the fused path would ignore.

The fused path reads the model's config and parameters and calls none of its modules. It is therefore valid only for a
model whose modules are the ones that its config builds, with no hooks.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fivefold.utils.errors import UserError

FUSED_FORWARDS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
"""The `forward` functions that `fuse` has installed."""

_HOOK_REGISTRIES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Hooks that change no value, by the prefix of their qualified name.
_NEUTRAL_HOOKS = (
    "fivefold.distributed.module_sharding.",  # gathers ZeRO-3 parameters
    "transformers.utils.output_capturing.",  # stays installed once hidden states have been requested
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",  # for gradient checkpointing
)
_STOCK_PACKAGES = ("transformers.", "torch.", "kernels.")  # transformers applies decorators from `kernels`
_MODE_ATTRIBUTES = ("training", "gradient_checkpointing")


class ExpectedModule(NamedTuple):
    module_type: type
    attributes: dict[str, Any]
    """Public scalar attributes, such as a dropout's `p`."""
    parameter_shapes: dict[str, tuple[int, ...]]


class ExpectedModelStructure:
    """The modules that a transformers model's config builds."""

    def __init__(self, model: Any, includes_head: bool) -> None:
        reference = _build_on_meta_device(model if includes_head else model.base_model)
        self._model_specs = _get_module_specs(reference)
        self._base_model_specs = _get_module_specs(reference.base_model)

    def find_modification(self, model: Any) -> str | None:
        """Describes the first difference of `model`, which is the base model or the model with its head."""
        specs = self._base_model_specs if model is model.base_model else self._model_specs
        modules = dict(_iterate_bypassed_modules(model))
        for name, module in modules.items():
            if name not in specs:
                return f"{name} is an added {type(module).__name__}"
            if difference := _compare_module(module, specs[name], model.config):
                return f"{name} {difference}"
        missing_names = specs.keys() - modules.keys()
        return f"{min(missing_names)} has been removed" if missing_names else None


def find_incompatibility(model: Any, spec: ExpectedModelStructure) -> str | None:
    """Return the reason why the fused path cannot reproduce `model.forward`, or None if it can."""
    if reason := spec.find_modification(model) or find_hook(model):
        return reason
    for name, module in model.named_modules():
        if module.training != model.training:
            return f"{name} is in {'training' if module.training else 'evaluation'} mode, unlike the rest"
    placements = {(parameter.device, parameter.dtype) for parameter in model.parameters()}
    if len(placements) > 1 or model.dtype == torch.float64:
        return "its parameters are in fp64, or not all of one type and on one device"
    return None


def find_hook(model: Any) -> str | None:
    """Describes the first hook or custom `forward` on a module that the fused path would not call."""
    if any(getattr(nn.modules.module, f"_global{registry}") for registry in _HOOK_REGISTRIES):
        return "a global module hook is registered"
    for name, module in _iterate_bypassed_modules(model):
        hooks = [hook for registry in _HOOK_REGISTRIES for hook in getattr(module, registry).values()]
        if not all(map(_is_neutral_hook, hooks)):
            return f"{name} has a hook"
        if has_custom_forward(module):
            return f"{name} has a custom forward method"
    return None


def has_custom_forward(module: nn.Module) -> bool:
    """Whether `forward` is overridden in a subclass, or patched on the class or on the instance."""
    class_forward = type(module).forward
    # functools.wraps copies __module__, but not the globals.
    defining_module = getattr(class_forward, "__globals__", {}).get("__name__", "")
    if not defining_module.startswith(_STOCK_PACKAGES):
        return True
    if "forward" not in vars(module):
        return False
    instance_forward = getattr(module.forward, "__func__", None)
    return instance_forward is not class_forward and instance_forward not in FUSED_FORWARDS


def _is_neutral_hook(hook: Callable[..., Any]) -> bool:
    qualified_name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
    return qualified_name.startswith(_NEUTRAL_HOOKS)


def _build_on_meta_device(model: Any) -> Any:
    stock_classes = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers.models."))
    model_class = next(stock_classes, None)
    if model_class is None:
        raise UserError(f"{type(model).__name__} is not one of transformers' model classes or a subclass of one")
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return model_class(copy.deepcopy(model.config))


def _iterate_bypassed_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """All descendants but the pooler, which the fused path calls."""
    for name, module in model.named_modules(remove_duplicate=False):
        if name and "pooler" not in name.split("."):
            yield name, module


def _get_module_specs(model: Any) -> dict[str, ExpectedModule]:
    specs = {}
    for name, module in _iterate_bypassed_modules(model):
        attributes = {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, int | float | str | None) and not key.startswith("_") and key not in _MODE_ATTRIBUTES
        }
        # The base model's own attributes are bookkeeping, such as name_or_path.
        specs[name] = ExpectedModule(
            type(module), {} if module is model.base_model else attributes, _get_shapes(module)
        )
    return specs


def _get_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: tuple(parameter.shape) for name, parameter in parameters}


def _compare_module(module: nn.Module, spec: ExpectedModule, config: Any) -> str | None:
    if type(module) is not spec.module_type:
        return f"is a {type(module).__name__}, not a {spec.module_type.__name__}"
    if (shapes := _get_shapes(module)) != spec.parameter_shapes:
        return f"has parameter shapes {shapes}, not {spec.parameter_shapes}"
    attributes = vars(module)
    for key, expected in spec.attributes.items():
        actual = attributes.get(key)
        if isinstance(actual, torch.Tensor) or actual != expected:
            return f"has {key}={actual!r}, and the config gives {expected!r}"
    module_config = attributes.get("config", config)
    if module_config is not config and module_config != config:
        return "was built from a different config"
    return None
