"""Partitions a module into units: the granularity of ZeRO-3 all-gathers and of activation recomputation."""

from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MIN_UNIT_NUMEL = 2**20


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _iterate_units(module: nn.Module, model_numel: int) -> Iterator[tuple[nn.Module, bool]]:
    """Yield (unit, whether it is a repeated block)."""
    for child in module.children():
        child_numel = _count_parameters(child)
        containers = [descendant for descendant in child.modules() if isinstance(descendant, _CONTAINERS)]
        # A container's child is a block, unless it is a stage: most of the model, itself made of nested blocks.
        is_stage = child_numel > model_numel / 2 and any(
            len(container) > 1 and _count_parameters(container) > child_numel * 0.9 for container in containers
        )
        is_list_or_dict = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, _CONTAINERS) and child_numel and not is_stage and not is_list_or_dict:
            yield child, True
        elif (
            child_numel >= _MIN_UNIT_NUMEL
            and not containers
            and not any(_count_parameters(grandchild) >= _MIN_UNIT_NUMEL for grandchild in child.children())
        ):
            yield child, False
        else:
            yield from _iterate_units(child, model_numel)


def find_sharding_units(module: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks and the large modules outside them. Units never nest. Small modules are excluded."""
    return list(dict.fromkeys(unit for unit, _ in _iterate_units(module, _count_parameters(module))))


def find_repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the children of the module's containers, such as a transformer's layers."""
    return list(dict.fromkeys(unit for unit, is_block in _iterate_units(module, _count_parameters(module)) if is_block))
