"""The learning rate and weight decay of each tensor.

Width-scaled learning rates and independent decay follow Wortsman et al., "Small-scale proxies for large-scale
Transformer training instabilities" (2023).
"""

from typing import NamedTuple

from fivefold.config import OptimizerConfig
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.utils.errors import UserError


class ParameterGroup(NamedTuple):
    has_weight_decay: bool
    lr_scale: float
    group_index: int = 0
    """The index in a client optimizer's `param_groups`."""
    missed_updates: int = 0
    """Updates during which the tensor was frozen. They do not count in its bias correction."""

    def get_lr_and_decay_factor(self, lr: float, config: OptimizerConfig) -> tuple[float, float]:
        """Return this group's learning rate for the scheduled `lr`, and the weight decay multiplier."""
        group_lr = lr * self.lr_scale
        if not self.has_weight_decay or not lr:
            return group_lr, 1.0
        if config.independent_decay is None:
            return group_lr, 1 - group_lr * config.weight_decay
        return group_lr, 1 - config.independent_decay * lr / (config.lr or lr)


def get_parameter_group(config: OptimizerConfig, model: Architecture | None, spec: ParameterSpec) -> ParameterGroup:
    has_weight_decay = spec.has_weight_decay or config.decay_vectors
    if config.base_width is None:
        return ParameterGroup(has_weight_decay, 1.0)
    if model is None:
        raise UserError("optimizer.base_width needs a built-in model, whose width is known")
    # A tied head is stored under the embedding's name, and keeps the embedding's learning rate.
    embedding_names = (
        model.module_names.token_embedding,
        model.module_names.position_embedding,
        model.module_names.token_type_embedding,
    )
    is_linear_weight = len(spec.full_shape) > 1 and spec.name.removesuffix(".weight") not in embedding_names
    return ParameterGroup(has_weight_decay, config.base_width / model.hidden_size if is_linear_weight else 1.0)
