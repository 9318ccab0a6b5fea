"""DeepSpeed's engine API. It counts micro-batches and steps the scheduler, and delegates the rest to `Engine`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from fivefold.config.deepspeed_config import BatchSizes, DeepSpeedConfig
from fivefold.deepspeed import checkpoint_io, factories
from fivefold.deepspeed.comm import get_local_rank
from fivefold.deepspeed.runtime.dataloader import DeepSpeedDataLoader
from fivefold.deepspeed.zero import ZeroParamStatus
from fivefold.engine.engine import Engine, EngineStepResult
from fivefold.utils.errors import UserError
from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)

_logged_notes: set[str] = set()


class DeepSpeedCompatibleEngine(Engine):
    """DeepSpeed's loss averaging: each micro-batch has a fixed weight, whatever the token and micro-batch counts."""

    def __init__(self, model: nn.Module, config: DeepSpeedConfig, optimizer: Any, fuse: bool) -> None:
        self._allow_untested_optimizer = config.get_bool("zero_allow_untested_optimizer")
        super().__init__(
            model, factories.build_engine_config(config), optimizer=optimizer, autocast=config.uses_autocast, fuse=fuse
        )
        if self.dtype == torch.float16:
            self.loss_scaler = factories.HysteresisLossScaler.from_config(config)

    def _allows_untested_optimizer(self) -> bool:
        return self._allow_untested_optimizer

    def _record_forward_pass(self, output: Any, keywords: Any) -> None:
        """Labels are not counted."""

    def accumulate_gradients(
        self, loss: Tensor, accumulation_steps: int, is_last_pass: bool, retain_graph: bool
    ) -> None:
        """Under ZeRO stage 0, the last pass exposes the step's gradient in `.grad`, where a script may modify it."""
        self._run_backward(loss, 1 / (accumulation_steps * self.world_size), retain_graph)
        self.state.has_all_gradients = is_last_pass
        if is_last_pass and self.mesh.layout.zero == 0 and self.dtype != torch.float16:
            self.state.expose_gradients()

    def finish_step(self, accumulation_steps: int) -> EngineStepResult:
        if not self.state.has_unmanaged_grads:
            return self._take_step(1.0)
        if self._backward_count or self.loss_scaler.scale != 1:
            raise UserError("a gradient has come from loss.backward(): call engine.backward(loss) in its place")
        return self._take_step(accumulation_steps * self.world_size)


