"""The run file: typed, and validated once."""

from fivefold.config.loader import ConfigLike, load_config
from fivefold.config.monitor_config import MonitorConfig
from fivefold.config.optimizer_config import OptimizerConfig, ScheduleConfig
from fivefold.config.schema import BatchConfig, DataConfig, DataSource, ModelConfig, ParallelConfig, RunConfig

__all__ = [
    "BatchConfig",
    "ConfigLike",
    "DataConfig",
    "DataSource",
    "ModelConfig",
    "MonitorConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RunConfig",
    "ScheduleConfig",
    "load_config",
]
