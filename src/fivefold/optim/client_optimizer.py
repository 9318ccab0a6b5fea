"""Runs a user's PyTorch optimizer on ZeRO shards, with the hyperparameters in its `param_groups` at each step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fivefold.checkpoint.formats.deepspeed.json_state import encode_json_entries
from fivefold.config import OptimizerConfig, RunConfig
from fivefold.distributed.bucket import Bucket, LocalSlice
from fivefold.distributed.zero import ShardedState
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.optim.parameter_groups import ParameterGroup
from fivefold.optim.sharded_optimizer import ShardedOptimizer
from fivefold.optim.update_rule import UpdateRule, build_update_rule
from fivefold.utils.errors import UserError

_FUSED_RULE_NAMES = {"Adam": "adamw", "AdamW": "adamw", "FusedAdam": "adamw", "DeepSpeedCPUAdam": "adamw"}
_FUSED_RULE_NAMES |= {"FusedLamb": "lamb", "SGD": "sgd"}
_VARIANT_KEYS = ("amsgrad", "maximize", "nesterov", "dampening", "max_grad_norm")
_ELEMENTWISE_CLASS_NAMES = (
    *_FUSED_RULE_NAMES,
    "Adadelta",
    "Adagrad",
    "Adamax",
    "ASGD",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
)
_SHARD_STATE_KEY = "fivefold"


def wrap_client_optimizer(
    client: torch.optim.Optimizer,
    state: ShardedState,
    names: Mapping[Tensor, str],
    config: RunConfig,
    allow_untested: bool = False,
) -> "FusedOptimizerAdapter":
    """Unless `allow_untested`, shards are given only to an optimizer that is known to be element-wise."""
    client_type = type(client)
    is_stock_class = client_type.__module__.startswith(("torch.optim.", "deepspeed.ops.", "fivefold."))
    has_no_variants = not any(group.get(key) for group in client.param_groups for key in _VARIANT_KEYS)
    if (
        is_stock_class
        and has_no_variants
        and client_type.__name__ in _FUSED_RULE_NAMES
        and vars(client).get("eps_mode", 1)
    ):
        return FusedOptimizerAdapter(
            client, state, names, _FUSED_RULE_NAMES[client_type.__name__], config.optimizer.state_dtype, config.seed
        )
    if client_type.__name__ in ("LBFGS", "SparseAdam", "FusedLamb"):
        qualifier = " with these options" if client_type.__name__ in _FUSED_RULE_NAMES else ""
        raise UserError(f"the engine cannot run {client_type.__name__}{qualifier}")
    if config.optimizer.state_dtype != "fp32":
        raise UserError(
            f"optimizer.state_dtype: {config.optimizer.state_dtype} cannot apply to this {client_type.__name__}, "
            "which keeps its own state. Use Adam, AdamW, SGD or FusedLamb without variants such as amsgrad, or remove "
            "the key"
        )
    if state.mesh.shards.size > 1 and not (allow_untested or client_type.__name__ in _ELEMENTWISE_CLASS_NAMES):
        raise UserError(
            f"ZeRO would give {client_type.__name__} slices of tensors, which changes its result unless it is "
            "element-wise. Use stage 0, or, if it is, set zero_allow_untested_optimizer in a DeepSpeed config"
        )
    return GenericOptimizerAdapter(client, state, names, client_type.__name__)


class FusedOptimizerAdapter(ShardedOptimizer):
    """The fused update rule runs the step. The client optimizer only holds the hyperparameters."""

    def __init__(
        self,
        client: torch.optim.Optimizer,
        state: ShardedState,
        names: Mapping[Tensor, str],
        name: str,
        state_dtype: str = "fp32",
        seed: int = 0,
    ) -> None:
        self.client_optimizer = client
        first_group = client.param_groups[0]
        self.group_parameter_names: list[list[str]] = []
        self._group_indices: dict[str, int] = {}
        for group_index, client_group in enumerate(client.param_groups):
            parameter_names = [names[parameter] for parameter in client_group["params"] if parameter in names]
            self.group_parameter_names.append(parameter_names)
            self._group_indices |= dict.fromkeys(parameter_names, group_index)
        trust_ratio_limits = {
            (group.get("min_coeff", 0.01), group.get("max_coeff", 10.0)) for group in client.param_groups
        }
        if len(trust_ratio_limits) > 1:
            raise UserError("LAMB's min_coeff and max_coeff must be the same in all groups")
        momentum = max(group.get("momentum", 0) for group in client.param_groups) if name == "sgd" else 0
        settings = {"trust_min": first_group.get("min_coeff", 0.01), "trust_max": first_group.get("max_coeff", 10.0)}
        settings |= {"name": name, "momentum": momentum, "state_dtype": state_dtype}
        super().__init__(state, OptimizerConfig().model_copy(update=settings), seed=seed)
        self._initialize_state(
            {names[parameter]: values for parameter, values in client.state.items() if parameter in names}
        )

    def _initialize_state(self, initial_state: dict[str, dict[str, Any]]) -> None:
        """Import the client's existing state. Its `state_dict` keeps working, and covers this rank's shards."""
        self.client_optimizer.state.clear()
        for bucket, local_slice in self._get_local_slices():
            parameter_state = initial_state.get(local_slice.spec.name, {})
            for state_key in self.get_state_keys(local_slice.spec):
                full_tensor = parameter_state.get(state_key, parameter_state.get("momentum_buffer"))
                if full_tensor is not None:
                    self.moments[state_key][bucket][local_slice.span] = full_tensor[local_slice.spec.region].flatten()
        self.update_count = max(
            (int(parameter_state.get("step", 0)) for parameter_state in initial_state.values()), default=0
        )
        update_counts = {name: int(initial_state.get(name, {}).get("step", 0)) for name in self._group_indices}
        self.set_missed_updates({name: self.update_count - count for name, count in update_counts.items()})

        def save_shard_state(_: object, state_dict: dict[str, Any]) -> None:
            moments = {state_key: list(buffers.values()) for state_key, buffers in self.moments.items()}
            state_dict[_SHARD_STATE_KEY] = {
                "slices": self._get_local_spans(),
                "updates": self.update_count,
                "moments": moments,
                "missed_updates": dict(self.missed_updates),
            }

        def load_shard_state(_: object, state_dict: dict[str, Any]) -> None:
            if _SHARD_STATE_KEY not in state_dict and not state_dict["state"]:
                return
            if state_dict.get(_SHARD_STATE_KEY, {}).get("slices") != self._get_local_spans():
                raise UserError(
                    "this optimizer state is not from this rank of an engine with this layout. Load PyTorch's own "
                    "before making the engine; an engine's checkpoints load under any layout"
                )
            self.update_count = state_dict[_SHARD_STATE_KEY]["updates"]
            self.set_missed_updates(state_dict[_SHARD_STATE_KEY].get("missed_updates", {}))
            for state_key, buffers in self.moments.items():
                for buffer, values in zip(
                    buffers.values(), state_dict[_SHARD_STATE_KEY]["moments"][state_key], strict=True
                ):
                    buffer.copy_(values)

        self._hooks = [
            self.client_optimizer.register_state_dict_post_hook(save_shard_state),
            self.client_optimizer.register_load_state_dict_pre_hook(load_shard_state),
        ]

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _get_local_spans(self) -> list[list[int]]:
        return [[bucket.local_span.start, bucket.local_span.stop] for bucket in self.state.trainable_buckets]

    def _get_local_slices(self) -> list[tuple[Bucket, LocalSlice]]:
        return [(bucket, local_slice) for bucket in self.state.trainable_buckets for local_slice in bucket.local_slices]

    def _get_update_group(self, spec: ParameterSpec) -> ParameterGroup:
        return ParameterGroup(True, 1.0, self._group_indices[spec.name])

    def _get_l2_coefficient(self, group: dict[str, Any]) -> float:
        """Return the weight decay that is added to the gradient (L2 regularization), as in SGD and plain Adam."""
        default_is_decoupled = getattr(self.client_optimizer, "adam_w_mode", self.config.name != "sgd")
        is_decoupled = group.get("decoupled_weight_decay", default_is_decoupled)
        return 0.0 if is_decoupled else group.get("weight_decay", 0.0)

    def get_coefficients(self, lr: float, group: ParameterGroup, step: int) -> Iterable[float]:
        client_group = self.client_optimizer.param_groups[group.group_index]
        has_bias_correction = client_group.get("bias_correction", True)
        settings = {key: client_group[key] for key in ("eps", "momentum") if key in client_group} | {
            "betas": tuple(map(float, client_group.get("betas", (0, 0)))),
            "weight_decay": 0.0 if self._get_l2_coefficient(client_group) else client_group.get("weight_decay", 0.0),
            "bias_correction": "rate"
            if has_bias_correction and self.config.name == "lamb"
            else bool(has_bias_correction),
        }
        rule = build_update_rule(self.config.model_copy(update=settings))
        return rule.get_coefficients(float(client_group["lr"]), group, step)

    def step(self, lr: float, gradient_scale: float) -> None:
        if len(self.client_optimizer.param_groups) != len(self.group_parameter_names):
            raise UserError("the optimizer's groups have changed: add all of them before making the engine")
        self.client_optimizer._opt_called = True  # type: ignore[attr-defined]  # PyTorch's schedulers warn otherwise
        self._apply_update(gradient_scale)

    def _apply_update(self, gradient_scale: float) -> None:
        l2_coefficients = [self._get_l2_coefficient(group) for group in self.client_optimizer.param_groups]
        if any(l2_coefficients):
            for updates in self._updates.values():
                for bucket, (span, _), group, _ in updates:
                    weights = bucket.master[span].to(bucket.gradient.device)
                    bucket.gradient[span].add_(weights, alpha=l2_coefficients[group.group_index] / gradient_scale)
        super().step(0.0, gradient_scale)

    def export_param_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups in the checkpoint's JSON form."""
        exported_groups = []
        for group, parameter_names in zip(self.client_optimizer.param_groups, self.group_parameter_names, strict=True):
            settings = {key: _to_json_value(value) for key, value in group.items() if key != "params"}
            exported_groups.append(encode_json_entries(settings, []) | {"params": parameter_names})
        return exported_groups

    def load_param_groups(self, stored: list[dict[str, Any]]) -> None:
        """Give each group the settings of the stored group that contained its first parameter."""
        for group, parameter_names in zip(self.client_optimizer.param_groups, self.group_parameter_names, strict=True):
            matching_groups = (candidate for candidate in stored if set(parameter_names[:1]) & set(candidate["params"]))
            stored_group = next(matching_groups, {})
            for key in stored_group.keys() & group.keys() - {"params", "param_names"}:
                value = stored_group[key]
                group[key] = tuple(value) if isinstance(value, list) else value


