"""`Engine`: the forward pass, backward pass and optimizer step for a user's training loop."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fivefold.backends.base_engine import BaseEngine
from fivefold.config import ConfigLike, RunConfig
from fivefold.distributed.bucket import StoragePolicy
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.module_sharding.binding import bind_parameters
from fivefold.distributed.module_sharding.meta_init import InitFunction, replace_meta_parameters
from fivefold.distributed.module_sharding.module_state import ShardedModuleState
from fivefold.distributed.object_collectives import all_gather_object
from fivefold.engine import engine_config, persistence, process_setup
from fivefold.engine.engine_monitor import EngineMonitor
from fivefold.engine.label_counts import ForwardPass, ForwardPassTracker, count_labels, sum_label_counts
from fivefold.engine.output_directory import OutputLock
from fivefold.kernels.compilation import can_compile, enable_compilation
from fivefold.kernels.tile_sizes import MIN_COMPILE_ELEMENTS
from fivefold.optim.client_optimizer import FusedOptimizerAdapter, wrap_client_optimizer
from fivefold.optim.lr_schedule import get_learning_rate
from fivefold.optim.sharded_optimizer import ShardedOptimizer
from fivefold.training import hardware
from fivefold.utils.allocator import retain_freed_memory
from fivefold.utils.errors import UserError

# The weight of one token in the backward pass. It keeps fp16 gradients close in magnitude to those of a mean loss.
_TOKEN_LOSS_WEIGHT = 2.0**-12
_MIN_COMPILE_PARAMETER_COUNT = 2**20  # the local count from which compile: auto compiles the optimizer update


class EngineStepResult(NamedTuple):
    """The metrics of one optimizer step, identical on every rank."""

    step: int
    loss: float
    """The weighted mean over all ranks' backward passes."""
    grad_norm: float
    """Before clipping."""
    lr: float
    tokens: int
    skipped: bool
    signals: dict[str, Any]
    """The monitor's signals. Empty unless the step was sampled or anomalous."""


