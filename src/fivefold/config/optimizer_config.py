"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fivefold.config.registries import OptimizerName
from fivefold.config.section import ConfigSection, DecayRate, Fraction


class OptimizerConfig(ConfigSection):
    name: OptimizerName = "adamw"
    """One of `adamw`, `lamb`, `muon`, `sgd`, or a [registered optimizer](extending.md#optimizers). `lamb` scales each
    tensor's update by a trust ratio. `muon` uses AdamW for all but the hidden-layer matrices."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate."""
    base_width: PositiveInt | None = None
    """The hidden size at which `lr` was tuned. Linear layers then use lr x base_width / hidden size (simple muP)."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay, scaled by the learning rate. Norms and biases are exempt unless `decay_vectors`."""
    decay_vectors: bool = False
    """Apply the decay to norms and biases too, as DeepSpeed does."""
    independent_decay: DecayRate | None = None
    """Replaces `weight_decay`: each step decays weights by this x current lr / peak lr. 1e-4 is typical."""
    clip_norm: NonNegativeFloat | None = 1.0
    """The maximum global gradient norm. 0 or null disables clipping."""
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.95)
    """The decay rates of the moments, for AdamW and LAMB."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """Added to the square root of the second moment, for AdamW and LAMB."""
    bias_correction: bool | Literal["rate"] = True
    """Apply Adam's bias correction to the moments. `rate` applies it to the learning rate, as DeepSpeed's LAMB does."""
    momentum: DecayRate | None = None
    """Default: 0 for `sgd`, 0.95 for `muon`."""
    state_dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype of the moments. `bf16` halves their memory, and rounds them stochastically."""
    trust_min: NonNegativeFloat = 0.01
    """The lower bound of LAMB's trust ratio, which is the weight norm divided by the update norm."""
    trust_max: Annotated[float, Field(gt=0)] = 10.0
    """The upper bound of LAMB's trust ratio."""

    @model_validator(mode="after")
    def _check_trust_bounds(self) -> Self:
        if self.trust_min > self.trust_max:
            raise ValueError(f"trust_min ({self.trust_min:g}) is above trust_max ({self.trust_max:g})")
        return self


class ScheduleConfig(ConfigSection):
    name: Literal["cosine", "constant", "linear", "wsd", "exponential"] = "cosine"
    """How the learning rate decays after the warm-up. `wsd` holds the peak, then decays linearly."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly to its peak."""
    final_ratio: Fraction | None = None
    """The final learning rate divided by the peak. Default: 0.1 for `cosine` and `exponential`, else 0."""
    decay_fraction: Fraction = 0.1
    """The fraction of the steps over which `wsd` decays."""
    deepspeed: dict[str, Any] | None = None
    """A DeepSpeed scheduler, as `{type, params}`, in place of `name`. `train --deepspeed` sets it."""