class GenericOptimizerAdapter(FusedOptimizerAdapter):
    """The client optimizer runs its own step, on views of this rank's shards of the master weights."""

    def _build_rule(self) -> UpdateRule:
        """A rule without state or update. `config.name` is the client's class name, which is not registered."""
        return UpdateRule(self.config)

    def _initialize_state(self, initial_state: dict[str, dict[str, Any]]) -> None:
        self._views: list[tuple[Bucket, LocalSlice, Tensor]] = []
        self._original_parameters = [group["params"] for group in self.client_optimizer.param_groups]
        self.client_optimizer.state.clear()
        for group in self.client_optimizer.param_groups:
            group["params"] = []
            group.pop("param_names", None)
        for bucket, local_slice in self._get_local_slices():
            spec = local_slice.spec
            is_unsharded = spec.full_shape and spec.numel == math.prod(spec.full_shape)
            shape = spec.full_shape if is_unsharded else (spec.numel,)
            view = bucket.master[local_slice.span].view(shape).data.requires_grad_()
            self._views.append((bucket, local_slice, view))
            self.client_optimizer.param_groups[self._group_indices[spec.name]]["params"].append(view)
            for key, value in initial_state.get(spec.name, {}).items():
                if torch.is_tensor(value):
                    has_parameter_shape = tuple(value.shape) == spec.full_shape and key != "step"
                    value = (value[spec.region].reshape(shape).to(view) if has_parameter_shape else value).clone()
                self.client_optimizer.state[view][key] = value

    def release(self) -> None:
        self.client_optimizer.state.clear()
        for group, parameters in zip(self.client_optimizer.param_groups, self._original_parameters, strict=True):
            group["params"] = parameters

    def get_state_keys(self, spec: ParameterSpec | None) -> tuple[str, ...]:
        """The keys are known only while a checkpoint is being saved or loaded."""
        keys_by_name = getattr(self, "_state_keys_by_name", {})
        if spec:
            return tuple(keys_by_name.get(spec.name, ()))
        return tuple(sorted({key for state_keys in keys_by_name.values() for key in state_keys}))

    def _apply_update(self, gradient_scale: float) -> None:
        self.update_count += 1
        gradients = {}
        for bucket in self.state.trainable_buckets:
            output = None if self.update_callback else bucket.gradient
            gradients[bucket] = torch.mul(bucket.gradient, gradient_scale, out=output)
        previous_masters = {bucket: bucket.master.clone() for bucket in gradients if self.update_callback}
        for bucket, local_slice, view in self._views:
            if local_slice.spec.name not in self.inactive_names:
                view.grad = gradients[bucket][local_slice.span].view_as(view).to(view.device)
        self.client_optimizer.step()
        for *_, view in self._views:
            view.grad = None
        for bucket in gradients:
            if self.update_callback:
                decrement = previous_masters.pop(bucket).sub_(bucket.master)
                self.update_callback(bucket, slice(0, len(bucket.master)), decrement)
            bucket.local_parameters.copy_(bucket.master)
            bucket.publish_parameters()

    def describe_state(self) -> dict[str, tuple[list[str], dict[str, Any]]]:
        """Map each local tensor's name to the keys of its per-element state, and to its other state entries."""
        descriptions = {}
        for _, local_slice, view in self._views:
            parameter_state = self.client_optimizer.state.get(view, {})
            state_keys = [
                key for key, value in parameter_state.items() if torch.is_tensor(value) and value.shape == view.shape
            ]
            other_state = {key: value for key, value in parameter_state.items() if key not in state_keys}
            descriptions[local_slice.spec.name] = state_keys, other_state
        return descriptions

    def flatten_state(self, descriptions: Mapping[str, tuple[list[str], dict[str, Any]]], copies_values: bool) -> None:
        """Move the per-element state into `moments`, which checkpoints save and load.

        `copies_values` is False before a load, which overwrites the values.
        """
        self._state_keys_by_name = {name: state_keys for name, (state_keys, _) in descriptions.items()}
        self.moments = defaultdict(dict)
        for bucket, local_slice, view in self._views:
            state_keys, other_state = descriptions.get(local_slice.spec.name, ([], {}))
            previous_state = self.client_optimizer.state.pop(view, {})
            for state_key in state_keys:
                if bucket not in self.moments[state_key]:
                    self.moments[state_key][bucket] = torch.zeros_like(bucket.master)
                moment = self.moments[state_key][bucket][local_slice.span].view_as(view)
                if copies_values:
                    moment.copy_(previous_state[state_key])
                self.client_optimizer.state[view][state_key] = moment
            for key, value in other_state.items():
                if copies_values:
                    value = previous_state[key]
                elif torch.is_tensor(value):
                    value = value.clone().to(view.device if value.ndim else value.device)
                self.client_optimizer.state[view][key] = value


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    return value.tolist() if torch.is_tensor(value) else value
