"""JAX implementations, with ATen signatures, of the non-decomposable operators that the model and optimizers use."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def _matmul(dtype: Any, a: Array, b: Array) -> Array:
    # A TPU would round fp32 operands to bf16.
    return jnp.matmul(a.astype(dtype), b.astype(dtype), precision="highest" if dtype == jnp.float32 else None)


def _linear(dtype: Any, x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = _matmul(dtype, x, weight.T)
    return y if bias is None else (y + bias).astype(dtype)


def _embedding(table: Array, ids: Array, padding_index: int = -1, *_: Any) -> Array:
    rows = table.astype(jnp.float32)[ids]  # so that a frequent token's gradient is not summed in bf16
    return rows if padding_index < 0 else jnp.where(ids[..., None] == padding_index, lax.stop_gradient(rows), rows)


def _rms_norm(x: Array, shape: list[int], weight: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.square(x).mean(range(-len(shape), 0), keepdims=True) + eps) * weight


def _layer_norm(x: Array, shape: list[int], weight: Array, bias: Array, eps: float = 1e-5, *_: Any) -> Array:
    x = x.astype(jnp.float32)
    return _rms_norm(x - x.mean(range(-len(shape), 0), keepdims=True), shape, weight, eps) + bias


def _wrap_in_fp32(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compute in fp32 and cast back to the input dtype, as PyTorch's kernels do."""
    return lambda x, *args, **kwargs: function(x.astype(jnp.float32), *args, **kwargs).astype(x.dtype)


def _wrap_reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=(), keepdim=False: function(x, tuple(dim) or None, keepdims=keepdim)


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def _arange(*bounds: int, dtype: Any = None, **_: Any) -> Array:
    start, stop = (0, *bounds)[-2:]
    return lax.iota(dtype or jnp.int32, stop - start) + start  # jnp.arange would make a constant


MATMUL_OPERATORS: dict[str, Callable[..., Array]] = {"matmul": _matmul, "linear": _linear}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(jnp, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")},
    **{name: getattr(jnp, name) for name in ("sqrt", "square", "where", "reshape", "cumsum", "stack")},
    "div": operator.truediv,
    "__rshift__": operator.rshift,
    "clamp": jnp.clip,
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "sum": _wrap_reduction(jnp.sum),
    "mean": _wrap_in_fp32(_wrap_reduction(jnp.mean)),
    "rsqrt": _wrap_in_fp32(lax.rsqrt),
    "amax": _wrap_reduction(jnp.max),
    "logsumexp": _wrap_reduction(jax.nn.logsumexp),
    "relu": jax.nn.relu,
    "silu": _wrap_in_fp32(jax.nn.silu),
    "gelu": _wrap_in_fp32(lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh")),
    "softmax": _wrap_in_fp32(jax.nn.softmax),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "embedding": _embedding,
    "arange": _arange,
    "alias": lambda x: x,
    "detach": lax.stop_gradient,
    "copy": lambda _, source: source,
    "_to_copy": lambda x, dtype=None, **_: x.astype(dtype or x.dtype),
    "view": jnp.reshape,
    "unsqueeze": jnp.expand_dims,
    "transpose": jnp.swapaxes,
    "cat": jnp.concatenate,
    "repeat_interleave": jnp.repeat,
    "slice": _slice,
    "select": lambda x, dim, index: lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "unbind": lambda x, dim=0: list(jnp.unstack(x, axis=dim)),
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
}
