"""Collectives along a mesh axis, and their differentiable forms. Tensors are split and concatenated on dimension 0.

On CPU, every collective except all-reduce is built from point-to-point operations, because gloo implements
reduce-scatter as a full all-reduce, and its all-gather copies the data twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fivefold.distributed.graph_segments import start_collective
from fivefold.distributed.mesh import MeshAxis

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class AsyncCollective:
    """Handle of an in-flight collective. `finish` returns the result after `works` have completed."""

    axis: MeshAxis
    works: Sequence[Any]
    finish: Callable[[], Tensor]

    def wait(self) -> Tensor:
        with self.axis.wait_context:
            for work in self.works:
                work.wait()
        self.works = ()
        return self.finish()


def uses_point_to_point(x: Tensor) -> bool:
    return x.is_cpu


def start_send_recv(axis: MeshAxis, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> list[Any]:
    """Start `sends` and `receives`, keyed by peer index on `axis`. Messages between two ranks stay in order."""
    messages = [
        (operation, peer, tensor)
        for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
        for peer, tensor in tensors.items()
        if peer != axis.index and tensor.numel()
    ]
    routes = [(operation, peer) for operation, peer, _ in messages]

    def start(*tensors: Tensor) -> list[Any]:
        operations = [
            dist.P2POp(operation, tensor, group=axis.group, group_peer=peer)
            for (operation, peer), tensor in zip(routes, tensors, strict=True)
        ]
        return dist.batch_isend_irecv(operations)

    return start_collective(start, [tensor for _, _, tensor in messages], axis.wait_context) if messages else []


def _start_async(collective: Callable[..., Any], axis: MeshAxis, *tensors: Tensor, **options: Any) -> list[Any]:
    def start(*arguments: Tensor) -> list[Any]:
        return [collective(*arguments, group=axis.group, async_op=True, **options)]

    return start_collective(start, tensors, axis.wait_context)


def start_all_reduce(x: Tensor, axis: MeshAxis, op: Any = dist.ReduceOp.SUM) -> AsyncCollective:
    """Start reducing `x` in place."""
    works = _start_async(dist.all_reduce, axis, x, op=op) if axis.size > 1 else []
    return AsyncCollective(axis, works, lambda: x)


def start_all_gather(full_tensor: Tensor, local_shard: Tensor, axis: MeshAxis) -> AsyncCollective:
    """Start gathering every rank's `local_shard` into `full_tensor`. `local_shard` may be a view of `full_tensor`."""
    shards = full_tensor.chunk(axis.size)
    if uses_point_to_point(full_tensor) or axis.size == 1 or local_shard.device != full_tensor.device:
        local_shard = shards[axis.index].copy_(local_shard, non_blocking=True)
    if uses_point_to_point(full_tensor) or axis.size == 1:
        works = start_send_recv(axis, dict.fromkeys(range(axis.size), local_shard), dict(enumerate(shards)))
        return AsyncCollective(axis, works, lambda: full_tensor)
    return AsyncCollective(axis, _start_async(_all_gather, axis, full_tensor, local_shard), lambda: full_tensor)


def start_reduce_scatter(full_tensor: Tensor, out: Tensor, axis: MeshAxis) -> AsyncCollective:
    """Start reducing this rank's shard of `full_tensor` into `out`, which may be a view of that shard."""
    shards = full_tensor.chunk(axis.size)
    if axis.size == 1:
        return AsyncCollective(axis, [], lambda: out.copy_(full_tensor))
    if not uses_point_to_point(full_tensor):
        return AsyncCollective(axis, _start_async(_reduce_scatter, axis, out, full_tensor), lambda: out)
    receive_buffers = {peer: torch.empty_like(out) for peer in range(axis.size) if peer != axis.index}

    def finish() -> Tensor:
        total = shards[axis.index]
        for buffer in receive_buffers.values():
            total = torch.add(total, buffer, out=out)
        return out

    return AsyncCollective(axis, start_send_recv(axis, dict(enumerate(shards)), receive_buffers), finish)


def all_to_all(x: Tensor, axis: MeshAxis, send_sizes: list[int], receive_sizes: list[int]) -> Tensor:
    """Send chunk i of `x` (`send_sizes[i]` rows) to rank i, and receive `receive_sizes[i]` rows from it."""
    x = x.contiguous()
    out = x.new_empty(sum(receive_sizes), *x.shape[1:])
    if not uses_point_to_point(x):
        works = _start_async(
            dist.all_to_all_single, axis, out, x, output_split_sizes=receive_sizes, input_split_sizes=send_sizes
        )
        return AsyncCollective(axis, works, lambda: out).wait()
    sends = dict(enumerate(x.split(send_sizes)))
    receives = dict(enumerate(out.split(receive_sizes)))
    works = start_send_recv(axis, sends, receives)
    receives[axis.index].copy_(sends[axis.index])
    return AsyncCollective(axis, works, lambda: out).wait()


def all_gather_tensor(x: Tensor, axis: MeshAxis) -> Tensor:
    return start_all_gather(x.new_empty(len(x) * axis.size, *x.shape[1:]), x.contiguous(), axis).wait()


def reduce_scatter_sum(x: Tensor, axis: MeshAxis) -> Tensor:
    return start_reduce_scatter(x.contiguous(), x.new_empty(len(x) // axis.size, *x.shape[1:]), axis).wait()


def all_reduce_sum(x: Tensor, axis: MeshAxis) -> Tensor:
    return start_all_reduce(x.clone(memory_format=torch.contiguous_format), axis).wait()


def apply_with_adjoint(x: Tensor, operation: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    return _AdjointFunction.apply(x, operation, adjoint)


def all_to_all_differentiable(x: Tensor, axis: MeshAxis, send_sizes: list[int], receive_sizes: list[int]) -> Tensor:
    return apply_with_adjoint(
        x,
        lambda y: all_to_all(y, axis, send_sizes, receive_sizes),
        lambda dy: all_to_all(dy, axis, receive_sizes, send_sizes),
    )


class _AdjointFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operation: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.adjoint = adjoint
        return operation(x.detach())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(dy), None, None
