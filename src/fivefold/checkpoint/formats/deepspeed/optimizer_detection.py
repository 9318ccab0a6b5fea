"""Identifies the optimizer whose moments a DeepSpeed checkpoint holds. The files do not record its class."""

from typing import Any

from fivefold.checkpoint.formats.deepspeed.flat_layout import get_config_section
from fivefold.checkpoint.formats.deepspeed.lazy_tensor import ModelParallelPartition

_GROUP_SIGNATURES = {
    "lamb": ("max_coeff", "min_coeff", "trust_clip", "always_adapt", "grad_averaging"),
    "nadam": ("momentum_decay",),
    "muon": ("use_muon",),
}
"""Hyperparameters that only one optimizer has. LAMB's are those of DeepSpeed, timm and Apex."""
_ADAM_TYPES = ("adam", "adamw", "muadam", "muadamw", "onebitadam", "zerooneadam", "fusedadam", "cpuadam")


def identify_optimizer(partition: ModelParallelPartition, ds_config: dict[str, Any]) -> str | None:
    """Returns None if no moments were read.

    `param_groups` take precedence over `ds_config`, because a client optimizer replaces the configured one.
    """
    if not any(key.startswith("exp_avg/") for key in partition.tensors):
        return None
    for name, signature in _GROUP_SIGNATURES.items():
        if any(group.get(key) is not None for group in partition.param_groups for key in signature):
            return name
    if any(group.get("amsgrad") for group in partition.param_groups):
        return "amsgrad"
    if any("amsgrad" in group for group in partition.param_groups):
        return "adamw"
    # Of torch's optimizers with these moments, only RAdam has neither `amsgrad` nor `momentum_decay`.
    if any("capturable" in group for group in partition.param_groups):
        return "radam"
    configured_type = str(get_config_section(ds_config, "optimizer").get("type") or "adamw").lower()
    if configured_type in _ADAM_TYPES:
        return "adamw"
    return "lamb" if "lamb" in configured_type else configured_type
