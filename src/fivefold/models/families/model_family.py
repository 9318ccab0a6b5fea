"""`ModelFamily`: how one `model_type` of config.json becomes an Architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fivefold.models.common.architecture import Architecture
from fivefold.models.common.config_reader import ConfigReader


@dataclass(frozen=True)
class ModelFamily:
    defaults: dict[str, Any]
    """Every config.json key that `build_architecture` reads, with its default. `model.overrides` may set these."""
    build_architecture: Callable[[ConfigReader, dict[str, Any]], Architecture]
    """Takes a validating reader of the keys in `defaults`, and the whole config.json."""
    restricted_values: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Keys that are only implemented for the listed values. Any other value, except None, is rejected."""
