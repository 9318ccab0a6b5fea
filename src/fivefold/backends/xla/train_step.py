"""A full training step as one JAX function: all micro-batches' forward and backward passes, clipping and the update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fivefold.backends.xla.forward_pass import XlaForward
from fivefold.backends.xla.static_batch import StaticBatch
from fivefold.backends.xla.xla_state import ArraysByKey
from fivefold.backends.xla.xla_update import XlaUpdate

type _Accumulators = tuple[ArraysByKey, Array, Array]
"""(gradients, loss sums, attention signals)."""


class StepScalars(NamedTuple):
    """The per-step inputs other than the batch and the state."""

    micro_batches: Any
    label_count: Any
    coefficients: Any
    spike_thresholds: Any
    """The update is made only if the loss and the gradient norm are below these."""
    is_sampling: Any


class StepOutput(NamedTuple):
    loss: Any
    log_z: Any
    grad_norm: Any
    was_updated: Any
    attention_signals: Any
    """Shape [layers, 2]: (maximum logit, mean entropy). Valid only if `is_sampling` was true."""
    squared_norms: Any
    """Shape [3, specs]: the squared norms of the weights, gradients and updates. None if the monitor is disabled."""


def compute_gradients(
    forward: XlaForward, masters: ArraysByKey, rotary_table: Array, tokens: StaticBatch, scalars: StepScalars
) -> tuple[ArraysByKey, Array, Array]:
    """Return (gradients of the mean loss, loss sums, attention signals), accumulated over the micro-batches.

    The gradients are sharded like `masters`.
    """
    state = forward.state
    config = forward.config
    weights = forward.cast_parameters(masters)
    trainable_weights = {key: x for key, x in weights.items() if not state.specs[key].is_frozen}

    def compute_objective(
        trainable_weights: ArraysByKey, micro_batch: StaticBatch
    ) -> tuple[Array, tuple[Array, Array]]:
        is_sampling = scalars.is_sampling if config.monitor.enabled else None
        sums, attention_signals = forward(weights | trainable_weights, rotary_table, micro_batch, True, is_sampling)
        loss = sums[0] + config.z_loss * sums[2] if config.z_loss else sums[0]
        return loss / jnp.maximum(scalars.label_count, 1), (sums, attention_signals)

    def constrain_sharding(gradients: ArraysByKey, includes_zero: bool) -> ArraysByKey:
        return {
            key: lax.with_sharding_constraint(x, state.get_sharding(state.specs[key], includes_zero))
            for key, x in gradients.items()
        }

    def accumulate_micro_batch(index: Any, totals: _Accumulators) -> _Accumulators:
        total_gradients, total_sums, total_signals = totals
        micro_batch = StaticBatch(*(field[index] for field in tokens))
        gradients, (sums, attention_signals) = jax.grad(compute_objective, has_aux=True)(trainable_weights, micro_batch)
        total_gradients = constrain_sharding(
            jax.tree.map(jnp.add, total_gradients, gradients), config.parallel.zero >= 2
        )
        max_logits = jnp.maximum(total_signals, attention_signals)[:, 0]
        entropy_sums = (total_signals + attention_signals)[:, 1]
        return total_gradients, total_sums + sums, jnp.stack([max_logits, entropy_sums], 1)

    initial_signals = jnp.tile(jnp.array([-jnp.inf, 0]), (len(forward.model.layers), 1))
    initial_totals = {key: jnp.zeros(x.shape) for key, x in trainable_weights.items()}, jnp.zeros(3), initial_signals
    if len(tokens.input_ids) == 1:
        gradients, sums, attention_signals = accumulate_micro_batch(0, initial_totals)
    else:
        gradients, sums, attention_signals = lax.fori_loop(
            0, scalars.micro_batches, accumulate_micro_batch, initial_totals
        )
    return constrain_sharding(gradients, True), sums, attention_signals


def run_train_step(
    forward: XlaForward,
    update: XlaUpdate,
    arrays: dict[str, ArraysByKey],
    rotary_table: Array,
    tokens: StaticBatch,
    scalars: StepScalars,
) -> tuple[dict[str, ArraysByKey], StepOutput]:
    arrays = {kind: arrays[kind] for kind in forward.state.arrays}  # restore the key order, which JAX sorts
    gradients, sums, attention_signals = compute_gradients(forward, arrays["param"], rotary_table, tokens, scalars)
    gradient_squares = _compute_squared_norms(gradients, arrays["param"])
    loss, log_z, _ = sums / scalars.label_count
    grad_norm = jnp.sqrt(gradient_squares.sum())
    should_update = (jnp.stack([loss, grad_norm]) < scalars.spike_thresholds).all()  # false for NaN and infinity
    updated_arrays = update(arrays, gradients, grad_norm, scalars.coefficients)
    new_arrays = {}
    for kind, previous in arrays.items():
        selected = {key: jnp.where(should_update, x, previous[key]) for key, x in updated_arrays[kind].items()}
        new_arrays[kind] = previous | selected
    attention_signals = attention_signals.at[:, 1].divide(tokens.is_token.sum())
    squared_norms = None
    if forward.config.monitor.enabled:
        weights = new_arrays["param"]
        deltas = {key: weights[key] - arrays["param"][key] for key in gradients}
        squared_norms = jnp.stack(
            [_compute_squared_norms(weights, weights), gradient_squares, _compute_squared_norms(deltas, weights)]
        )
    return new_arrays, StepOutput(loss, log_z, grad_norm, should_update, attention_signals, squared_norms)


def _compute_squared_norms(arrays: ArraysByKey, weights: ArraysByKey) -> Array:
    """Return one squared norm for each spec of `weights`. It is 0 for the stacks that `arrays` lacks."""
    stacks = (arrays.get(key, jnp.zeros(len(weights[key]))) for key in sorted(weights))
    return jnp.concatenate([jnp.square(x).sum(range(1, x.ndim)) for x in stacks])
