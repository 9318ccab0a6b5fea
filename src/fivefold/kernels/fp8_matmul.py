"""A linear layer's matmuls in fp8: e4m3, and e5m2 for gradients, with one scale for each tensor."""

import copy
from typing import Any

import torch
from torch import Tensor

from fivefold.kernels import grouped_matmul
from fivefold.kernels.fp8_scaling import FP8_FORMATS, Fp8Scaling, OperandRole, ScalingMode, get_scale
from fivefold.kernels.fp8_tensor import ALIGNMENT, AMAX, Fp8Target, Fp8Tensor, Operand, make_slot
from fivefold.kernels.matmul import accumulate_into, matmul
from fivefold.kernels.matmul_backend import MatmulBackend
from fivefold.kernels.quantize import quantize


class Fp8MatmulBackend(MatmulBackend):
    """For matrix `index` of `scaling`. The head computes the unaligned remainder of its vocabulary in 16 bits."""

    def __init__(self, scaling: Fp8Scaling, index: int, is_head: bool = False) -> None:
        self.is_head = is_head
        self.scaling = scaling
        self.index = index
        self._slots = scaling.slots[index].unbind()
        self._group_ends: Tensor | None = None

    def supports_weight(self, weight: Tensor) -> bool:
        return all(size % ALIGNMENT == 0 for size in weight.shape[self.is_head :])

    @property
    def is_active(self) -> bool:
        return self.scaling.mode is not ScalingMode.OFF

    def with_groups(self, group_ends: Tensor) -> MatmulBackend:
        grouped = copy.copy(self)
        grouped._group_ends = group_ends
        return grouped

    def get_input_target(self, for_weight_product: bool, for_weight_gradient: bool) -> Fp8Target | None:
        return self._get_delayed_target(OperandRole.INPUT, for_weight_product, for_weight_gradient)

    def get_gradient_target(self, for_weight_product: bool, for_weight_gradient: bool) -> Fp8Target | None:
        return self._get_delayed_target(OperandRole.GRADIENT, for_weight_product, for_weight_gradient)

    def cast_input(self, x: Operand, for_weight_product: bool, for_weight_gradient: bool) -> Fp8Tensor:
        return self._cast(x, OperandRole.INPUT, for_weight_product, for_weight_gradient)

    def cast_gradient(self, dy: Operand, for_weight_product: bool, for_weight_gradient: bool) -> Fp8Tensor:
        return self._cast(dy, OperandRole.GRADIENT, for_weight_product, for_weight_gradient)

    def compute_output(self, x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        values: Any = self.cast_input(x, True, False)
        matrix: Any = self._cast_weight(weight, transposed=False)
        scales = (values.inverse_scale, matrix.inverse_scale)
        if self._group_ends is None:
            return _multiply(values.row_major, matrix.row_major.T, scales, weight.dtype, bias, fast_accumulation=True)
        return self._multiply_groups(values.row_major, self._split_groups(matrix.row_major).mT, scales, weight.dtype)

    def compute_input_gradient(self, dy: Operand, weight: Tensor) -> Tensor:
        gradient: Any = self.cast_gradient(dy, True, False)
        matrix: Any = self._cast_weight(weight, transposed=True)
        scales = (gradient.inverse_scale, matrix.inverse_scale)
        if self._group_ends is None:
            return _multiply(gradient.row_major, matrix.transposed.T, scales, weight.dtype)
        return self._multiply_groups(gradient.row_major, self._split_groups(matrix.transposed.T), scales, weight.dtype)

    def add_weight_gradient(self, grad_buffer: Tensor, dy: Operand, x: Operand, overwrite: bool) -> None:
        gradient: Any = self.cast_gradient(dy, False, True)
        values: Any = self.cast_input(x, False, True)
        scales = (gradient.inverse_scale, values.inverse_scale)
        if self._group_ends is not None:
            operands = (values.transposed.T, gradient.transposed.T, self._group_ends, scales[0] * scales[1])
            grouped_matmul.accumulate_weight_gradients(*operands, self._split_groups(grad_buffer), overwrite)
        elif overwrite:
            _multiply(gradient.transposed, values.transposed.T, scales, grad_buffer.dtype, out=grad_buffer)
        else:  # the kernel cannot add to its output
            accumulate_into(
                grad_buffer, _multiply(gradient.transposed, values.transposed.T, scales, torch.bfloat16), False
            )

    def _split_groups(self, matrix: Tensor) -> Tensor:
        assert self._group_ends is not None
        return matrix.unflatten(0, (len(self._group_ends), -1))

    def _multiply_groups(self, x: Tensor, matrices: Tensor, scales: tuple[Tensor, Tensor], dtype: Any) -> Tensor:
        assert self._group_ends is not None
        return grouped_matmul.multiply_groups(x, matrices, self._group_ends, scales[0] * scales[1], dtype)

    def _get_delayed_target(self, role: OperandRole, row_major: bool, transposed: bool) -> Fp8Target | None:
        if self.scaling.mode is not ScalingMode.DELAYED:
            return None
        return Fp8Target(self._slots[role], FP8_FORMATS[role].dtype, row_major, transposed)

    def _cast(self, x: Operand, role: OperandRole, row_major: bool, transposed: bool) -> Fp8Tensor:
        if isinstance(x, Fp8Tensor):
            return x
        target = self._get_delayed_target(role, row_major, transposed)
        if target is None:
            amax = torch.linalg.vector_norm(x.detach(), torch.inf).float()
            self._slots[role][AMAX] = torch.maximum(self._slots[role][AMAX], amax)
            dtype = FP8_FORMATS[role].dtype
            target = Fp8Target(make_slot(get_scale(amax, torch.finfo(dtype).max)), dtype, row_major, transposed)
        return quantize(x, target)

    def _cast_weight(self, weight: Tensor, transposed: bool) -> Fp8Tensor:
        if not self.scaling.caches_weights:
            return self._cast(weight, OperandRole.WEIGHT, not transposed, transposed)
        cache = self.scaling.weight_cache
        if self.index not in cache:
            # The head's logits stay in bf16, so it asks for the transposed layout first, and needs no other.
            cache[self.index] = self._cast(weight, OperandRole.WEIGHT, not transposed, True)
        return cache[self.index]


def _multiply(
    a: Tensor,
    b: Tensor,
    inverse_scales: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A CPU emulates the matmul in fp32."""
    if a.is_cuda:
        return torch._scaled_mm(a, b, *inverse_scales, bias, None, dtype, fast_accumulation, out=out)
    product = matmul(a.float() * inverse_scales[0], b.float() * inverse_scales[1])
    if bias is not None:
        product += bias
    return product.to(dtype) if out is None else out.copy_(product)
