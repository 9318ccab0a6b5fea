"""An MLP as one autograd node, so that the activation's kernels can write the adjacent matmuls' operands directly."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels.activation import run_activation_backward, run_activation_forward
from fivefold.kernels.gradient_sinks import accumulate_row_sum_grad, get_recompute_function
from fivefold.kernels.linear import run_linear_backward, run_linear_forward
from fivefold.kernels.matmul_backend import get_matmul_backend


class MlpOptions(NamedTuple):
    activation: str
    gated: bool
    recomputes_activation: bool = False
    group_ends: Tensor | None = None
    """For a mixture's experts, as in `apply_grouped_linear`."""


def apply_mlp(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, options: MlpOptions) -> Tensor:
    """[rows, hidden_size] -> the same. If gated, `up` holds the gate's rows and then the up projection's."""
    return _Mlp.apply(x, up, up_bias, down, options, torch.is_grad_enabled())


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        options: MlpOptions,
        is_grad_enabled: bool,
    ) -> Tensor:
        up_backend = get_matmul_backend(up, options.group_ends)
        down_backend = get_matmul_backend(down, options.group_ends)
        ctx.weights = (up, up_bias, down)
        ctx.backends = (up_backend, down_backend)
        ctx.options = options
        ctx.recompute_input = get_recompute_function(x)

        saves_input = is_grad_enabled and up.requires_grad and ctx.recompute_input is None
        preactivation, saved_input = run_linear_forward(up_backend, x, up, up_bias, saves_input)
        saves_activation = is_grad_enabled and down.requires_grad and not options.recomputes_activation
        target = down_backend.get_input_target(True, saves_activation)
        activation = run_activation_forward(preactivation, options.activation, options.gated, target)
        output, saved_activation = run_linear_forward(down_backend, activation, down, None, saves_activation)
        ctx.save_for_backward(preactivation, *saved_input, *saved_activation)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        up, up_bias, down = ctx.weights
        up_backend, down_backend = ctx.backends
        name, gated, recomputes_activation, _ = ctx.options
        needs_dx, needs_d_up, needs_d_bias = ctx.needs_input_grad[:3]
        needs_d_activation = needs_dx or needs_d_up or needs_d_bias
        # Each saved tensor is freed after its last use, as it would be between separate nodes.
        preactivation, *saved = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()
        recompute_input = ctx.recompute_input
        ctx.recompute_input = None

        recompute_activation = None
        if recomputes_activation:
            target = down_backend.get_input_target(False, True)
            recompute_activation = partial(run_activation_forward, preactivation, name, gated, target)
        d_activation, d_down = run_linear_backward(
            down_backend, dy, down, (saved.pop(2), saved.pop(2)), recompute_activation, needs_d_activation
        )
        if d_activation is None:
            return None, None, None, d_down, None, None

        target = up_backend.get_gradient_target(needs_dx, needs_d_up)
        d_preactivation, bias_sums = run_activation_backward(
            d_activation, preactivation, name, gated, needs_d_bias, target
        )
        del d_activation, preactivation, recompute_activation
        dx, d_up = run_linear_backward(up_backend, d_preactivation, up, (saved[0], saved[1]), recompute_input, needs_dx)
        return dx, d_up, accumulate_row_sum_grad(up_bias, bias_sums), d_down, None, None
