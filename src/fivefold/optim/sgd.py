"""SGD with optional momentum and decoupled weight decay."""

from collections.abc import Iterable

from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.stochastic_rounding import generate_random_bits
from fivefold.optim.update_kernels import store_moment, store_weights
from fivefold.optim.update_rule import FusedUpdateRule


@fuse_kernel
def apply_sgd(
    master: Tensor,
    working: Tensor | None,
    gradient: Tensor,
    velocity: Tensor | None,
    scalars: Tensor,
    row_keys: Tensor | None = None,
    column_keys: Tensor | None = None,
    step_key: Tensor | None = None,
) -> None:
    scale, decay_factor, lr, momentum = scalars.unbind()
    direction = gradient * scale
    if velocity is not None:
        random_bits = generate_random_bits(row_keys, column_keys, step_key)
        direction = store_moment(velocity, velocity.float() * momentum + direction, random_bits, 0)
    store_weights(master, working, master * decay_factor - lr * direction)


class SGD(FusedUpdateRule):
    kernel = staticmethod(apply_sgd)

    def get_state_keys(self, spec: ParameterSpec | None) -> tuple[str, ...]:
        return ("exp_avg",) if self.config.momentum else ()

    def get_coefficients(self, lr: float, group: ParameterGroup, step: int) -> Iterable[float]:
        group_lr, decay_factor = group.get_lr_and_decay_factor(lr, self.config)
        return decay_factor, group_lr, self.config.momentum or 0.0
