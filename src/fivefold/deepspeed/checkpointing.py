"""`deepspeed.checkpointing`: activation recomputation, through torch.utils.checkpoint."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *arguments, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any = None, *_: Any, **__: Any) -> None:
    """A no-op: DeepSpeed's options only select where the saved activations are stored."""


def is_configured() -> bool:
    return True
