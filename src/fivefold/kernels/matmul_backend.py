"""The three matmuls of a linear layer. A weight may have its own backend, such as int8 or fp8."""

from typing import Any

from torch import Tensor

from fivefold.kernels import grouped_matmul
from fivefold.kernels.fp8_tensor import Fp8Target, Operand
from fivefold.kernels.matmul import accumulate_matmul, matmul


class MatmulBackend:
    """Matmuls in the operands' dtype. `weight` is [out, in], and `x` [rows, in].

    An operand is a tensor, or a result of this object's `cast_input` or `cast_gradient`. A cast is used by the
    matmul with the weight (`for_weight_product`), the weight's gradient (`for_weight_gradient`), or both.
    """

    def supports_weight(self, weight: Tensor) -> bool:
        return True

    @property
    def is_active(self) -> bool:
        """While false, `get_matmul_backend` returns the default backend."""
        return True

    def compute_output(self, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor:
        return matmul(x, weight.T, bias)

    def compute_input_gradient(self, dy: Any, weight: Tensor) -> Tensor:
        return matmul(dy, weight)

    def add_weight_gradient(self, grad_buffer: Tensor, dy: Any, x: Any, overwrite: bool) -> None:
        accumulate_matmul(grad_buffer, dy.T, x, overwrite)

    def cast_input(self, x: Operand, for_weight_product: bool, for_weight_gradient: bool) -> Operand:
        return x

    def cast_gradient(self, dy: Operand, for_weight_product: bool, for_weight_gradient: bool) -> Operand:
        return dy

    def get_input_target(self, for_weight_product: bool, for_weight_gradient: bool) -> Fp8Target | None:
        """Lets the kernel that produces `x` do the cast. None asks it for a plain tensor."""
        return None

    def get_gradient_target(self, for_weight_product: bool, for_weight_gradient: bool) -> Fp8Target | None:
        return None

    def with_groups(self, group_ends: Tensor) -> "MatmulBackend":
        """For a weight [groups * out, in], whose i-th matrix multiplies the rows before `group_ends[i]`."""
        return GroupedMatmulBackend(group_ends)


class GroupedMatmulBackend(MatmulBackend):
    def __init__(self, group_ends: Tensor) -> None:
        self.group_ends = group_ends

    def _split_groups(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(0, (len(self.group_ends), -1))

    def compute_output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return grouped_matmul.multiply_groups(x, self._split_groups(weight).mT, self.group_ends, None, x.dtype)

    def compute_input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        return grouped_matmul.multiply_groups(dy, self._split_groups(weight), self.group_ends, None, dy.dtype)

    def add_weight_gradient(self, grad_buffer: Tensor, dy: Tensor, x: Tensor, overwrite: bool) -> None:
        grouped_matmul.accumulate_weight_gradients(
            x, dy, self.group_ends, None, self._split_groups(grad_buffer), overwrite
        )


_DEFAULT_BACKEND = MatmulBackend()


def set_matmul_backend(weight: Tensor, backend: MatmulBackend) -> None:
    weight.matmul_backend = backend if backend.supports_weight(weight) else _DEFAULT_BACKEND  # type: ignore[attr-defined]


def get_matmul_backend(weight: Tensor, group_ends: Tensor | None = None) -> MatmulBackend:
    backend = getattr(weight, "matmul_backend", _DEFAULT_BACKEND)
    if not backend.is_active:
        backend = _DEFAULT_BACKEND
    return backend if group_ends is None else backend.with_groups(group_ends)