class Engine(BaseEngine):
    """Trains any module with ZeRO and mixed precision. Construction is a collective call.

    `config` takes the keys of a run file. A given `optimizer`, and any scheduler attached to it, replace the optimizer
    and schedule of `config`, except for gradient clipping. `init` initializes a module that is on the meta device,
    after its `reset_parameters`. With `autocast=False`, the entire model is cast to the configured precision and takes
    inputs of that dtype. With `fuse=False`, transformers modules run their original code instead of fused kernels.
    """

    state: ShardedModuleState

    def __init__(
        self,
        model: nn.Module,
        config: ConfigLike | None = None,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        init: InitFunction | None = None,
        autocast: bool = True,
        fuse: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UserError(f"an engine takes a torch.nn.Module, not {type(model).__name__}")
        config = engine_config.load_engine_config(config)
        self.module = model
        self.device = process_setup.select_device(model, config.device)
        process_setup.init_process_group(timedelta(seconds=2 * config.parallel.timeout_s))
        self.rank, self.world_size = process_setup.get_rank_info()[:2]
        mesh = DeviceMesh(engine_config.resolve_engine_layout(config, self.world_size), num_kv_heads=1)
        self.accumulation = engine_config.get_accumulation_steps(config, self.world_size)
        # Hosts may support different precisions, and all ranks must use the same one.
        rank_precisions = all_gather_object(hardware.choose_precision(config.precision, self.device), mesh.cpu_world)
        common_precision = min(rank_precisions, key=list(hardware.DTYPES_BY_PRECISION).index)
        self.dtype = hardware.DTYPES_BY_PRECISION[common_precision]
        self._uses_autocast = autocast and self.dtype != torch.float32
        self.client_optimizer = optimizer
        self._resources = ExitStack()
        self._finalizer = weakref.finalize(self, self._resources.close)
        if self.device.type == "cpu":
            self._resources.enter_context(_share_allocator())

        meta_replacements = replace_meta_parameters(model, self.device)
        fused_modules = _fuse_transformers_modules(model, config) if fuse else {}
        if config.precision == "fp8" and not fused_modules:
            raise UserError("precision: fp8 needs a transformers model that the engine can fuse, and fuse=True")
        self._fused_hidden_size = max((module.config.hidden_size for module in fused_modules), default=0)
        state = bind_parameters(
            model,
            config,
            mesh,
            StoragePolicy(self.device, self.dtype, mesh.layout.zero, mesh.layout.offload),
            uninitialized_parameters=set(meta_replacements.values()),
            trainable_parameters=_rebind_optimizer_parameters(optimizer, model, meta_replacements)
            if optimizer
            else None,
            fused_modules=fused_modules,
            autocast=autocast,
            init_function=init,
            will_load=bool(config.checkpoint.init_from),
        )
        local_parameter_count = sum(len(bucket.master) for bucket in state.trainable_buckets)
        is_large_update = local_parameter_count >= _MIN_COMPILE_PARAMETER_COUNT
        should_compile = is_large_update if config.compile == "auto" else config.compile
        is_compiled = should_compile and can_compile(self.device)
        super().__init__(state.model, state, config, is_compiled)
        self.step_count = 0
        self.skipped_steps = 0
        self.output_lock = OutputLock(config.output, state)
        self._resources.callback(self.output_lock.release)
        self.monitor = EngineMonitor(self, self._resources)
        self._compiles_kernels: bool | None = None if config.compile == "auto" else is_compiled
        self._forward_passes = ForwardPassTracker()
        self._update_count = 0
        self._begin_step()
        if optimizer:
            _ = self.optimizer
            step_pre_hook = partial(_reject_direct_optimizer_step, weakref.ref(self))
            self._resources.callback(optimizer.register_step_pre_hook(step_pre_hook).remove)
        if config.checkpoint.init_from:
            self.load(config.checkpoint.init_from)

    @cached_property
    def optimizer(self) -> ShardedOptimizer:
        if not self.state.trainable_buckets:
            raise UserError("every parameter is frozen, which leaves nothing to train")
        if self.client_optimizer is None:
            return ShardedOptimizer(self.state, self.config.optimizer, seed=self.config.seed)
        return wrap_client_optimizer(
            self.client_optimizer,
            self.state,
            self.model.parameter_names,
            self.config,
            self._allows_untested_optimizer(),
        )

    def _allows_untested_optimizer(self) -> bool:
        return False

    @property
    def lr(self) -> float:
        """The learning rate of the last step. With a client optimizer, the current one of its first parameter group."""
        if self.client_optimizer:
            return float(self.client_optimizer.param_groups[0]["lr"])
        return get_learning_rate(self.config, max(1, self.step_count))

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, with tensor arguments moved to the device. Collective call under ZeRO 3."""
        self._require_open()
        self.state.sync_masters_from_parameters()
        if torch.is_grad_enabled():
            self.monitor.begin_step()
            self.state.freeze_tracker.record_frozen_parameters()
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if self._fused_hidden_size and tensors and self.config.compile == "auto":
            # The trainer's criterion: one decision for all kernels.
            activation_size = tensors[0].numel() * self._fused_hidden_size
            self._compiles_kernels = activation_size >= MIN_COMPILE_ELEMENTS and can_compile(self.device)
        with (
            self._make_compilation_context(),
            torch.autocast(self.device.type, self.dtype) if self._uses_autocast else nullcontext(),
        ):
            device_args = [self._move_to_device(value) for value in args]
            device_kwargs = {name: self._move_to_device(value) for name, value in kwargs.items()}
            output = self.module(*device_args, **device_kwargs)
        if torch.is_grad_enabled():
            self._record_forward_pass(output, kwargs)
        return output

    def _record_forward_pass(self, output: Any, keywords: Mapping[str, Any]) -> None:
        item_count = keywords.get("num_items_in_batch")
        loss_divisor = None if item_count is None else int(item_count)
        forward_pass = ForwardPass(count_labels(self.module, keywords), self._update_count, loss_divisor)
        self._forward_passes.record_pass(output, forward_pass)

    def _move_to_device(self, value: Any) -> Any:
        return value.to(self.device, non_blocking=True) if isinstance(value, Tensor) else value

    def _make_compilation_context(self) -> Any:
        return nullcontext() if self._compiles_kernels is None else enable_compilation(self._compiles_kernels)

    def backward(self, loss: Tensor, tokens: int | Tensor | None = None, *, retain_graph: bool = False) -> None:
        """Accumulates the gradient of `loss`, a mean over `tokens` tokens or samples, into the step's global mean.

        Without `tokens`, the weight is the label count of the transformers language model calls that produced `loss`.
        If there are no such calls, all backward passes have equal weight.
        """
        passes = self._forward_passes.find_passes(loss) if isinstance(loss, Tensor) else set()
        if any(forward_pass.update_count != self._update_count for forward_pass in passes):
            raise UserError(
                "loss comes from a forward pass made before step() or load() changed the weights, so its gradient "
                "cannot be computed. Call backward(loss) before step(), or repeat the forward pass"
            )
        token_count = sum_label_counts(passes) if tokens is None else float(tokens)
        if token_count is None:
            self._step_counts["uncounted"] += 1
            weight = 1.0
        elif 0 <= token_count < math.inf:
            self._step_counts["tokens"] += token_count
            weight = token_count * _TOKEN_LOSS_WEIGHT
        else:
            raise UserError(f"tokens must be a finite, non-negative count, not {token_count}")
        self._run_backward(loss, weight, retain_graph)

    def _run_backward(self, loss: Tensor, weight: float, retain_graph: bool) -> None:
        self._require_open()
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"backward takes the loss as a tensor of one element, not {_describe_value(loss)}")
        self.monitor.begin_step()
        self._backward_count += 1
        self._step_counts["weight"] += weight
        if weight:  # a mean over no tokens is NaN
            self._weighted_loss_sum += loss.detach().reshape(()).to(self.device, torch.float64) * weight
            # Running autograd on this thread preserves the order of collectives and the compiler settings.
            with (
                self._make_compilation_context(),
                torch.autograd.set_multithreading_enabled(False),
                self.state.track_backward(),
            ):
                (loss.float() * (weight * self.loss_scaler.scale)).backward(retain_graph=retain_graph)
        if self.state.on_demand:
            self.state.on_demand.end_pass()

    def step(self) -> EngineStepResult | None:
        """Clips the gradient and updates the parameters, unless the gradient is not finite. Collective call.

        If `config` sets both `batch.global_size` and `batch.micro_size`, does nothing and returns None until the
        global batch is complete.
        """
        if 0 < self._backward_count < self.accumulation:
            return None
        if self.state.has_unmanaged_grads:
            raise UserError("a gradient has come from loss.backward(): call engine.backward(loss) in its place")
        return self._take_step(None)

    def _take_step(self, divisor: float | None) -> EngineStepResult:
        """`divisor` normalizes the accumulated gradient. With None, the sum of the backward passes' weights does."""
        self._require_open()
        optimizer = self.optimizer
        self.state.sync_masters_from_parameters()
        self.monitor.begin_step()
        self.state.end_step()
        self.monitor.open_logs()
        freeze_tracker = self.state.freeze_tracker
        freeze_tracker.record_frozen_parameters()

        counts = [*freeze_tracker.get_local_flags(), *self._step_counts.values(), self._backward_count]
        local_counts = torch.tensor(counts, dtype=torch.float64).to(self.device)
        local_sums = torch.cat(
            [local_counts, self._weighted_loss_sum[None], optimizer.compute_squared_grad_norm()[None]]
        )
        global_sums = self._all_reduce_to_list(local_sums)  # the step's only device-to-host read
        *freeze_flags, weight, token_count, uncounted_passes, pass_count, loss_sum, squared_norm = global_sums
        self._begin_step()
        if divisor is None and not pass_count:
            raise UserError(f"cannot take step {self.step_count + 1}: no rank has called backward")
        if divisor is None and token_count and uncounted_passes:
            raise UserError(
                f"cannot take step {self.step_count + 1}: "
                "some backward passes had a count of tokens and others had none"
            )

        self.step_count += 1
        self.gradient_scale = self.loss_scaler.scale * (divisor or weight or 1.0)
        empty_step_loss = 0.0 if divisor else math.nan
        loss = loss_sum / weight if weight else empty_step_loss
        grad_norm = math.sqrt(squared_norm) / self.gradient_scale
        lr = self.lr
        has_overflow = math.isfinite(loss) and not math.isfinite(grad_norm) and self.loss_scaler.record_overflow()
        should_update = self.monitor.should_update(loss, grad_norm, has_overflow, is_empty=not (weight or divisor))
        if should_update:
            optimizer.set_inactive_names(freeze_tracker.get_inactive_names(freeze_flags))
            self.apply_update(lr, grad_norm)
            self._update_count += 1
            self.state.wait_for_parameters()  # user code reads the parameters without synchronizing
        else:
            self.skipped_steps += 1

        result = EngineStepResult(self.step_count, loss, grad_norm, lr, int(token_count), not should_update, {})
        metrics = {"step": result.step, "loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": result.tokens}
        return result._replace(signals=self.monitor.record_step(metrics))

    def discard_gradients(self) -> None:
        """Discards the gradients accumulated since the last step(). Collective call."""
        has_local_gradients = bool(self._backward_count or self.state.has_unmanaged_grads)
        if any(all_gather_object(has_local_gradients, self.mesh.cpu_world)):
            self.state.end_step()
        self._begin_step()

    def _begin_step(self) -> None:
        self.state.begin_step(1)
        self._backward_count = 0
        self._step_counts = {"weight": 0.0, "tokens": 0.0, "uncounted": 0.0}
        self._weighted_loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)

    def _require_open(self) -> None:
        if self.state.is_released:
            raise UserError("this engine is closed, or a newer one has taken its module")

    # State access and checkpoints. Each of these is a collective call.

    @contextmanager
    def gathered(self, parameters: Iterable[Tensor] | None = None, modifier_rank: int | None = None) -> Iterator[None]:
        """Unshards `parameters` (default: all) inside the block. Only changes made on `modifier_rank` persist."""
        with self.state.gather_parameters(self.state.bindings if parameters is None else parameters, modifier_rank):
            yield

    def state_dict(self, dtype: torch.dtype = torch.float32, only_rank: int | None = None) -> dict[str, Any]:
        """Returns the module's state dict with unsharded parameters in host memory, on every rank or on `only_rank`."""
        is_recipient = only_rank in (None, self.rank)
        full_parameters = {
            parameter: master.to("cpu", dtype)
            for parameter, master in self.state.iterate_full_masters()
            if is_recipient
        }
        with self.state.allow_placeholder_state_dict():
            module_state = self.module.state_dict(keep_vars=True) if is_recipient else {}
        host_state: dict[str, Any] = {}
        for key, value in module_state.items():
            if not torch.is_tensor(value):
                host_state[key] = value
            elif value in full_parameters:
                host_state[key] = full_parameters[value]
            else:
                host_state[key] = value.detach().to("cpu", copy=True)
        return host_state

    def save(self, folder: str | os.PathLike[str] | None = None, extra: Any = None) -> str:
        """Writes `folder/checkpoints/step-N` and returns its path. `load` returns the `extra` that rank 0 passed."""
        return persistence.save_checkpoint(self, self._resolve_directory(folder), extra)

    def load(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Resumes from the latest checkpoint under `path`, or from one in any format. Returns the saved `extra`."""
        self._update_count += 1
        return persistence.load_checkpoint(self, persistence.find_checkpoint(self, self._resolve_directory(path)))

    def _resolve_directory(self, path: str | os.PathLike[str] | None) -> str:
        directory = path or self.config.output
        if not directory:
            raise UserError('save() and load() need a directory: pass it, or set "output" in the engine\'s config')
        return os.fspath(directory)

    def close(self, gather: bool = True) -> None:
        """Detaches the engine from the module. With `gather`, the module keeps unsharded fp32 parameters."""
        if self._finalizer.alive:
            self.state.release(gather and not self.state.is_released)
            if isinstance(optimizer := vars(self).get("optimizer"), FusedOptimizerAdapter):
                optimizer.release()
            self._finalizer()


_allocator_context = ExitStack()
_allocator_users: list[object] = []


@contextmanager
def _share_allocator() -> Iterator[None]:
    """Retains freed host memory from the creation of the first CPU engine until the last one is closed."""
    if not _allocator_users:
        _allocator_context.enter_context(retain_freed_memory())
    _allocator_users.append(None)
    try:
        yield
    finally:
        _allocator_users.pop()
        if not _allocator_users:
            _allocator_context.close()


def _reject_direct_optimizer_step(engine_ref: "weakref.ref[Engine]", *_: object) -> None:
    engine = engine_ref()
    if engine and (engine._backward_count or engine.state.has_unmanaged_grads):
        raise UserError("the engine holds the gradients, and steps the optimizer: call engine.step() instead")


def _fuse_transformers_modules(model: nn.Module, config: RunConfig) -> Mapping[Any, list[list[Tensor]]]:
    if not any(type(child).__module__.startswith("transformers.") for child in model.modules()):
        return {}
    from fivefold.fusion.pretrained import fuse_submodules

    return fuse_submodules(model, config)


def _rebind_optimizer_parameters(
    optimizer: torch.optim.Optimizer, model: nn.Module, meta_replacements: Mapping[Tensor, Tensor]
) -> set[Tensor]:
    """Substitutes `meta_replacements` in the optimizer's parameter groups, and returns all of its parameters."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    for group in optimizer.param_groups:
        group["params"] = [meta_replacements.get(parameter, parameter) for parameter in group["params"]]
    optimizer_parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in optimizer_parameters - set(model.parameters()):
        if parameter.requires_grad:
            raise UserError(
                f"the optimizer has {_describe_value(parameter)} that is not among the model's parameters. "
                "Put all trainable parameters in one module"
            )
    return optimizer_parameters


def _describe_value(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
