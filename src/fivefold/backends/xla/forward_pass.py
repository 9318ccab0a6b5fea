"""A micro-batch's loss as a JAX function: each section of `StaticModel` is lowered, with sharding constraints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from fivefold.backends.xla.devices import DATA_PARALLEL_AXES
from fivefold.backends.xla.layer_stacks import (
    collect_parameter_specs,
    get_dropout_sites,
    get_stack_key,
    group_identical_layers,
)
from fivefold.backends.xla.lowering import lift_to_torch, lower_to_jax
from fivefold.backends.xla.static_batch import StaticBatch
from fivefold.backends.xla.static_model import ActivationSharding, StaticInputs, StaticModel
from fivefold.backends.xla.xla_state import ArraysByKey, XlaState, get_local_shape
from fivefold.config import RunConfig
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.transformer import Transformer


class XlaForward:
    def __init__(self, model: Transformer, config: RunConfig, state: XlaState, dtype: Any) -> None:
        self.model = model
        self.config = config
        self.state = state
        self.dtype = dtype
        self.gathers_per_layer = config.parallel.zero == 3 and state.mesh.shape["shards"] > 1

    def cast_parameters(self, masters: ArraysByKey) -> ArraysByKey:
        """Cast the matrices to the matmul dtype and, below ZeRO stage 3, all-gather them. Called once per step."""

        def cast_parameter(spec: ParameterSpec, x: Array) -> Array:
            x = x.astype(self.dtype) if spec.is_hidden_matrix or spec.tp_split == "vocabulary" else x
            return lax.with_sharding_constraint(x, self.state.get_sharding(spec, self.gathers_per_layer))

        return {key: cast_parameter(self.state.specs[key], x) for key, x in masters.items()}

    def __call__(
        self,
        weights: ArraysByKey,
        rotary_table: Array,
        tokens: StaticBatch,
        is_training: bool,
        is_sampling: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return `StaticModel.compute_loss_sums` and each layer's attention signals (zeros unless `is_sampling`)."""

        def run_lowered(
            method: Callable[..., Any],
            method_weights: ArraysByKey,
            dropout_sites: dict[int, Array],
            *arrays: Array,
            **options: Any,
        ) -> Any:
            def call_method(rotary_table: Any, tokens: StaticBatch, dropout_sites: Any, *tensors: Any) -> Any:
                get_parameter = lift_to_torch(partial(self._gather_parameter, method_weights))
                model = StaticModel(self.model, get_parameter, rotary_table, lift_to_torch(self._constrain_activation))
                return method(model, StaticInputs(tokens, is_training, dropout_sites), *tensors, **options)

            return lower_to_jax(call_method, self.dtype)(rotary_table, tokens, dropout_sites, *arrays)

        def make_zero_signals(*_: Array) -> Array:
            return jnp.zeros(2)

        def run_layer(first_index: int, x: Array, scan_inputs: tuple[ArraysByKey, Array]) -> tuple[Array, Array]:
            layer_weights, site_ids = scan_inputs
            method_weights = {key: weight[None] for key, weight in layer_weights.items()}
            dropout_sites = dict(zip(get_dropout_sites(self.model.layers[first_index]), site_ids, strict=True))
            x, query_and_key = run_lowered(
                StaticModel.run_layer_with_qk, method_weights, dropout_sites, x, index=first_index
            )
            if is_sampling is None or not query_and_key:
                return x, make_zero_signals()
            compute_signals = partial(run_lowered, StaticModel.compute_attention_signals, {}, {}, index=first_index)
            return x, lax.cond(is_sampling, compute_signals, make_zero_signals, *lax.stop_gradient(query_and_key))

        x = self._constrain_activation(run_lowered(StaticModel.run_embedding, weights, {}), "residual")
        signals = []
        for indices in group_identical_layers(self.model):
            stack_keys = map(get_stack_key, collect_parameter_specs(self.model.layers[indices[0]]))
            stacked_weights = {key: weights[key] for key in stack_keys}
            dropout_sites = jnp.array([get_dropout_sites(self.model.layers[index]) for index in indices])
            x, group_signals = lax.scan(
                self._wrap_with_checkpoint(partial(run_layer, indices[0])), x, (stacked_weights, dropout_sites)
            )
            signals.append(group_signals)
        return run_lowered(StaticModel.compute_loss_sums, weights, {}, x), jnp.concatenate(signals)

    def _gather_parameter(self, weights: ArraysByKey, spec: ParameterSpec) -> Array:
        sharding = self.state.get_sharding(spec, includes_zero=False)
        padded_weight = lax.with_sharding_constraint(weights[get_stack_key(spec)], sharding)
        return padded_weight[0, *map(slice, get_local_shape(spec))]

    def _constrain_activation(self, x: Array, activation_sharding: ActivationSharding) -> Array:
        is_sequence_parallel = activation_sharding == "residual" and self.config.parallel.sequence_parallel
        token_axes = (*DATA_PARALLEL_AXES, "tp") if is_sequence_parallel else DATA_PARALLEL_AXES
        axes = PartitionSpec(token_axes, "tp" if activation_sharding == "features" else None)
        return lax.with_sharding_constraint(x, NamedSharding(self.state.mesh, axes))

    def _wrap_with_checkpoint(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        # ZeRO-3 also needs checkpointing, or every layer's gathered weights would be saved for the backward pass.
        if self.config.recompute == "none" and not self.gathers_per_layer:
            return layer
        policy = None if self.config.recompute == "full" else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        return jax.checkpoint(layer, prevent_cse=False, policy=policy)
