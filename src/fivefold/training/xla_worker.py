"""`XlaWorker`: the single process of a job on XLA, which drives all the devices."""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from fivefold.backends import state_io
from fivefold.backends.torch_backend import TorchBackend
from fivefold.backends.xla import devices
from fivefold.backends.xla.length_buckets import Buckets
from fivefold.backends.xla.xla_backend import XlaBackend
from fivefold.data import SequenceRows
from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.process_group import DistributedContext
from fivefold.models.common.inputs import Batch
from fivefold.models.transformer import Transformer
from fivefold.monitor.probe import SignalProbe
from fivefold.monitor.spike_detector import SpikeDetectorState
from fivefold.monitor.xla_probe import XlaProbe
from fivefold.tasks.batching import collate_rows
from fivefold.training import auto_sizing, hardware
from fivefold.training.job import Job
from fivefold.training.worker import Worker
from fivefold.utils.errors import UserError

_JAX_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}
_MAX_SAMPLED_SEQUENCES = 4096  # their lengths determine the buckets


class XlaWorker(Worker):
    def __init__(self, job: Job, distributed_context: DistributedContext, precision: str | None = None) -> None:
        config = job.config
        xla_mesh = devices.build_mesh(job.layout)
        self.job = job
        self.device = distributed_context.device
        self.is_main_process = True
        self.mesh = DeviceMesh(ParallelLayout(), job.architecture.num_kv_heads)
        self.xla_device = xla_mesh.devices.flat[0]
        self.is_cpu = self.xla_device.platform == "cpu"
        self.precision = precision or config.precision
        if self.precision == "auto":  # XLA on a CPU is for validating a run, which is most accurate in fp32
            self.precision = "fp32" if self.is_cpu else "bf16"
        if self.precision not in _JAX_DTYPES:  # the stored precision of a resumed run
            raise UserError(f"device: xla does not support precision: {self.precision}")
        self.dtype = hardware.DTYPES_BY_PRECISION[self.precision]
        self.matmul_dtype = _JAX_DTYPES[self.precision]
        memory_stats = self.xla_device.memory_stats() or {}
        memory_bytes = memory_stats.get("bytes_limit") or hardware.get_device_memory(self.device, xla_mesh.size)
        model = Transformer(job.architecture, config.model.freeze)
        self.micro_size = self._resolve_micro_size(memory_bytes)
        self.xla = XlaBackend(model, config, xla_mesh, self.matmul_dtype, self.micro_size, self._choose_buckets)
        self.backend = cast(TorchBackend, self.xla)
        self._reported_compilation_count = 0
        self.xla.clear_moments()

    def _resolve_micro_size(self, memory_bytes: int) -> int:
        """The planner's size, reduced to fit the attention weights and logits that fused kernels never materialize."""
        config = self.job.config
        architecture = self.job.architecture
        layout = self.job.layout
        micro_size = auto_sizing.resolve_micro_size(
            config, architecture, layout, self.dtype.itemsize, memory_bytes, self.is_cpu
        )
        if config.batch.micro_size != "auto":
            return micro_size
        seq_len = config.data.seq_len
        saved_layer_count = architecture.num_layers if config.recompute == "none" else 1
        elements_per_token = saved_layer_count * architecture.num_heads * seq_len + architecture.vocab_size
        bytes_per_sequence = 8 * seq_len * elements_per_token // layout.tp
        return max(1, min(micro_size, memory_bytes // 4 // bytes_per_sequence))

    def _choose_buckets(self) -> Buckets:
        """Samples the run's first sequences, so that a resumed run gets the same buckets."""
        data_config = self.job.config.data
        batch_size = self.job.config.batch.global_size
        if data_config.packing:
            return Buckets((data_config.seq_len,))
        if not data_config.train:  # `fivefold verify` uses synthetic rows
            return Buckets.choose([data_config.seq_len])
        dataset = self.job.open_training_data()
        sequence_indices = np.arange(min(_MAX_SAMPLED_SEQUENCES, 256 * batch_size))
        lengths = np.concatenate([dataset.read_rows(chunk).lengths for chunk in np.array_split(sequence_indices, 64)])
        return Buckets.choose(lengths, batch_size, data_config.seq_len)

    @property
    def device_name(self) -> str:
        return f"xla on {self.job.layout.world_size} x {self.xla_device.device_kind}"

    def get_peak_flops(self) -> float:
        """Virtual CPU devices share the cores, and one matmul uses all of them."""
        physical_device_count = 1 if self.is_cpu else self.job.layout.world_size
        return devices.measure_matmul_flops(self.xla_device, self.matmul_dtype) * physical_device_count

    def create_probe(self) -> SignalProbe:
        return cast(SignalProbe, XlaProbe(self.xla))

    def prepare_step(self, lr: float, spike_state: SpikeDetectorState) -> None:
        self.xla.lr = lr
        self.xla.spike_thresholds = spike_state.get_thresholds(self.job.config.monitor)

    def pop_events(self) -> list[dict[str, Any]]:
        new_compilations = self.xla.compilations[self._reported_compilation_count :]
        self._reported_compilation_count = len(self.xla.compilations)
        return new_compilations

    def build_micro_batches(self, read_rows: Callable[[np.ndarray], SequenceRows], sequences: range) -> list[Batch]:
        sequence_indices = np.array(sequences)
        return [collate_rows(read_rows(sequence_indices), sequence_indices)]


for _name in ("fill_weights", "fill_moments", "clear_moments", "iterate_shards", "get_gradient_shards"):
    getattr(state_io, _name).register(XlaBackend, getattr(XlaBackend, _name))