class DeepSpeedEngine(nn.Module):
    """An attribute that the engine lacks is looked up on the wrapped module."""

    def __init__(
        self,
        args: Any,
        model: nn.Module,
        optimizer: Any,
        model_parameters: Any,
        training_data: Any,
        lr_scheduler: Any,
        collate_fn: Callable[..., Any] | None,
        config: Any,
        fuse: bool,
    ) -> None:
        super().__init__()
        self.module = model
        self.collate_fn = collate_fn
        self.training = True
        self.global_rank = dist.get_rank()
        self.local_rank = get_local_rank()
        self.world_size = self.dp_world_size = dist.get_world_size()
        self.mp_world_size = 1
        self.mpu = None
        self.data_parallel_group = dist.group.WORLD
        self._settings = settings = DeepSpeedConfig(config)
        auto_values = factories.resolve_auto_values(settings, args, model, optimizer, self.world_size)
        self.config = settings.raw_config
        self._batch_sizes = settings.resolve_batch_sizes(self.world_size)
        self._manages_accumulation = settings.get_bool("managed_gradient_accumulation", True)
        self._casts_inputs = settings.get_bool("fp16.enabled") and settings.get_bool("fp16.auto_cast")
        self._steps_per_print = settings.get_number("steps_per_print", minimum=1, is_integer=True)
        self.optimizer = self.basic_optimizer = factories.build_optimizer(
            settings, model, optimizer, model_parameters, args
        )
        self.lr_scheduler = factories.build_scheduler(settings, self.optimizer, lr_scheduler)
        self.training_dataloader = None if training_data is None else self.deepspeed_io(training_data)
        self.inner_engine = DeepSpeedCompatibleEngine(model, settings, self.optimizer, fuse)
        self.device = self.inner_engine.device
        self.micro_steps = self.global_samples = 0
        self._boundary_override: bool | None = None
        self._last_step_result: EngineStepResult | None = None
        self._has_applied_step = False
        self._publish_loss_scale()
        if hasattr(args, "local_rank"):
            args.local_rank = self.local_rank
        if settings.zero_stage == 3:
            for index, parameter in enumerate(self.inner_engine.state.bindings):
                zero_attributes = {"ds_id": index, "ds_shape": parameter.shape, "ds_numel": parameter.numel()}
                vars(parameter).update(zero_attributes, ds_status=ZeroParamStatus.NOT_AVAILABLE)
        notes = list(settings.notes)
        if auto_values:
            formatted_values = ", ".join(f"{key} {value}" for key, value in auto_values.items())
            notes.append(f'"auto" became: {formatted_values}.')
        if optimizer is None and not settings.optimizer_type and self.optimizer and model_parameters is not None:
            notes.append(f"No optimizer is given, so it is AdamW at a rate of {self.optimizer.defaults['lr']:g}.")
        for note in notes:
            if self.global_rank == 0 and note not in _logged_notes:
                _logged_notes.add(note)
                logger.info(note)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "module" in vars(self).get("_modules", ()) and hasattr(self.module, name):
                return getattr(self.module, name)
            raise

    # Training step

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if self._casts_inputs:
            inputs = torch.utils._pytree.tree_map_only(
                Tensor, lambda x: x.half() if x.is_floating_point() else x, inputs
            )
        return self.inner_engine(*inputs, **keywords)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Returns `loss` divided by the gradient accumulation steps, or unscaled if `scale_wrt_gas` is False."""
        accumulation_steps = self._batch_sizes.accumulation_steps if scale_wrt_gas else 1
        self.inner_engine.accumulate_gradients(
            loss, accumulation_steps, self.is_gradient_accumulation_boundary(), retain_graph
        )
        return loss / accumulation_steps

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        self._has_applied_step = False
        if self.is_gradient_accumulation_boundary() or not self._manages_accumulation:
            self._last_step_result = self.inner_engine.finish_step(self._batch_sizes.accumulation_steps)
            self._has_applied_step = not self._last_step_result.skipped
            self.global_samples += self._batch_sizes.global_size
            self._publish_loss_scale()
            if self._has_applied_step and self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
            if self._steps_per_print and self.global_steps % self._steps_per_print == 0 and self.global_rank == 0:
                logger.info(
                    f"step={self.global_steps}, skipped={self.skipped_steps}, lr={self.get_lr()}, mom={self.get_mom()}"
                )
        self.micro_steps += 1

    def _publish_loss_scale(self) -> None:
        """Sets the attributes that scripts read from DeepSpeed's optimizer wrapper."""
        scale = self.inner_engine.loss_scaler.scale
        overflow = bool(self._last_step_result and self._last_step_result.skipped)
        if self.optimizer is not None:
            vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflow)

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary_override is not None:
            return self._boundary_override
        return self._manages_accumulation and (self.micro_steps + 1) % self._batch_sizes.accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary_override = is_boundary

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A no-op: below stage 2, gradients are reduced only at the end of the step."""
        yield

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        if not isinstance(dataset, IterableDataset):
            if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
                raise UserError(f"training_data must be a torch Dataset, not {type(dataset).__name__}")
            if data_sampler is None:
                data_sampler = DistributedSampler(dataset, self.world_size, self.global_rank, shuffle=route == "train")
        default_worker_count = 0 if data_sampler is None else 2
        loader = DataLoader(
            dataset,
            batch_size or self._batch_sizes.micro_size,
            sampler=data_sampler,
            num_workers=default_worker_count if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and torch.cuda.is_available(),
            drop_last=self._settings.get_bool("dataloader_drop_last"),
        )
        return DeepSpeedDataLoader(loader)

    # Checkpoints. Each of these is a collective call.

    save_checkpoint = checkpoint_io.save_checkpoint
    load_checkpoint = checkpoint_io.load_checkpoint

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Returns the unsharded state dict on rank 0, and None on the other ranks."""
        model = self.inner_engine.model
        excluded_names = {
            name for name, spec in model.parameter_specs.items() if spec.is_frozen and exclude_frozen_parameters
        }
        state_dict = self.inner_engine.state_dict(self.inner_engine.dtype, only_rank=0)
        if self.global_rank != 0:
            return None
        return {key: value for key, value in state_dict.items() if model.aliases.get(key, key) not in excluded_names}

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state_dict = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state_dict.pop(prefix + name, None)
        return state_dict

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves the weights in the model's compute dtype. Below stage 3, rank 0 may call it alone."""
        if self.inner_engine.state.is_sharded:
            state_dict = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        else:
            state_dict = self.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)
        if self.global_rank == 0 and state_dict is not None:
            checkpoint_io.write_weights(state_dict, os.path.join(save_dir, save_filename))
        return True

    save_fp16_model = save_16bit_model

    def destroy(self) -> None:
        self.inner_engine.close(gather=False)

    # Accessors

    @property
    def global_steps(self) -> int:
        return self.inner_engine.step_count

    @global_steps.setter
    def global_steps(self, steps: int) -> None:
        self.inner_engine.step_count = steps

    @property
    def skipped_steps(self) -> int:
        return self.inner_engine.skipped_steps

    def was_step_applied(self) -> bool:
        return self._has_applied_step

    def get_global_grad_norm(self) -> Tensor | None:
        return None if self._last_step_result is None else torch.tensor(self._last_step_result.grad_norm)

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def train_batch_size(self) -> int:
        return self._batch_sizes.global_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch_sizes.micro_size

    def gradient_accumulation_steps(self) -> int:
        return self._batch_sizes.accumulation_steps

    def get_batch_info(self) -> BatchSizes:
        return self._batch_sizes

    def set_train_batch_size(self, train_batch_size: int) -> None:
        accumulation_steps, remainder = divmod(train_batch_size, self._batch_sizes.micro_size * self.world_size)
        if remainder or accumulation_steps < 1:
            raise UserError(f"the batch size must be a multiple of {self._batch_sizes.micro_size * self.world_size}")
        self._batch_sizes = BatchSizes(train_batch_size, self._batch_sizes.micro_size, accumulation_steps)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        accumulation_steps = self._batch_sizes.accumulation_steps
        self._batch_sizes = BatchSizes(
            micro_batch_size * accumulation_steps * self.world_size, micro_batch_size, accumulation_steps
        )

    def gradient_clipping(self) -> float:
        return self.inner_engine.config.optimizer.clip_norm or 0.0

    def steps_per_print(self) -> int | None:
        return self._steps_per_print

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_stage

    def zero_optimization(self) -> bool:
        return self._settings.zero_stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._settings.zero_stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._settings.zero_stage == 3

    def zero_cpu_offload(self) -> bool:
        return self._settings.offload != "none"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def fp16_enabled(self) -> bool:
        return self._settings.get_bool("fp16.enabled")

    def bfloat16_enabled(self) -> bool:
        return self._settings.get_bool("bf16.enabled")

    def loss_scale(self) -> float:
        return self._settings.get_number("fp16.loss_scale", 0)

    def dynamic_loss_scale(self) -> bool:
        return self.inner_engine.loss_scaler.is_dynamic

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Returns the dtype of the weights and the gradient accumulation dtype."""
        return self.inner_engine.dtype, torch.float32

    def optimizer_name(self) -> str | None:
        return self._settings.optimizer_type

    def optimizer_params(self) -> dict[str, Any] | None:
        return self._settings.get("optimizer.params")

    def scheduler_name(self) -> str | None:
        return self._settings.get("scheduler.type")

    def scheduler_params(self) -> dict[str, Any] | None:
        return self._settings.get("scheduler.params")

    def wall_clock_breakdown(self) -> bool:
        return False

    def empty_partition_cache(self) -> None:
        """A no-op: gathered parameters are not cached between passes."""
