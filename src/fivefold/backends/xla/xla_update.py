"""The optimizer step as a JAX function, built by lowering the update rule's PyTorch kernels."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fivefold.backends.xla.layer_stacks import StackKey
from fivefold.backends.xla.lowering import lower_to_jax
from fivefold.backends.xla.xla_state import ArraysByKey, XlaState
from fivefold.optim.lamb import Lamb, apply_lamb, compute_lamb_norms, compute_trust_ratios
from fivefold.optim.update_rule import FusedUpdateRule


@cache
def _lower_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return a pure function that maps `kernel` over a stack, and returns (result, arguments after mutation)."""
    return jax.jit(jax.vmap(lower_to_jax(lambda *args: (inspect.unwrap(kernel)(*args), args))))


_compute_lamb_norms = _lower_kernel(compute_lamb_norms)
_apply_lamb = _lower_kernel(apply_lamb)


class XlaUpdate:
    def __init__(self, state: XlaState) -> None:
        self.optimizer = state.optimizer
        self.groups_by_key = {
            key: self.optimizer.get_group(spec) for key, spec in state.specs.items() if not spec.is_frozen
        }
        self.groups = sorted(set(self.groups_by_key.values()))

    def get_coefficients(self, lr: float) -> np.ndarray:
        """Return the next update's coefficients by group. As program inputs, they cause no recompilation."""
        update_count = self.optimizer.update_count + 1
        return np.array(
            [[*self.optimizer.get_coefficients(lr, group, update_count)] for group in self.groups], np.float32
        )

    def __call__(
        self, arrays: dict[str, ArraysByKey], gradients: ArraysByKey, grad_norm: Array, coefficients: Array
    ) -> dict[str, ArraysByKey]:
        """Return the updated parameters and moments of the trainable stacks."""
        config = self.optimizer.config
        updated: dict[StackKey, tuple[Array, ...]] = {}
        clip_factor = jnp.minimum(1.0, config.clip_norm / (grad_norm + 1e-6)) if config.clip_norm else 1.0
        coefficients_by_group = dict(zip(self.groups, jnp.insert(coefficients, 0, clip_factor, 1), strict=True))
        kernel_coefficients = {
            key: jnp.tile(coefficients_by_group[self.groups_by_key[key]], (len(x), 1)) for key, x in gradients.items()
        }
        squared_norms: dict[str, Array] = {}
        rule = self.optimizer.rule
        for key, gradient in gradients.items():
            master, *moments = (arrays_by_key[key] for arrays_by_key in arrays.values())
            if isinstance(rule, Lamb):
                partial_norms, (_, _, *moments, _) = _compute_lamb_norms(
                    master, gradient, *moments, kernel_coefficients[key]
                )
                # The trust ratio uses the norms of the full named tensor, which may span several stacks.
                tensor_name = key[0]
                squared_norms[tensor_name] = squared_norms.get(tensor_name, 0) + partial_norms
            else:
                assert isinstance(rule, FusedUpdateRule), "check_xla_supported rejects other rules"
                kernel = _lower_kernel(rule.kernel)
                _, (master, _, _, *moments, _) = kernel(
                    master, None, gradient, *moments or (None,), kernel_coefficients[key]
                )
            updated[key] = master, *moments
        compute_ratios = lower_to_jax(
            partial(compute_trust_ratios, min_ratio=config.trust_min, max_ratio=config.trust_max)
        )
        if squared_norms:
            for key, (master, *moments) in updated.items():
                trust_ratios = compute_ratios(squared_norms[key[0]])
                _, (master, *_) = _apply_lamb(master, None, *moments, kernel_coefficients[key], trust_ratios)
                updated[key] = master, *moments
        return {kind: {key: values[index] for key, values in updated.items()} for index, kind in enumerate(arrays)}
