"""The registries behind the run file's `task` and `optimizer.name`. Validating a name imports no implementation."""

import importlib
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from fivefold.utils.errors import UserError
from fivefold.utils.registry import Registry

if TYPE_CHECKING:
    from fivefold.optim.update_rule import UpdateRule
    from fivefold.tasks.task import Task

BUILTIN_TASKS = {
    "causal_lm": "fivefold.tasks.causal_lm:TASK",
    "sft": "fivefold.tasks.sft:TASK",
    "masked_lm": "fivefold.tasks.masked_lm:TASK",
    "question_answering": "fivefold.tasks.question_answering:TASK",
}
BUILTIN_OPTIMIZERS = {
    "adamw": "fivefold.optim.adamw:AdamW",
    "lamb": "fivefold.optim.lamb:Lamb",
    "muon": "fivefold.optim.muon:Muon",
    "sgd": "fivefold.optim.sgd:SGD",
}


def _import_entry(reference: str) -> Any:
    module_name, attribute_name = reference.split(":")
    return getattr(importlib.import_module(module_name), attribute_name)


def _build_registry(kind: str, references: Mapping[str, str]) -> Registry[Any]:
    registry: Registry[Any] = Registry(kind)
    for name, reference in references.items():
        registry.register_lazy_builtin(name, partial(_import_entry, reference))
    return registry


def _check_registered(registry: Registry[Any], name: str) -> str:
    try:
        if name not in registry:
            registry.get_entry(name)
    except UserError as error:
        raise ValueError(str(error)) from None
    return name


TASKS: "Registry[Task]" = _build_registry("task", BUILTIN_TASKS)
OPTIMIZERS: "Registry[type[UpdateRule]]" = _build_registry("optimizer", BUILTIN_OPTIMIZERS)

TaskName = Annotated[str, AfterValidator(partial(_check_registered, TASKS))]
OptimizerName = Annotated[str, AfterValidator(partial(_check_registered, OPTIMIZERS))]
