"""The fused head and cross-entropy as an autograd function."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fivefold.data import IGNORE_INDEX
from fivefold.kernels.gradient_sinks import GradientAccumulator, accumulate_weight_grad
from fivefold.kernels.head_loss import compute_head_loss


def compute_loss_sum(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Return the summed loss.

    The forward pass computes the gradients with a weight of 1 per token, which is within fp16's range. The backward
    pass scales them in fp32.
    """
    return _FusedLoss.apply(x.float(), weight, bias, targets, x.dtype, torch.is_grad_enabled())


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype, needs_grad: bool
    ) -> Tensor:
        cast_weight = weight.detach().to(dtype).requires_grad_(weight.requires_grad)
        cast_bias = None if bias is None else bias.detach().to(dtype).requires_grad_(bias.requires_grad)
        weight_accumulator = GradientAccumulator(cast_weight)
        bias_accumulator = None if cast_bias is None else GradientAccumulator(cast_bias)
        is_labeled = targets != IGNORE_INDEX
        with torch.autocast(x.device.type, enabled=False):
            row_weights = is_labeled.float() if needs_grad else None
            result = compute_head_loss(x.to(dtype), cast_weight, targets, row_weights, bias=cast_bias)
        weight_grad = weight_accumulator.pop_gradient()
        bias_grad = None if bias_accumulator is None else bias_accumulator.pop_gradient()
        ctx.weight = weight
        ctx.gradients = [result.input_grad, weight_grad, bias_grad]
        return torch.where(is_labeled, result.losses, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        if gradients is None:
            raise RuntimeError("the fused loss can be differentiated only once")
        if hasattr(ctx.weight, "gradient_sink") and gradients[1] is not None:
            gradients[1] = accumulate_weight_grad(ctx.weight, partial(_write_scaled, gradients[1], scale))
        scaled_gradients = [None if gradient is None else gradient.float().mul_(scale) for gradient in gradients]
        return *scaled_gradients, None, None, None


def _write_scaled(gradient: Tensor, scale: Tensor, accumulator: Tensor, overwrite: bool) -> None:
    if overwrite:
        torch.mul(gradient, scale, out=accumulator)
    else:
        accumulator.addcmul_(gradient, scale)
