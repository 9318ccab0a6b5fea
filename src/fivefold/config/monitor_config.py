"""The `monitor` section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from fivefold.config.section import ConfigSection, Fraction, coerce_to_list


class MonitorConfig(ConfigSection):
    enabled: bool = True
    """Sample signals, issue warnings and detect spikes. Non-finite steps are always skipped and reported."""
    every: PositiveInt = 20
    """Steps between samples of the signals. The first step, the last, and every spike are sampled too."""
    quantiles: Annotated[list[Fraction], BeforeValidator(coerce_to_list)] = []
    """Quantiles of each layer's input, output and gradient to add to each sample, such as `[0.01, 0.5, 0.99]`."""
    transforms: Annotated[list[Literal["abs", "square", "rms"]], BeforeValidator(coerce_to_list)] = []
    """Also compute `quantiles` of these transforms of the values."""
    max_attention_logit: PositiveFloat = 500.0
    """Warn when an attention logit exceeds this. The loss degrades near 1,000."""
    spike_sigmas: PositiveFloat = 6.0
    """The spike threshold, in standard deviations above the median of recent steps."""
    skip_spikes: bool = False
    """Skip a batch above twice `spike_sigmas`. Meant for corrupt rows; it also skips valid rare batches."""
    recover: bool = True
    """Roll back when the weights diverge."""
    patience: Annotated[int, Field(ge=2)] = 8
    """Consecutive spikes before a rollback, if the weights have diverged, or else before the baseline is reset."""
    max_rollbacks: NonNegativeInt = 3
    """Rollbacks allowed within 1,000 steps. A further divergence stops the run."""
    max_skips: PositiveInt = 10
    """Consecutive non-finite steps before the run stops, or rolls back if the weights have diverged."""
    wandb: Annotated[str, Field(min_length=1)] | None = None
    """A Weights & Biases project that also receives the metrics and signals. Needs `fivefold[wandb]`."""
