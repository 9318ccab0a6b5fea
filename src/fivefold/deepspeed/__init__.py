"""`import fivefold.deepspeed as deepspeed`: DeepSpeed's training API, on fivefold's engine."""

import argparse
from collections.abc import Callable
from typing import Any

from torch import nn

from fivefold.deepspeed import checkpointing, comm, ops, runtime, utils, zero
from fivefold.deepspeed.accelerator import get_accelerator
from fivefold.deepspeed.comm import init_distributed
from fivefold.deepspeed.deepspeed_engine import DeepSpeedEngine
from fivefold.utils.errors import UserError

__all__ = [
    "DeepSpeedEngine",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "runtime",
    "utils",
    "zero",
]
__version__ = "0.20.4"
"""The DeepSpeed version whose behaviour this package reproduces."""

_ALTERNATIVES_BY_NAME = {
    "PipelineModule": "a run file's parallel.pp",
    "pipe": "a run file's parallel.pp",
    "moe": "a run file's parallel.ep",
    "tp_model_init": "a run file's parallel.tp",
    "DeepSpeedTransformerLayer": "fivefold.TransformerLayer",
    "init_inference": "`fivefold generate`",
}


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    *,
    fuse: bool = True,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Returns the engine, the optimizer, the data loader and the scheduler. `fuse` is an extension."""
    if not isinstance(model, nn.Module):
        raise UserError(f"initialize needs model=, a torch.nn.Module, not {type(model).__name__}")
    if mpu is not None or mesh_param or type(model).__name__.endswith(("PipelineModule", "DualPipeVModule")):
        raise UserError(
            "mpu, mesh_param and PipelineModule need DeepSpeed's model parallelism. `fivefold train` has its own, "
            "as parallel.tp, parallel.pp and parallel.cp"
        )
    candidates = [
        config,
        config_params,
        getattr(args, "deepspeed_config", None),
        getattr(args, "deepscale_config", None),
    ]
    sources = [source for source in candidates if source is not None]
    if not sources or any(source != sources[0] for source in sources):
        raise UserError("initialize needs one DeepSpeed config: as config=, or as --deepspeed_config in args")
    init_distributed(distributed_port=distributed_port)
    engine = DeepSpeedEngine(
        args, model, optimizer, model_parameters, training_data, lr_scheduler, collate_fn, sources[0], fuse
    )
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("deepspeed", "deepscale"):
        group.add_argument(f"--{name}", action="store_true", help="For the script to read; the engine does not.")
        group.add_argument(f"--{name}_config", metavar="FILE", help="The JSON config.")
    return parser


def __getattr__(name: str) -> Any:
    hint = f"; see {_ALTERNATIVES_BY_NAME[name]}" if name in _ALTERNATIVES_BY_NAME else ""
    raise AttributeError(f"fivefold.deepspeed does not have DeepSpeed's '{name}'{hint}")
