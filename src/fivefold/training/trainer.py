"""The training loop. Evaluation, checkpointing, rollback and logging are callbacks."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from fivefold.backends.base_engine import StepMetrics
from fivefold.checkpoint import CheckpointStore
from fivefold.distributed.collectives import all_reduce_sum
from fivefold.distributed.process_group import DistributedContext, init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.models import cost
from fivefold.optim.lr_schedule import get_learning_rate
from fivefold.training import resume
from fivefold.training.callbacks.base import Callback
from fivefold.training.callbacks.callback_list import CallbackList, load_callback_states, serialize_callback_states
from fivefold.training.callbacks.checkpoint_saving import CheckpointCallback
from fivefold.training.callbacks.console_logging import ConsoleLoggingCallback
from fivefold.training.callbacks.context import LoopRequest
from fivefold.training.callbacks.evaluation import EvaluationCallback
from fivefold.training.callbacks.metrics_logging import MetricsLoggingCallback
from fivefold.training.callbacks.stability import StabilityCallback
from fivefold.training.callbacks.stop_signal import StopSignalCallback
from fivefold.training.job import Job
from fivefold.training.results import TrainingResult
from fivefold.utils.errors import DivergedError


def train(job: Job, rank_info: RankInfo, callbacks: Sequence[Callback] = ()) -> TrainingResult:
    config = job.config
    assert config.output is not None
    store = CheckpointStore(config.output)
    with (
        init_distributed_context(
            rank_info, job.layout.world_size, config.device, job.layout.timeout_s
        ) as distributed_context,
        ExitStack() as exit_stack,
    ):
        if distributed_context is None:
            step = max(store.list_steps(), default=0)
            return TrainingResult(step, str(store.get_step_directory(step)))
        if rank_info.rank == 0:
            exit_stack.enter_context(store.lock())
        result = _Trainer(job, distributed_context, store, exit_stack, callbacks).run()
    # Raised only here, because the first rank to fail terminates the others, even during a save.
    if isinstance(result, DivergedError):
        raise result
    return result


class _Trainer:
    def __init__(
        self,
        job: Job,
        distributed_context: DistributedContext,
        store: CheckpointStore,
        exit_stack: ExitStack,
        user_callbacks: Sequence[Callback],
    ) -> None:
        self.job = job
        self.store = store
        self.distributed_context = distributed_context
        training_data = job.open_training_data()
        validation_data = job.open_validation_data() if job.config.data.validation else None
        resume_state = resume.resume_or_start(store, job, distributed_context, training_data.fingerprint)
        self.worker = resume_state.worker
        self.backend = self.worker.backend

        callback_list = CallbackList(self.worker, resume_state.step, user_callbacks)
        load_callback_states(user_callbacks, resume_state.trainer_state.get("callbacks", {}))
        self.callback_list = callback_list
        self.context = callback_list.context
        self.stop_signal = StopSignalCallback(exit_stack)
        self.stability = StabilityCallback(callback_list, store, distributed_context, resume_state, training_data)
        self.checkpointing = CheckpointCallback(
            callback_list,
            store,
            distributed_context,
            resume_state,
            self.stability,
            training_data,
            is_state_offloaded=job.layout.offload != "none",
        )
        exit_stack.callback(self.checkpointing.wait_for_save)  # an exception must not lose the pending checkpoint

        # The loggers open before any event. Evaluation and checkpointing follow the user's callbacks, to act on their
        # requests. A rollback comes last, because it changes `context.step`.
        callbacks: list[Callback] = []
        if self.context.is_main_process:
            data_notes = training_data.notes + (validation_data.notes if validation_data else [])
            callbacks.append(MetricsLoggingCallback(exit_stack))
            callbacks.append(ConsoleLoggingCallback(exit_stack, resume_state, data_notes))
        callbacks += [self.stop_signal, *user_callbacks]
        if validation_data:
            callbacks.append(EvaluationCallback(callback_list, self.worker, validation_data))
        callback_list.callbacks = [*callbacks, self.checkpointing, self.stability]

    def run(self) -> TrainingResult | DivergedError:
        context = self.context
        if context.step >= context.config.steps:
            self.worker.log_on_main_process(
                f"{context.config.output} is already at step {context.step}. Raise steps to go on."
            )
            return self._build_result()
        if context.is_main_process:
            self.store.supersede_after(context.step)
        self.distributed_context.wait_for_main_process()
        self.callback_list.call_hook("on_train_begin")
        peak_flops = float(all_reduce_sum(torch.tensor([self.worker.get_peak_flops()]), self.worker.mesh.world))
        while True:
            step_metrics = self._run_step(peak_flops)
            self.callback_list.call_hook("on_step_end")
            for event in self.worker.pop_events():
                context.log_event(**event)
            context.accepts_metrics = False
            self.callback_list.call_hook("on_log")
            self.callback_list.call_hook("on_step_finalize")
            if self.stability.divergence_error:
                return self.stability.divergence_error
            if not context.has_diverged and (context.is_last_step or LoopRequest.STOP in context.global_requests):
                break
        self.checkpointing.wait_for_save()
        if not context.is_last_step:
            cause = "a signal" if step_metrics.should_stop else "a callback"
            context.log_event("stop", f"Stopped by {cause}, and saved at step {context.step}. Run again to resume.")
        self.backend.state.wait_for_parameters()
        self.callback_list.synchronize_requests()  # a barrier: rank 0 commits the checkpoint
        self.callback_list.call_hook("on_train_end")
        return self._build_result()

    def _run_step(self, peak_flops: float) -> StepMetrics:
        context = self.context
        context.step += 1
        lr = get_learning_rate(context.config, context.step)
        context.builtin_metrics = {}
        context.custom_metrics = {}
        context.signals = {}
        context.has_diverged = False
        context.accepts_metrics = True
        self.callback_list.call_hook("on_step_begin")

        start_time = time.perf_counter()
        step_metrics = self.stability.run_step(
            context, lr, self.stop_signal.has_received_signal, self.checkpointing.release_snapshot
        )
        seconds = time.perf_counter() - start_time
        if step_metrics.should_stop:
            context.global_requests.add(LoopRequest.STOP)
        context.builtin_metrics = {
            "step": context.step,
            "loss": step_metrics.loss,
            "grad_norm": step_metrics.grad_norm,
            "lr": lr,
            "tokens": step_metrics.token_count,
            "step_s": seconds,
            "tokens_per_s": step_metrics.token_count / seconds,
            "mfu": self._count_step_flops(step_metrics) / seconds / peak_flops,
            "log_z": step_metrics.log_z,
        }
        for name, value in step_metrics.task_metrics:
            context.add_metric(name, value)
        self.stability.log_step_events(context)
        return step_metrics

    def _count_step_flops(self, metrics: StepMetrics) -> float:
        architecture = self.job.architecture
        freeze_patterns = self.job.config.model.freeze
        layer_flops_per_token = sum(
            cost.get_layer_flops(architecture, index, metrics.mean_context_length, freeze_patterns)
            for index in range(architecture.num_layers)
        )
        head_flops_per_label = cost.get_head_flops(architecture, freeze_patterns)
        return metrics.token_count * layer_flops_per_token + metrics.label_count * head_flops_per_label

    def _build_result(self) -> TrainingResult:
        context = self.context
        return TrainingResult(
            context.step,
            str(self.store.get_step_directory(context.step)),
            context.metrics.get("loss"),
            context.metrics.get("validation_loss"),
            serialize_callback_states(self.callback_list.user_callbacks),
        )
