"""The state and the optimizer update that every PyTorch engine shares, and the metrics of a step."""

import functools
import math
from typing import Any, NamedTuple

import torch

from fivefold.config import RunConfig
from fivefold.distributed.collectives import start_all_reduce
from fivefold.distributed.zero import ShardedState
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.fp8_scaling import Fp8Scaling
from fivefold.optim.loss_scaler import LossScaler
from fivefold.optim.sharded_optimizer import ShardedOptimizer


class StepMetrics(NamedTuple):
    """Metrics of the global batch. They are identical on every rank."""

    loss: float
    """The mean over the labelled tokens; NaN if there are none."""
    grad_norm: float
    token_count: int
    label_count: int
    mean_context_length: float
    """The mean number of preceding tokens in the same document."""
    should_stop: bool
    """Whether any rank has been asked to stop."""
    non_finite_ranks: tuple[int, ...]
    """The ranks whose local loss was not finite."""
    log_z: float
    """The mean logarithm of the output softmax's denominator."""
    rank_losses: tuple[float, ...]
    """Each rank's summed loss: 0 on all but the pipeline's last stage."""
    task_metrics: tuple[tuple[str, float], ...] = ()
    """The name and mean of each of the task's `metric_names`."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class BaseEngine:
    """The optimizer step, independent of how gradients are computed: by `Pipeline`, or by autograd in any module."""

    def __init__(self, model: Any, state: ShardedState, config: RunConfig, is_compiled: bool) -> None:
        """`model` must have the `parameter_specs`, `aliases` and `architecture` attributes of a `Transformer`."""
        self.model = model
        self.state = state
        self.config = config
        self.mesh = state.mesh
        self.is_compiled = is_compiled
        self.loss_scaler = LossScaler.create_for_fp16() if state.dtype == torch.float16 else LossScaler()
        self.gradient_scale = 1.0
        """The factor by which the gradients in the buckets are scaled."""
        self.fp8_scaling: Fp8Scaling | None = None

    @functools.cached_property
    def optimizer(self) -> ShardedOptimizer:
        """The first access is a collective call."""
        return ShardedOptimizer(self.state, self.config.optimizer, self.model.architecture, self.config.seed)

    def apply_update(self, lr: float, grad_norm: float) -> None:
        max_norm = self.config.optimizer.clip_norm
        clip_factor = min(1.0, max_norm / (grad_norm + 1e-6)) if max_norm else 1.0
        with enable_compilation(self.is_compiled):
            self.optimizer.step(lr, clip_factor / self.gradient_scale)
        self.loss_scaler.record_success()

    def _all_reduce_to_list(self, x: torch.Tensor) -> list[float]:
        total = start_all_reduce(x, self.mesh.world).wait()
        with self.mesh.world.wait_context:  # on a GPU, this is where the host waits
            return total.tolist()
