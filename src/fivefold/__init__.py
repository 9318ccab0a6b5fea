"""Train transformers from a laptop to a cluster: any layout gives the same result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fivefold import deepspeed as deepspeed
    from fivefold.backends.xla.length_buckets import Buckets as Buckets
    from fivefold.checkpoint.checkpoint_format import CheckpointFormat as CheckpointFormat
    from fivefold.checkpoint.detection import register_checkpoint_format as register_checkpoint_format
    from fivefold.config import RunConfig as RunConfig
    from fivefold.config import load_config as load_config
    from fivefold.engine.engine import Engine as Engine
    from fivefold.fusion.pretrained import fuse as fuse
    from fivefold.fusion.transformer_layer import TransformerLayer as TransformerLayer
    from fivefold.models.common.block_declaration import Block as Block
    from fivefold.models.common.block_declaration import BlockContext as BlockContext
    from fivefold.models.common.block_declaration import BlockCost as BlockCost
    from fivefold.models.common.block_declaration import LayerBlocks as LayerBlocks
    from fivefold.models.common.block_declaration import LinearDeclaration as LinearDeclaration
    from fivefold.models.common.block_declaration import ParameterDeclaration as ParameterDeclaration
    from fivefold.models.families import get_model_family as get_model_family
    from fivefold.models.families import register_model_family as register_model_family
    from fivefold.models.families.model_family import ModelFamily as ModelFamily
    from fivefold.monitor import QuantileMonitor as QuantileMonitor
    from fivefold.optim.update_rule import UpdateContext as UpdateContext
    from fivefold.optim.update_rule import UpdateRule as UpdateRule
    from fivefold.optim.update_rule import register_optimizer as register_optimizer
    from fivefold.planner import estimate as estimate
    from fivefold.tasks.loss_context import LossContext as LossContext
    from fivefold.tasks.task import Task as Task
    from fivefold.tasks.task import register_task as register_task
    from fivefold.tools.api import generate as generate
    from fivefold.tools.api import verify as verify
    from fivefold.tools.static_check.checker import check_static as check_static
    from fivefold.training.api import evaluate as evaluate
    from fivefold.training.api import train as train
    from fivefold.training.callbacks.base import Callback as Callback
    from fivefold.training.callbacks.context import CallbackContext as CallbackContext
    from fivefold.utils.errors import DivergedError as DivergedError
    from fivefold.utils.errors import UserError as UserError

_EXPORT_MODULES = {
    "evaluate": "training.api",
    "generate": "tools.api",
    "train": "training.api",
    "verify": "tools.api",
    "RunConfig": "config",
    "load_config": "config",
    "DivergedError": "utils.errors",
    "UserError": "utils.errors",
    "Engine": "engine.engine",
    "TransformerLayer": "fusion.transformer_layer",
    "fuse": "fusion.pretrained",
    "Block": "models.common.block_declaration",
    "BlockContext": "models.common.block_declaration",
    "BlockCost": "models.common.block_declaration",
    "LayerBlocks": "models.common.block_declaration",
    "LinearDeclaration": "models.common.block_declaration",
    "ParameterDeclaration": "models.common.block_declaration",
    "ModelFamily": "models.families.model_family",
    "get_model_family": "models.families",
    "register_model_family": "models.families",
    "QuantileMonitor": "monitor",
    "estimate": "planner",
    "Callback": "training.callbacks.base",
    "CallbackContext": "training.callbacks.context",
    "UpdateRule": "optim.update_rule",
    "UpdateContext": "optim.update_rule",
    "register_optimizer": "optim.update_rule",
    "CheckpointFormat": "checkpoint.checkpoint_format",
    "register_checkpoint_format": "checkpoint.detection",
    "Task": "tasks.task",
    "LossContext": "tasks.loss_context",
    "register_task": "tasks.task",
    "Buckets": "backends.xla.length_buckets",
    "check_static": "tools.static_check.checker",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts quickly."""
    if name == "deepspeed":
        return importlib.import_module("fivefold.deepspeed")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'fivefold' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fivefold.{_EXPORT_MODULES[name]}"), name)
