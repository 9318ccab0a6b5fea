"""A linear layer's matmuls in int8, on CPUs with VNNI or AMX.

Each operand is quantized again for each matmul, with one scale for every vector along the reduction dimension. So an
outlier token or channel reduces only its own precision. Accumulation is exact, in int32.
"""

import torch
from torch import Tensor

from fivefold.kernels.compilation import fuse_kernel
from fivefold.kernels.matmul_backend import MatmulBackend

_MAX_REDUCTION_LENGTH = 2**17  # terms of 127 x 127 that int32 holds


def is_int8_supported() -> bool:
    """Without these instructions oneDNN's sums saturate in 16 bits."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported())


class Int8MatmulBackend(MatmulBackend):
    def supports_weight(self, weight: Tensor) -> bool:
        return max(weight.shape) <= _MAX_REDUCTION_LENGTH

    def compute_output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, scales = _quantize_rows(x, None)
        weight_scales = _compute_row_scales(weight)
        y = _multiply(rows, _quantize_transposed(weight, weight_scales), weight_scales, x.dtype)
        _rescale(y, scales, bias)
        return y

    def compute_input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        # The weight's scales lie along the reduction here. Folding them into dy avoids a column-wise pass.
        matrix, weight_scales = _quantize_rows(weight, None)
        rows, scales = _quantize_rows(dy, weight_scales.view(-1))
        dx = _multiply(rows, matrix, scales.new_ones(weight.shape[1]), dy.dtype)
        _rescale(dx, scales, None)
        return dx

    def add_weight_gradient(self, grad_buffer: Tensor, dy: Tensor, x: Tensor, overwrite: bool) -> None:
        for dy_chunk, x_chunk in zip(dy.split(_MAX_REDUCTION_LENGTH), x.split(_MAX_REDUCTION_LENGTH), strict=True):
            dy_scales = _compute_column_scales(dy_chunk)
            x_scales = _compute_column_scales(x_chunk)
            term = _multiply(
                _quantize_transposed(dy_chunk, dy_scales), _quantize(x_chunk, x_scales), x_scales, dy.dtype
            )
            _add_scaled(grad_buffer, term, dy_scales.view(-1, 1), overwrite)
            overwrite = False


def _multiply(a: Tensor, b: Tensor, column_scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`torch._int_mm` is no faster than bf16 on AMX. Packing `b` beforehand would take longer than the matmul."""
    zeros = torch.zeros(b.shape[1], dtype=torch.int32)
    operands = a, 1.0, 0, b.to_mkldnn(), column_scales.view(-1), zeros, None
    return torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, dtype, "none", [], "")


def _get_scale(amax: Tensor) -> Tensor:
    """A non-finite `amax` gives a non-finite scale, which propagates to the result."""
    return (amax.float() / 127).clamp(min=1e-30)


def _round_to_int8(x: Tensor, scales: Tensor) -> Tensor:
    return (x.float() * scales.reciprocal()).round().to(torch.int8)


@fuse_kernel
def _quantize_rows(x: Tensor, column_multipliers: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.float() if column_multipliers is None else x * column_multipliers
    scales = _get_scale(x.abs().amax(1, keepdim=True))
    return _round_to_int8(x, scales), scales


@fuse_kernel
def _compute_row_scales(x: Tensor) -> Tensor:
    return _get_scale(x.float().abs().amax(1, keepdim=True))


@fuse_kernel
def _compute_block_amax(blocks: Tensor) -> Tensor:
    return blocks.float().abs().amax(1)


def _compute_column_scales(x: Tensor) -> Tensor:
    """Reduces in two stages, because a compiled loop iterates over columns and only a few rows fit in cache."""
    block_size = 16 if len(x) % 16 == 0 else len(x)
    block_amax = _compute_block_amax(x.unflatten(0, (-1, block_size)))
    return _get_scale(block_amax.amax(0, keepdim=True))


@fuse_kernel
def _quantize(x: Tensor, scales: Tensor) -> Tensor:
    return _round_to_int8(x, scales)


@fuse_kernel
def _quantize_transposed(x: Tensor, scales: Tensor) -> Tensor:
    return _round_to_int8(x.T, scales.T).contiguous()


@fuse_kernel
def _rescale(y: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    y.copy_(y * scales if bias is None else y * scales + bias)


@fuse_kernel
def _add_scaled(grad_buffer: Tensor, term: Tensor, scales: Tensor, overwrite: bool) -> None:
    grad_buffer.copy_(term * scales if overwrite else grad_buffer + term * scales)
