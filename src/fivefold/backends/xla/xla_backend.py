"""The XLA counterpart of `TorchBackend`, with one compiled program per length bucket.

The trainer decides whether to update after it has seen the gradients, but the program computes the gradients and the
in-place update together. The program therefore takes thresholds for the loss and the gradient norm. A step that exceeds
them leaves the state unchanged, and is rerun if the trainer requests the update anyway.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fivefold.backends.base_engine import StepMetrics
from fivefold.backends.xla.devices import DATA_PARALLEL_AXES
from fivefold.backends.xla.forward_pass import XlaForward
from fivefold.backends.xla.length_buckets import BUCKET_ALIGNMENT, Buckets
from fivefold.backends.xla.static_batch import StaticBatch, get_sequence_lengths, pack_static_batch
from fivefold.backends.xla.static_model import precompute_rotary_table
from fivefold.backends.xla.train_step import StepOutput, StepScalars, compute_gradients, run_train_step
from fivefold.backends.xla.xla_state import ArraysByKey, XlaState
from fivefold.backends.xla.xla_update import XlaUpdate
from fivefold.checkpoint import TensorShard
from fivefold.config import RunConfig
from fivefold.data import IGNORE_INDEX
from fivefold.models.common.inputs import Batch
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.transformer import Transformer
from fivefold.optim.base_optimizer import BaseOptimizer
from fivefold.optim.loss_scaler import LossScaler

# Thresholds for (loss, gradient norm).
_NEVER_UPDATE = (-math.inf, -math.inf)
_UPDATE_IF_FINITE = (math.inf, math.inf)


class XlaBackend:
    """Each call takes the full global batch as one `Batch`. `choose_buckets` is called at the first step."""

    is_compiled = True

    def __init__(
        self,
        model: Transformer,
        config: RunConfig,
        mesh: Mesh,
        dtype: Any,
        micro_size: int,
        choose_buckets: Callable[[], Buckets],
    ) -> None:
        self.model = model
        self.config = config
        self.mesh = mesh
        self.micro_size = micro_size
        self.optimizer = BaseOptimizer(config.optimizer, model.architecture)
        self.loss_scaler = LossScaler()
        self.fp8_scaling = None
        self.state = XlaState(model, self.optimizer, mesh)
        self.get_buckets = functools.cache(choose_buckets)
        # These three are inputs of the next step.
        self.lr = 0.0
        self.spike_thresholds = _NEVER_UPDATE
        self.is_sampling = False
        self.step_output: StepOutput | None = None
        self.compilations: list[dict[str, Any]] = []
        self._forward = XlaForward(model, config, self.state, dtype)
        self._update = XlaUpdate(self.state)
        self._replicated_sharding = NamedSharding(mesh, PartitionSpec())
        self._dp_size = mesh.size // mesh.shape["tp"]
        self._rotary_table = jax.device_put(
            precompute_rotary_table(model, config.data.seq_len).numpy(), self._replicated_sharding
        )
        self._programs: dict[tuple[str, tuple[int, ...]], Any] = {}

    def compute_gradients(self, batches: Sequence[Batch], stop: Callable[[], bool] = bool) -> StepMetrics:
        (batch,) = batches
        self._upload_batch(batch)
        output = self.run_step(self.spike_thresholds)
        token_count = int((batch.sequence_indices >= 0).sum())
        loss = float(output.loss)
        label_count = _count_labels(batch)
        return StepMetrics(
            loss=loss,
            grad_norm=float(output.grad_norm),
            token_count=token_count,
            label_count=label_count,
            mean_context_length=int(batch.positions.sum()) / max(token_count, 1),
            should_stop=stop(),
            non_finite_ranks=() if math.isfinite(loss) or not label_count else (0,),
            log_z=float(output.log_z),
            rank_losses=(loss * label_count,),
        )

    def apply_update(self, lr: float, grad_norm: float) -> None:
        assert self.step_output and lr == self.lr
        if not self.step_output.was_updated:
            self.run_step(_UPDATE_IF_FINITE)
        self.optimizer.update_count += 1

    def run_step(self, spike_thresholds: tuple[float, float] = _NEVER_UPDATE) -> StepOutput:
        """Run the step on the batch that was last passed to `compute_gradients`."""
        arguments = (
            self.state.arrays,
            self._rotary_table,
            self._static_batch,
            self._build_step_scalars(spike_thresholds),
        )
        options = {"donate_argnums": 0, "out_shardings": (self.state.get_shardings(), self._replicated_sharding)}
        step_function = partial(run_train_step, self._forward, self._update)
        program = self._get_program("the training step", step_function, arguments, **options)
        arrays, output = program(*arguments)
        self.state.arrays.update(arrays)
        self.step_output = jax.device_get(output)  # the step's only device-to-host transfer
        assert self.step_output
        return self.step_output

    def evaluate_loss(self, batches: Sequence[Batch]) -> tuple[float, int]:
        """Every micro-batch is padded to the maximum length, so that a single program evaluates all data."""

        def compute_loss(masters: ArraysByKey, rotary_table: jax.Array, tokens: StaticBatch) -> jax.Array:
            sums, _ = self._forward(self._forward.cast_parameters(masters), rotary_table, tokens, False)
            return sums[0]

        (batch,) = batches
        seq_len = self.config.data.seq_len
        row_length = seq_len if self.config.data.packing else -(-seq_len // BUCKET_ALIGNMENT) * BUCKET_ALIGNMENT
        static_batch, micro_batch_count = pack_static_batch(
            batch, self.model.architecture, self.config.seed, self.micro_size * self._dp_size, row_length
        )
        sharding = NamedSharding(self.mesh, PartitionSpec(DATA_PARALLEL_AXES))
        losses = []
        for index in range(micro_batch_count):
            micro_batch = jax.device_put(StaticBatch(*(field[index] for field in static_batch)), sharding)
            arguments = self.state.arrays["param"], self._rotary_table, micro_batch
            program = self._get_program("scoring", compute_loss, arguments)
            losses.append(program(*arguments))
        return math.fsum(jax.device_get(losses)), _count_labels(batch)

    # The interface that `backends/state_io.py` requires

    def fill_weights(self, read_values: Callable[[ParameterSpec], np.ndarray]) -> None:
        self.state.fill_arrays("param", read_values)

    def fill_moments(self, kind: str, read_values: Callable[[ParameterSpec], np.ndarray]) -> None:
        self.state.fill_arrays(kind, read_values)

    def clear_moments(self) -> None:
        self.optimizer.update_count = 0
        for kind in self.optimizer.get_state_keys(None):
            self.state.fill_arrays(kind, None)

    def iterate_shards(self) -> Iterator[TensorShard]:
        for kind, arrays in self.state.arrays.items():
            saved = {key: array for key, array in arrays.items() if self.model.should_save(self.state.specs[key])}
            yield from self.state.iterate_shards(kind, saved)

    def get_gradient_shards(self) -> list[TensorShard]:
        """Recompute the gradients at the current weights, because a step does not keep them."""
        arguments = (
            self.state.arrays["param"],
            self._rotary_table,
            self._static_batch,
            self._build_step_scalars(_NEVER_UPDATE),
        )
        program = self._get_program("the gradients", partial(compute_gradients, self._forward), arguments)
        gradients, _, _ = program(*arguments)
        sharded_gradients = jax.device_put(
            gradients, {key: self.state.get_sharding(self.state.specs[key]) for key in gradients}
        )
        return [
            shard._replace(key=shard.key.removeprefix("/"))
            for shard in self.state.iterate_shards("", sharded_gradients)
        ]

    # The programs and their arguments

    def _upload_batch(self, batch: Batch) -> None:
        config = self.config
        row_length = self.get_buckets().find_bucket(int(get_sequence_lengths(batch).max()))
        local_batch_size = -(-config.batch.global_size // self._dp_size)
        max_local_rows = self.micro_size
        if config.batch.micro_size == "auto":  # more rows fit in memory when they are shorter
            max_local_rows = max(max_local_rows, max_local_rows * config.data.seq_len // row_length)
        micro_batch_count = -(-local_batch_size // max_local_rows)
        row_count = -(-local_batch_size // micro_batch_count) * self._dp_size
        static_batch, used_micro_batch_count = pack_static_batch(
            batch, self.model.architecture, config.seed, row_count, row_length, micro_batch_count
        )
        self._static_batch = jax.device_put(
            static_batch, NamedSharding(self.mesh, PartitionSpec(None, DATA_PARALLEL_AXES))
        )
        self._batch_counts = np.int32(used_micro_batch_count), np.float32(_count_labels(batch))

    def _build_step_scalars(self, spike_thresholds: tuple[float, float]) -> StepScalars:
        finite_thresholds = np.array(spike_thresholds).clip(-3e38, 3e38).astype(np.float32)
        return StepScalars(
            *self._batch_counts, self._update.get_coefficients(self.lr), finite_thresholds, np.bool_(self.is_sampling)
        )

    def _get_program(self, name: str, function: Callable[..., Any], arguments: tuple[Any, ...], **options: Any) -> Any:
        """Compile ahead of time. The result rejects other argument shapes, so every compilation is recorded here."""
        shape = arguments[2].input_ids.shape
        if (name, shape) not in self._programs:
            start_time = time.perf_counter()
            self._programs[name, shape] = jax.jit(function, **options).lower(*arguments).compile()
            message = (
                f"Compilation {len(self._programs)}: {name}, for micro-batches of {shape[-2]} x {shape[-1]} tokens, "
                f"in {time.perf_counter() - start_time:.1f} s."
            )
            self.compilations.append({"kind": "compile", "message": message, "program": name, "shape": shape[-2:]})
        return self._programs[name, shape]


def _count_labels(batch: Batch) -> int:
    return int((batch.targets != IGNORE_INDEX).sum())
