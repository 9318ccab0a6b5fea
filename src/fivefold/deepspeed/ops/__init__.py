"""`deepspeed.ops`: DeepSpeed's optimizers. They hold the hyperparameters, and the engine runs the fused update."""

from fivefold.deepspeed.ops import adam, lamb

__all__ = ["adam", "lamb"]
