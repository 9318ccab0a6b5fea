"""One optimizer step under any layout: gradients, clipping, the decision to skip, and the update."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fivefold.backends.base_engine import BaseEngine, StepMetrics
from fivefold.config import RunConfig
from fivefold.config.registries import TASKS
from fivefold.data import IGNORE_INDEX
from fivefold.distributed.bucket import StoragePolicy
from fivefold.distributed.collectives import start_all_reduce
from fivefold.distributed.context_parallel import apply_context_parallel, get_local_columns
from fivefold.distributed.expert_parallel import apply_expert_parallel
from fivefold.distributed.graph_cache import get_gradient_tolerance
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.pipeline_parallel import Pipeline
from fivefold.distributed.step_graphs import StepGraphs
from fivefold.distributed.tensor_parallel import apply_tensor_parallel, get_sequence_parallel_slice
from fivefold.kernels.attention import has_flash_kernel
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.fp8_scaling import ScalingMode
from fivefold.models.common.heads import TokenHead
from fivefold.models.common.inputs import SELECTIVE_RECOMPUTE, Batch, ModelInputs, RecomputePolicy
from fivefold.models.transformer import Transformer
from fivefold.tasks.loss_head import TaskLossHead


class TorchBackend(BaseEngine):
    """Shards a meta-device model and allocates this rank's shard. The weights are zero until they are loaded."""

    model: Transformer
    graphs: StepGraphs | None = None
    _task_head: TaskLossHead | None = None

    def __init__(
        self,
        model: Transformer,
        config: RunConfig,
        mesh: DeviceMesh,
        device: torch.device,
        dtype: torch.dtype,
        is_compiled: bool,
    ) -> None:
        task = TASKS.get_entry(config.task)
        if task.has_custom_loss:
            assert isinstance(model.head, TokenHead), "check_task_supported rejects other heads"
            model.head = self._task_head = TaskLossHead(model.architecture, model.head, config.task, task)
        for axis, apply_parallelism in (
            (mesh.tp, apply_tensor_parallel),
            (mesh.cp, apply_context_parallel),
            (mesh.ep, apply_expert_parallel),
        ):
            if axis.size > 1:
                apply_parallelism(model, mesh)
        storage_policy = StoragePolicy(device, dtype, mesh.layout.zero, mesh.layout.offload)
        self.pipeline = Pipeline(
            model, mesh, storage_policy, config.data.seq_len, config.recompute, config.offload_activations
        )
        super().__init__(model, self.pipeline.state, config, is_compiled)
        if config.cuda_graphs and self._supports_graphs():
            tolerance = get_gradient_tolerance(config.precision == "fp8")
            self.graphs = StepGraphs(self._compute_sums, self.state, model.architecture, tolerance)

    def _supports_graphs(self) -> bool:
        """Each excluded feature needs a device-to-host read within a step, or has data-dependent shapes."""
        architecture = self.model.architecture
        layout = self.mesh.layout
        if self._task_head is not None:
            return False
        if architecture.moe and (layout.ep > 1 or not self.is_compiled):
            return False
        if architecture.head_type == "span" or layout.offload != "none" or self.config.offload_activations:
            return False
        return has_flash_kernel(self.state.device, self.state.dtype, architecture.head_dim)

    def compute_gradients(self, batches: Sequence[Batch], stop: Callable[[], bool] = bool) -> StepMetrics:
        """Store the gradient, multiplied by the loss scale, in the buckets. Collective call.

        `batches` are this data-parallel rank's micro-batches. Every rank must pass the same number of them.
        """
        global_token_count, global_label_count, position_sum, loss_term_count = self._get_global_counts(batches)
        initial_scale = self.loss_scaler.scale
        for attempt in itertools.count():
            scale = self.loss_scaler.scale
            self.gradient_scale = scale
            if self.fp8_scaling:
                self.fp8_scaling.begin_step()
            with enable_compilation(self.is_compiled):
                # The loss is normalized here, once, by the global count of its terms.
                loss_term_scale = scale / max(loss_term_count, 1)
                sums = self._run_forward_backward(
                    batches, scale / max(global_token_count, 1), loss_term_scale, attempt > 0
                )
            # [one loss per rank, log Z, squared gradient norm, stop flag, repeat flag]
            step_report = sums.new_zeros(self.mesh.world.size + 4)
            step_report[self.mesh.rank] = sums[0]
            step_report[-4:-2] = sums[1:]
            if stop():
                step_report[-2].fill_(1)
            if self.graphs and self.graphs.needs_repeat:
                step_report[-1].fill_(1)
            amax = self._reduce_amax()
            # The host waits for the device only here.
            *losses, log_z, squared_norm, stop_request_count, needs_repeat = self._all_reduce_to_list(step_report)
            if needs_repeat:
                continue
            if self.fp8_scaling and not self.fp8_scaling.update_history(amax):
                continue
            # After an fp16 overflow, retry the batch with a smaller loss scale instead of skipping it.
            if math.isfinite(squared_norm) or not math.isfinite(sum(losses)) or not self.loss_scaler.record_overflow():
                break
        if not math.isfinite(squared_norm):
            self.loss_scaler.scale = initial_scale  # no smaller scale helped, so the scale was not the cause
        label_weight = 1 / self.mesh.tp.size / global_label_count if global_label_count else math.nan
        term_weight = 1 / self.mesh.tp.size / loss_term_count if loss_term_count else math.nan
        metric_sums = self.reduce_task_metrics()
        metric_divisor = loss_term_count or math.nan
        non_finite_ranks = tuple(rank for rank, loss in enumerate(losses) if not math.isfinite(loss))
        return StepMetrics(
            loss=sum(losses) * term_weight,
            grad_norm=math.sqrt(squared_norm) / scale,
            token_count=global_token_count,
            label_count=global_label_count,
            mean_context_length=position_sum / max(global_token_count, 1),
            should_stop=stop_request_count > 0,
            non_finite_ranks=non_finite_ranks,
            log_z=log_z * label_weight,
            rank_losses=tuple(losses),
            task_metrics=tuple((name, value / metric_divisor) for name, value in metric_sums.items()),
        )

    def evaluate_loss(self, batches: Sequence[Batch]) -> tuple[float, int]:
        """Return the global batch's summed loss and its number of terms, without dropout."""
        *_, loss_term_count = self._get_global_counts(batches)
        with enable_compilation(self.is_compiled):
            loss = self._run_micro_batches(batches, None, None)
        return self._all_reduce_to_list(loss)[0] / self.mesh.tp.size, loss_term_count

    def reduce_task_metrics(self) -> dict[str, float]:
        """Return the global sum of each of the task's metrics over the last pass. Collective call."""
        if self._task_head is None or not self._task_head.metric_sums:
            return {}
        local_sums = self._task_head.metric_sums
        sums = torch.tensor(list(local_sums.values()), dtype=torch.float64, device=self.state.device)
        return dict(zip(local_sums, self._all_reduce_to_list(sums / self.mesh.tp.size), strict=True))

    def _run_forward_backward(
        self, batches: Sequence[Batch], token_scale: float, scale: float, is_repeat: bool
    ) -> torch.Tensor:
        """Return this rank's partial sums of [loss, log Z, squared gradient norm]."""
        if self.graphs is None:
            return self._append_squared_norm(self._run_micro_batches(batches, token_scale, scale))
        has_fixed_scales = self.fp8_scaling is None or self.fp8_scaling.mode is ScalingMode.DELAYED
        return self.graphs.run(self._build_inputs(batches, token_scale, scale), is_repeat, has_fixed_scales)

    def _compute_sums(self, micro_batches: Sequence[ModelInputs], scale: float | torch.Tensor) -> torch.Tensor:
        try:
            return self._append_squared_norm(self.pipeline.run(micro_batches, scale))
        finally:
            if self.fp8_scaling:  # a graph must hold its own casts of the weights
                self.fp8_scaling.weight_cache.clear()

    def _append_squared_norm(self, sums: torch.Tensor) -> torch.Tensor:
        return torch.cat([sums, self.optimizer.compute_squared_grad_norm()[None]])

    def _reduce_amax(self) -> Any:
        if self.fp8_scaling is None:
            return None
        return start_all_reduce(self.fp8_scaling.end_step(), self.mesh.world, dist.ReduceOp.MAX).wait()

    def _run_micro_batches(
        self, batches: Sequence[Batch], token_scale: float | None, scale: float | None
    ) -> torch.Tensor:
        """Return this rank's partial sums of [loss, log Z].

        The gradient weights the per-token losses by `token_scale`, and the per-label losses by `scale`.
        """
        if self._task_head is not None:
            self._task_head.reset_metrics()
        return self.pipeline.run(self._build_inputs(batches, token_scale, scale), scale)

    def _get_global_counts(self, batches: Sequence[Batch]) -> list[int]:
        """Return the global batch's token count, label count, sum of positions and loss term count."""
        task = TASKS[self.config.task]
        local_counts = []
        for batch in batches:
            token_count = (batch.sequence_indices >= 0).sum()
            label_count = (batch.targets != IGNORE_INDEX).sum()
            local_counts.append([token_count, label_count, batch.positions.sum(), task.count_loss_terms(batch)])
        return start_all_reduce(torch.tensor(local_counts).sum(0), self.mesh.dp).wait().tolist()

    def _build_inputs(
        self, batches: Sequence[Batch], balance_scale: float | None, label_scale: float | None
    ) -> list[ModelInputs]:
        seed = None if balance_scale is None else self.config.seed
        return [
            ModelInputs(
                batch,
                self.state.device,
                seed,
                balance_scale or 0.0,
                get_local_columns(batch.input_ids.shape[1], self.mesh),
                get_sequence_parallel_slice(batch.input_ids.size // self.mesh.cp.size, self.mesh),
                recompute_policy=SELECTIVE_RECOMPUTE if self.config.recompute == "selective" else RecomputePolicy(),
                z_loss=self.config.z_loss,
                label_scale=label_scale or 0.0,
            )
            for batch in batches
        ]
