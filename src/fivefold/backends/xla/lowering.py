"""Converts a PyTorch function to a JAX function, by running it on tensor wrappers of JAX arrays.

Only forward passes are lowered, and JAX differentiates the result. The function must therefore have no custom
backward, and may modify a tensor in place only if it has no views.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fivefold.backends.xla.operators import MATMUL_OPERATORS, OPERATORS

_TORCH_TYPES = {jnp.dtype(name): getattr(torch, name) for name in ("bool", "int32", "bfloat16", "float32")}
_JAX_TYPES = {torch_dtype: jax_dtype for jax_dtype, torch_dtype in _TORCH_TYPES.items()} | {torch.int64: jnp.int32}


class Traced(Tensor):
    """A tensor with a shape and a dtype but no storage, which wraps a JAX array."""

    array: jax.Array
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, array: jax.Array) -> "Traced":
        tensor = Tensor._make_wrapper_subclass(cls, array.shape, dtype=_TORCH_TYPES[array.dtype])
        tensor.array = array
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("a traced tensor has outlived its lowered function")


def _to_torch(tree: Any) -> Any:
    return jax.tree.map(lambda x: Traced(x) if isinstance(x, jax.Array) else x, tree)


def _to_jax(tree: Any) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.array if isinstance(x, Traced) else jnp.asarray(x.numpy())
        return _JAX_TYPES[x] if isinstance(x, torch.dtype) else x

    return jax.tree.map(convert, tree)


class _LoweringMode(TorchDispatchMode):
    def __init__(self, matmul_dtype: Any) -> None:
        super().__init__()
        self.matmul_dtype = matmul_dtype

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        kwargs = kwargs or {}
        is_in_place = name.endswith("_") and name[:-1] in OPERATORS
        if name in MATMUL_OPERATORS:
            return _to_torch(MATMUL_OPERATORS[name](self.matmul_dtype, *_to_jax(args)))
        if name in OPERATORS:
            return _to_torch(OPERATORS[name](*_to_jax(args), **_to_jax(kwargs)))
        if is_in_place:
            target = args[0]
            array = OPERATORS[name[:-1]](*_to_jax(args), **_to_jax(kwargs))
            target.array = jnp.broadcast_to(array, target.shape).astype(target.array.dtype)
            return target
        with self:
            result = operator.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(f"{operator} has no lowering to XLA")
        return result


def lower_to_jax(function: Callable[..., Any], matmul_dtype: Any = jnp.float32) -> Callable[..., Any]:
    """As under autocast, matmul operands and results have `matmul_dtype`."""

    def lowered_function(*args: Any) -> Any:
        # Inference mode dispatches `matmul` undecomposed. As `bmm`, it would merge the axes that dp and tp shard.
        with torch.inference_mode(), _LoweringMode(matmul_dtype):
            result = function(*_to_torch(args))
        return _to_jax(result)

    return lowered_function


def lift_to_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """The inverse of `lower_to_jax`: wrap a JAX function so that a lowered function can call it."""
    return lambda *args: _to_torch(function(*_to_jax(args)))
