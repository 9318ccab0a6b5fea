"""Rejects features that the XLA backend does not support. It imports neither torch nor JAX, so it runs first."""

import importlib.util

from fivefold.config import RunConfig
from fivefold.models.common.architecture import Architecture
from fivefold.utils.errors import UserError


def check_xla_supported(config: RunConfig, architecture: Architecture, process_count: int) -> None:
    parallel = config.parallel
    is_feature_requested = {f"parallel.{axis}": getattr(parallel, axis) > 1 for axis in ("pp", "cp", "ep")} | {
        "parallel.offload": parallel.offload != "none",
        "offload_activations": config.offload_activations,
        f"optimizer.state_dtype: {config.optimizer.state_dtype}": config.optimizer.state_dtype != "fp32",
        "parallel: auto": parallel.auto,
        f"task: {config.task}": architecture.head_type == "span",
        "a mixture of experts": bool(architecture.moe and architecture.moe.layer_indices),
        f"precision: {config.precision}": config.precision not in ("auto", "fp32", "bf16"),
        f"optimizer.name: {config.optimizer.name}": config.optimizer.name not in ("adamw", "lamb", "sgd"),
        "monitor.quantiles": config.monitor.enabled and bool(config.monitor.quantiles),
        "several processes (one drives all of a host's devices, so start it without a launcher)": process_count > 1,
    }
    unsupported_features = [name for name, is_requested in is_feature_requested.items() if is_requested]
    if unsupported_features:
        raise UserError(f"device: xla does not support {'; '.join(unsupported_features)}")
    if importlib.util.find_spec("jax") is None:
        raise UserError("device: xla needs JAX: pip install 'fivefold[xla]'")
