"""The `UpdateRule` protocol: an optimizer's state and arithmetic, independent of where the tensors are held."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from fivefold.config import OptimizerConfig
from fivefold.config.registries import OPTIMIZERS
from fivefold.distributed.zero import ShardedState
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.optimizer_step import OptimizerStep, PlannedUpdate
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.update_chunks import ChunkPlanner
from fivefold.utils.errors import UserError

_RESERVED_STATE_KEYS = ("param", "buffer", "extra")
"""The other prefixes of a checkpoint's tensor keys."""


class UpdateContext(NamedTuple):
    lr: float
    """The scheduled learning rate of this parameter group."""
    decay_factor: float
    """Decoupled weight decay multiplies the parameter by this. It is 1 for a parameter without decay."""
    step: int
    """The number of this update, from 1. Skipped steps do not count."""


class UpdateRule:
    """An element-wise optimizer sets `state_keys` and defines `update`. The other methods serve fused kernels."""

    state_keys: tuple[str, ...] = ()
    """The names of the per-element state tensors, which start at zero. Checkpoints store them under these names."""
    supports_bf16_state: bool = False

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

    def update(self, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], context: UpdateContext) -> None:
        """Update `parameter` and `state` in place, element by element. `gradient` is already clipped.

        All tensors are flat fp32 slices, whose boundaries depend on the layout and can span several parameters.
        """
        raise NotImplementedError

    def get_state_keys(self, spec: ParameterSpec | None) -> tuple[str, ...]:
        """Return the state keys of one parameter or, if `spec` is None, of any parameter."""
        return self.state_keys

    def get_coefficients(self, lr: float, group: ParameterGroup, step: int) -> Iterable[float]:
        """Return the scalars of one group's update, in the order in which `update_chunk` reads them."""
        return *group.get_lr_and_decay_factor(lr, self.config), step

    def get_chunk_key(self, spec: ParameterSpec) -> str | None:
        """Adjacent parameters with equal keys and groups share chunks. None excludes one from `update_chunk`."""
        return ""

    def plan_updates(self, state: ShardedState, chunk_planner: ChunkPlanner, inactive_names: frozenset[str]) -> None:
        """Called before the first step, and whenever `inactive_names` changes. Collective call."""

    def begin_step(self, step: OptimizerStep) -> None:
        """Do the work that needs whole tensors, before the calls of `update_chunk`. Collective call."""

    def update_chunk(self, step: OptimizerStep, update: PlannedUpdate) -> None:
        lr, decay_factor, step_number = step.get_coefficients(update.group)
        context = UpdateContext(lr, decay_factor, int(step_number))
        operands = [step.get_gradient_operand(update), *step.get_state_operands(update)]
        with step.modify_weights(update.bucket, update.chunk, operands) as (master, working, (gradient, *moments)):
            state = dict(zip(self.state_keys, moments, strict=True))
            self.update(master, gradient * step.gradient_scale, state, context)
            for key, moment in zip(self.state_keys, moments, strict=True):
                if state.get(key) is not moment:
                    raise UserError(f"optimizer '{self.config.name}': update() must modify state['{key}'] in place")
            if unknown_keys := state.keys() - set(self.state_keys):
                raise UserError(f"optimizer '{self.config.name}': state['{min(unknown_keys)}'] is not in state_keys")
            if working is not None:
                working.copy_(master)


class FusedUpdateRule(UpdateRule):
    """A rule whose update is one fused kernel, which XLA can lower too."""

    supports_bf16_state = True
    kernel: Callable[..., None]
    """Takes (master, working, gradient, *state, scalars, *rounding keys). With no state, it takes None for it."""

    def update_chunk(self, step: OptimizerStep, update: PlannedUpdate) -> None:
        operands = [*step.get_state_operands(update), step.get_gradient_operand(update)]
        scalars = step.get_scalars(update.group)
        rounding_keys = step.get_rounding_keys(update.chunk)
        with step.modify_weights(update.bucket, update.chunk, operands) as (master, working, (*moments, gradient)):
            state_arguments = tuple(moments) or (None,)
            self.kernel(master, working, gradient, *state_arguments, scalars, *rounding_keys)


def register_optimizer(name: str, rule_type: type[UpdateRule], *, replace: bool = False) -> None:
    """Make `optimizer.name: NAME` valid in a run file and in an `Engine`'s config."""
    if not (isinstance(rule_type, type) and issubclass(rule_type, UpdateRule)):
        raise UserError(f"register_optimizer: rule_type must be a subclass of fivefold.UpdateRule, not {rule_type!r}")
    has_update = rule_type.update is not UpdateRule.update
    has_update_chunk = rule_type.update_chunk is not UpdateRule.update_chunk
    if has_update == has_update_chunk:
        raise UserError(f"optimizer '{name}': {rule_type.__name__} must have exactly one of update and update_chunk")
    keys = rule_type.state_keys
    are_valid_keys = all(
        isinstance(key, str) and key.isidentifier() and key not in _RESERVED_STATE_KEYS for key in keys
    )
    if isinstance(keys, str) or not are_valid_keys or len(set(keys)) < len(keys):
        raise UserError(
            f"optimizer '{name}': state_keys must be a tuple of distinct identifiers other than "
            f"{', '.join(_RESERVED_STATE_KEYS)}, not {keys!r}"
        )
    OPTIMIZERS.register(name, rule_type, replace=replace)


def build_update_rule(config: OptimizerConfig) -> UpdateRule:
    rule = OPTIMIZERS.get_entry(config.name)(config)
    if config.state_dtype != "fp32" and not rule.supports_bf16_state:
        raise UserError(f"optimizer '{config.name}' does not support optimizer.state_dtype: {config.state_dtype}")
    return rule
