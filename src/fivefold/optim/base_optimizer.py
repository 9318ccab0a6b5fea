"""What the PyTorch and XLA optimizers share: the update rule, the parameter groups and the update count."""

import functools
from collections.abc import Iterable

from fivefold.config import OptimizerConfig
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.parameter_groups import ParameterGroup, get_parameter_group
from fivefold.optim.update_rule import UpdateRule, build_update_rule


class BaseOptimizer:
    def __init__(self, config: OptimizerConfig, model: Architecture | None = None) -> None:
        self.config = config
        self.rule = self._build_rule()
        self.get_group = functools.partial(get_parameter_group, config, model)
        self.update_count = 0

    def _build_rule(self) -> UpdateRule:
        return build_update_rule(self.config)

    def get_state_keys(self, spec: ParameterSpec | None) -> tuple[str, ...]:
        """Return the checkpoint names of one parameter's state or, if `spec` is None, of any parameter's."""
        return () if spec and spec.is_frozen else self.rule.get_state_keys(spec)

    def get_coefficients(self, lr: float, group: ParameterGroup, step: int) -> Iterable[float]:
        """`step` counts from 1."""
        return self.rule.get_coefficients(lr, group, step)
