"""`Worker`: one rank of a job, with its backend, its weights and its partition of each batch."""

import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fivefold.backends import eight_bit
from fivefold.backends.torch_backend import TorchBackend
from fivefold.backends.transformers_backend import TransformersBackend
from fivefold.data import FiniteSequenceDataset, SequenceRows
from fivefold.distributed.collectives import all_gather_tensor, start_all_reduce
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.process_group import DistributedContext
from fivefold.kernels.compilation import find_missing_toolchain, format_toolchain_warning
from fivefold.models.common.heads import SpanHead
from fivefold.models.common.inputs import Batch
from fivefold.models.fallback.transformers_model import TransformersModel
from fivefold.models.transformer import Transformer
from fivefold.monitor.probe import SignalProbe
from fivefold.monitor.spike_detector import SpikeDetectorState
from fivefold.monitor.tensor_norms import ModuleProbe
from fivefold.planner.workload import should_compile_model
from fivefold.tasks.batching import build_micro_batches
from fivefold.training import auto_sizing, hardware
from fivefold.training.job import Job
from fivefold.training.results import EvaluationScores
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)


class Worker:
    """Construction is a collective call."""

    def __init__(self, job: Job, distributed_context: DistributedContext, precision: str | None = None) -> None:
        config = job.config
        device = distributed_context.device
        self.job = job
        self.device = device
        self.is_main_process = distributed_context.rank_info.rank == 0
        self.mesh = DeviceMesh(job.layout, job.architecture.num_kv_heads, distributed_context.wait_context)
        if config.deterministic and device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

        # Hosts may differ in precision and memory, so all ranks use the minimum of each.
        precision_names = list(hardware.DTYPES_BY_PRECISION)
        local_precision = hardware.choose_precision(precision or config.precision, device)
        local_memory_bytes = hardware.get_device_memory(device, distributed_context.rank_info.local_world_size)
        local_capabilities = torch.tensor([[precision_names.index(local_precision), local_memory_bytes]])
        precision_index, memory_bytes = all_gather_tensor(local_capabilities, self.mesh.world).amin(0).tolist()
        self.precision = precision_names[precision_index]
        self.dtype = hardware.DTYPES_BY_PRECISION[self.precision]
        self.micro_size = auto_sizing.resolve_micro_size(
            config, job.architecture, job.layout, self.dtype.itemsize, memory_bytes, device.type == "cpu"
        )
        backend_arguments = config, self.mesh, device, self.dtype, self._should_compile()
        if isinstance(job.architecture, TransformersModel):
            self.backend: TorchBackend = TransformersBackend(job.architecture, *backend_arguments)
        else:
            self.backend = TorchBackend(Transformer(job.architecture, config.model.freeze), *backend_arguments)
        if self.precision in eight_bit.EIGHT_BIT_PRECISIONS:
            eight_bit.enable_eight_bit_matmuls(self.backend, self.precision)

    def _should_compile(self) -> bool:
        config = self.job.config
        if config.compile is False:
            return False
        if missing_toolchain := find_missing_toolchain(self.device):
            self.log_on_main_process(format_toolchain_warning(missing_toolchain), logging.WARNING)
            return False
        return should_compile_model(config, self.job.architecture, self.micro_size)

    @property
    def device_name(self) -> str:
        return self.device.type

    def get_peak_flops(self) -> float:
        return hardware.get_peak_flops(self.device, self.dtype)

    def create_probe(self) -> SignalProbe | ModuleProbe:
        if isinstance(self.backend, TransformersBackend):
            return ModuleProbe(self.backend, self.job.config.monitor)
        return SignalProbe(self.backend, self.job.config.monitor.quantiles, self.job.config.monitor.transforms)

    def prepare_step(self, lr: float, spike_state: SpikeDetectorState) -> None:
        """Called before each step, for a backend that computes the gradients and the update in one program."""

    def pop_events(self) -> list[dict[str, Any]]:
        """Returns the backend's events since the last call."""
        return []

    def log_on_main_process(self, message: str, level: int = logging.INFO) -> None:
        if self.is_main_process:
            logger.log(level, message)

    def build_micro_batches(self, read_rows: Callable[[np.ndarray], SequenceRows], sequences: range) -> list[Batch]:
        """Collective call."""
        config = self.job.config
        layout = self.job.layout
        is_ragged = not config.data.packing or not self.job.task.supports_packing
        # Sizing by tokens yields fewer micro-batches, and a pipeline needs many.
        sizes_by_tokens = is_ragged and config.batch.micro_size == "auto" and layout.pp == 1

        def all_reduce_max(count: int) -> int:
            return int(all_gather_tensor(torch.tensor([count]), self.mesh.dp).max())

        sizing_arguments = (self.micro_size, all_reduce_max if sizes_by_tokens else None, self.device.type != "cuda")
        return build_micro_batches(read_rows, sequences, layout, self.mesh.dp.index, *sizing_arguments)

    def evaluate(self, data: FiniteSequenceDataset, max_sequences: int | None = None) -> EvaluationScores:
        sequences = range(len(data))[:max_sequences]
        scorer = self.job.task.build_scorer(self.job.config, data, len(sequences))
        if scorer is None:
            return self._compute_mean_scores(data, sequences)
        head = getattr(self.backend.model, "head", None)
        if not isinstance(head, SpanHead):
            raise UserError(f"task '{self.job.config.task}': build_scorer needs the span head; use metric_names")
        head.logits_callback = scorer.record_logits if self.mesh.tp.index == self.mesh.cp.index == 0 else None
        scores = self._compute_mean_scores(data, sequences)
        head.logits_callback = None
        return scores._replace(**scorer.compute_scores(self._sum_over_ranks))

    def _sum_over_ranks(self, array: np.ndarray) -> None:
        start_all_reduce(torch.from_numpy(array), self.mesh.world).wait()

    def _compute_mean_scores(self, data: FiniteSequenceDataset, sequences: range) -> EvaluationScores:
        batch_size = 32 * self.micro_size * self.job.layout.dp * self.job.layout.pp
        sums = dict.fromkeys(["loss", *self.job.task.metric_names], 0.0)
        term_count = 0
        for start in sequences[::batch_size]:
            batches = self.build_micro_batches(data.read_rows, sequences[start : start + batch_size])
            batch_loss, batch_term_count = self.backend.evaluate_loss(batches)
            sums["loss"] += batch_loss
            term_count += batch_term_count
            if self.job.task.metric_names:
                for name, value in self.backend.reduce_task_metrics().items():
                    sums[name] += value
        means = {name: value / term_count if term_count else float("nan") for name, value in sums.items()}
        loss = means.pop("loss")
        return EvaluationScores(loss, term_count, means)


def create_worker(job: Job, distributed_context: DistributedContext, precision: str | None = None) -> Worker:
    """`XlaWorker` is imported by name, since JAX is an optional dependency."""
    worker_class = Worker
    if job.config.device == "xla":
        worker_class = importlib.import_module("fivefold.training.xla_worker").XlaWorker
    return worker_class(job, distributed_context, precision)
