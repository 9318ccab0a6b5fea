"""`deepspeed.runtime`: the submodules that training scripts import."""

from fivefold.deepspeed.runtime import dataloader, lr_schedules

__all__ = ["dataloader", "lr_schedules"]
