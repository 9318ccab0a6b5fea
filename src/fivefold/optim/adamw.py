"""AdamW: Adam with decoupled weight decay."""

import math
from collections.abc import Iterable

from torch import Tensor

from fivefold.config import OptimizerConfig
from fivefold.kernels.compilation import fused_with_many_inputs
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.stochastic_rounding import generate_random_bits
from fivefold.optim.update_kernels import advance_moments, store_weights
from fivefold.optim.update_rule import FusedUpdateRule

ADAM_STATE_KEYS = ("exp_avg", "exp_avg_sq")


@fused_with_many_inputs
def apply_adamw(
    master: Tensor,
    working: Tensor | None,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    scalars: Tensor,
    row_keys: Tensor | None = None,
    column_keys: Tensor | None = None,
    step_key: Tensor | None = None,
) -> None:
    scale, decay_factor, step_size, one_minus_beta1, one_minus_beta2, eps = scalars.unbind()
    random_bits = generate_random_bits(row_keys, column_keys, step_key)
    exp_avg, exp_avg_sq = advance_moments(
        gradient * scale, exp_avg, exp_avg_sq, one_minus_beta1, one_minus_beta2, random_bits
    )
    store_weights(master, working, master * decay_factor - step_size * exp_avg / (exp_avg_sq.sqrt() + eps))


def get_bias_corrections(config: OptimizerConfig, lr: float, step: int) -> tuple[float, float, float]:
    """Return the learning rate, the first moment's bias correction, and the square root of the second moment's."""
    beta1, beta2 = config.betas
    first_correction = 1 - beta1**step
    root_correction = math.sqrt(1 - beta2**step)
    if config.bias_correction is True:
        return lr, first_correction, root_correction
    if config.bias_correction == "rate":
        return lr * root_correction / first_correction, 1.0, 1.0
    return lr, 1.0, 1.0


class AdamW(FusedUpdateRule):
    state_keys = ADAM_STATE_KEYS
    kernel = staticmethod(apply_adamw)

    def get_coefficients(self, lr: float, group: ParameterGroup, step: int) -> Iterable[float]:
        """Both bias corrections are folded into the step size and epsilon."""
        group_lr, decay_factor = group.get_lr_and_decay_factor(lr, self.config)
        group_lr, first_correction, root_correction = get_bias_corrections(self.config, group_lr, step)
        beta1, beta2 = self.config.betas
        step_size = group_lr * root_correction / first_correction
        return decay_factor, step_size, 1 - beta1, 1 - beta2, self.config.eps * root_correction
