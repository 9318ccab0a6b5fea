"""`Job`: a validated config with its architecture and layout, and the launch of its ranks. Does not import torch."""

import importlib
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from fivefold.backends.xla.supported_features import check_xla_supported
from fivefold.config import RunConfig
from fivefold.config.registries import TASKS
from fivefold.data import (
    FiniteSequenceDataset,
    SequenceDataset,
    VocabularySpec,
)
from fivefold.distributed.launch import launch_local_ranks
from fivefold.distributed.layout import ParallelLayout, check_sequence_length, choose_layout
from fivefold.distributed.rank_info import RankInfo, read_launcher_rank_info
from fivefold.models.common.architecture import Architecture
from fivefold.models.fallback.transformers_model import TransformersModel, read_transformers_model
from fivefold.models.model_source import read_architecture
from fivefold.tasks.task import Task, check_task_supported
from fivefold.training import auto_sizing
from fivefold.training.compile_cache import ensure_writable_compile_cache
from fivefold.utils.allocator import retain_freed_memory
from fivefold.utils.errors import UserError


@dataclass(frozen=True)
class Job:
    config: RunConfig
    architecture: Architecture
    layout: ParallelLayout
    is_shrunk: bool = False

    @classmethod
    def from_config(cls, config: RunConfig) -> "Job":
        architecture = read_transformers_model(config) or read_architecture(config.model, config.task)
        rank_info = read_launcher_rank_info()
        check_task_supported(config, architecture)
        check_sequence_length(config, architecture)
        if config.device == "xla":
            check_xla_supported(config, architecture, rank_info.world_size if rank_info else 1)
            rank_info = None
        if config.parallel.auto:
            return cls(config, architecture, auto_sizing.choose_auto_layout(config, architecture, rank_info))
        world_size = rank_info.world_size if rank_info else count_local_devices(config)
        is_elastic = bool(rank_info and rank_info.is_elastic)
        return cls(config, architecture, choose_layout(config, architecture, world_size, is_elastic=is_elastic))

    @property
    def task(self) -> Task:
        return TASKS[self.config.task]

    @property
    def _vocabulary(self) -> VocabularySpec:
        tokenizer = self.config.data.tokenizer or self.config.model.source
        return VocabularySpec(
            self.architecture.vocab_size,
            self.architecture.eos_token_id,
            tokenizer,
            self.task.row_format,
            self.architecture.type_vocab_size,
        )

    def open_training_data(self, progress: bool = False) -> SequenceDataset:
        return self.task.open_train_dataset(self.config, self._vocabulary, progress)

    def open_validation_data(self, progress: bool = False) -> FiniteSequenceDataset:
        return self.task.open_validation_dataset(self.config, self._vocabulary, progress)

    def launch(self, module_name: str, function_name: str, *arguments: object) -> Any:
        """Calls `function(job, rank_info, *arguments)` on every rank. It is passed by name, since it imports torch."""
        if isinstance(self.architecture, TransformersModel) and function_name not in ("train", "evaluate"):
            family = self.architecture.hf_config["model_type"]
            raise UserError(f"{family} runs on transformers' own code, which only `train` and `eval` use")
        run_rank = partial(_run_rank, self, module_name, function_name, arguments)
        rank_info = read_launcher_rank_info()
        if self.config.device == "xla":  # one process drives all the devices
            from fivefold.backends.xla.devices import needs_new_process

            return (
                launch_local_ranks(run_rank, 1) if needs_new_process(self.layout.world_size) else run_rank(RankInfo())
            )
        runs_training_steps = function_name in ("train", "measure")
        out_of_memory_handler = (
            auto_sizing.explain_out_of_memory(self.config, self.architecture, self.layout, rank_info)
            if runs_training_steps
            else nullcontext()
        )
        with ensure_writable_compile_cache(), out_of_memory_handler:
            if rank_info or self.layout.world_size == 1:
                return run_rank(rank_info or RankInfo())
            pipeline_modules = ("torch.distributed.pipelining",) if self.layout.pp > 1 else ()
            return launch_local_ranks(run_rank, self.layout.world_size, preload=(module_name, *pipeline_modules))


def _run_rank(
    job: Job, module_name: str, function_name: str, arguments: tuple[object, ...], rank_info: RankInfo
) -> Any:
    entry_point = getattr(importlib.import_module(module_name), function_name)
    with retain_freed_memory():
        return entry_point(job, rank_info, *arguments)


def count_local_devices(config: RunConfig) -> int | None:
    """The world size for `dp: auto` without a launcher. None on a CPU, where one process already uses every core."""
    if config.parallel.dp != "auto" or config.device == "cpu":
        return None
    model_parallel_size = config.parallel.tp * config.parallel.pp * config.parallel.cp
    if config.device == "xla":
        from fivefold.backends.xla.devices import get_devices

        devices = get_devices(model_parallel_size)
        if devices[0].platform == "cpu":
            return None
        return len(devices) // model_parallel_size * model_parallel_size or None
    import torch

    return torch.cuda.device_count() // model_parallel_size * model_parallel_size or None
