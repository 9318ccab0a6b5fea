"""Activation checkpointing for an arbitrary module: its blocks recompute their activations in the backward pass."""

import functools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fivefold.distributed.module_sharding.sharding_units import find_repeated_blocks

_aten = torch.ops.aten
_MATMUL_OPERATORS = [_aten.mm.default, _aten.addmm.default, _aten.convolution.default]


def apply_activation_checkpointing(
    module: nn.Module, mode: str, excluded_modules: frozenset[nn.Module] = frozenset()
) -> None:
    """Mode `selective` saves the outputs of linear layers and convolutions.

    `excluded_modules` are skipped, because they implement recomputation themselves.
    """
    if mode == "none":
        return
    for block in find_repeated_blocks(module):
        if block not in excluded_modules:
            checkpointed_forward = _wrap_with_checkpoint(type(block).forward, vars(block).get("forward"), mode)
            block.forward = MethodType(checkpointed_forward, block)


def _wrap_with_checkpoint(function: Any, instance_forward: Any, mode: str) -> Any:
    @functools.wraps(function)
    def forward(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        original_forward = instance_forward or MethodType(function, block)
        if not (block.training and torch.is_grad_enabled()):
            return original_forward(*arguments, **keywords)
        # A transformers cache would be extended twice.
        keywords |= {key: None for key in ("past_key_values", "layer_past", "cache_params") if key in keywords}
        context_factory = functools.partial(_make_checkpoint_contexts, block, mode)
        return checkpoint(
            functools.partial(original_forward, **keywords), *arguments, use_reentrant=False, context_fn=context_factory
        )

    return forward


def _make_checkpoint_contexts(
    block: nn.Module, mode: str
) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    if mode != "selective":
        return nullcontext(), _RecomputeContext(block, nullcontext())
    cached_outputs: deque[torch.Tensor] = deque()
    return _MatmulCacheMode(cached_outputs, is_recompute=False), _RecomputeContext(
        block, _MatmulCacheMode(cached_outputs, is_recompute=True)
    )


class _MatmulCacheMode(TorchDispatchMode):
    """Caches copies of matmul outputs. PyTorch's selective policy fails if an in-place activation changes one."""

    def __init__(self, cached_outputs: deque[torch.Tensor], is_recompute: bool) -> None:
        super().__init__()
        self._cached_outputs = cached_outputs
        self._is_recompute = is_recompute

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _MATMUL_OPERATORS and self._is_recompute and self._cached_outputs:
            return self._cached_outputs.popleft()
        result = function(*arguments, **(keywords or {}))
        if function in _MATMUL_OPERATORS and not self._is_recompute:
            self._cached_outputs.append(result.clone())
        return result


class _RecomputeContext:
    """Restores the block's buffers after recomputation, so that running statistics count each batch once.

    The context is reusable: it is entered once per backward pass.
    """

    def __init__(self, block: nn.Module, inner_context: AbstractContextManager[Any]) -> None:
        self._block = block
        self._inner_context = inner_context

    @contextmanager
    def _preserve_buffers(self) -> Iterator[None]:
        snapshots = [(buffer.data, buffer.detach().clone()) for buffer in self._block.buffers()]
        try:
            with self._inner_context:
                yield
        finally:
            for data, snapshot in snapshots:
                data.copy_(snapshot)

    def __enter__(self) -> None:
        self._active_context = self._preserve_buffers()
        self._active_context.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._active_context.__exit__(*error)
