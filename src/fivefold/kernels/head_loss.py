"""The output head and the cross-entropy loss, with their gradients computed in the same pass.

Rows are processed in chunks, so the full logits are never materialized, and the vocabulary in blocks that fit the
cache. A block's logits are read once and replaced by exp(logit - block maximum). Normalizing them takes one scale for
each row, which is applied to the smaller operand of each matmul instead. The target's column is excluded from the
blocks and computed in fp32, which avoids cancellation in 1 - p.

In fp8 the logits stay in 16 bits. Their gradient is cast, and both backward matmuls read it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fivefold.kernels import tile_sizes
from fivefold.kernels.compilation import fuse_kernel, fuse_kernel_on_cuda
from fivefold.kernels.exponential import compute_unnormalized_softmax, scale_rows
from fivefold.kernels.fp8_matmul import Fp8MatmulBackend
from fivefold.kernels.fp8_tensor import ALIGNMENT, Fp8Tensor, Operand
from fivefold.kernels.gradient_sinks import accumulate_weight_grad
from fivefold.kernels.matmul import accumulate_matmul, get_matmul_dtype, matmul
from fivefold.kernels.matmul_backend import get_matmul_backend
from fivefold.kernels.quantize import get_scaled_exponentials, quantize_exponentials
from fivefold.kernels.triton_dispatch import replaced_on_cuda


class VocabularyShard(NamedTuple):
    """Describes a head weight that is one rank's shard of the vocabulary."""

    vocab_start: int
    max_shard_size: int
    """The size of the largest shard, from which all ranks derive the same chunk size."""
    all_gather: Callable[[Tensor], Tensor]
    """Stacks its argument over the ranks that share the vocabulary."""


class HeadLossResult(NamedTuple):
    losses: Tensor
    """[rows], fp32, before `row_weights`."""
    log_z: Tensor
    """[rows]: the logarithm of each softmax's denominator."""
    input_grad: Tensor | None


def compute_head_loss(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    row_weights: Tensor | None,
    vocab_shard: VocabularyShard | None = None,
    z_loss: float = 0.0,
    bias: Tensor | None = None,
) -> HeadLossResult:
    """The losses of `x` [rows, hidden] under `weight` [vocab, hidden], and the gradients of sum(losses * row_weights).

    The weights' gradients go to their sinks; without `row_weights` there are none.
    With `vocab_shard`, `input_grad` is this rank's partial sum.
    The gradients, but not the losses returned, include `z_loss` x (log Z)^2 for each row.
    """
    chunk_row_count = tile_sizes.get_logit_chunk_rows(
        len(x), vocab_shard.max_shard_size if vocab_shard else len(weight), get_matmul_dtype(x).itemsize, x.is_cpu
    )
    losses, log_z = x.new_empty(2, len(x), dtype=torch.float32)
    dx = None if row_weights is None else torch.empty_like(x)
    with torch.no_grad():
        for row_start in range(0, len(x), chunk_row_count):
            rows = slice(row_start, row_start + chunk_row_count)
            chunk = _Chunk(x[rows], weight, bias, targets[rows], vocab_shard, z_loss)
            losses[rows] = chunk.lse - chunk.target_logit
            log_z[rows] = chunk.lse
            if dx is not None and row_weights is not None:
                dx[rows] = chunk.compute_input_gradient(row_weights[rows])
                accumulate_weight_grad(weight, chunk.make_weight_gradient_writer(row_weights[rows]))
                accumulate_weight_grad(bias, chunk.make_bias_gradient_writer(row_weights[rows]))
            del chunk  # or two chunks' logits would be alive at once
    return HeadLossResult(losses, log_z, dx)


@fuse_kernel
def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    exponentials, row_sum, offset = compute_unnormalized_softmax(logits.float(), logits.dtype)
    return exponentials.to(logits.dtype), row_sum, offset


def _get_probabilities(result: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    values, row_sum, offset = result
    has_logits = bool((values < 0).any())
    return values.float().softmax(1) if has_logits else values / row_sum, offset + row_sum.log()


@replaced_on_cuda("softmax.exponentiate_logits", row_arguments=(0, 1), normalize_result=_get_probabilities)
def _exponentiate_other_columns(logits: Tensor, targets: Tensor, keeps_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logits - offset), each row's sum, and the offset, without the target's column. Overwrites `logits`.

    With `keeps_logits` the first result is the logits, with -inf in that column.
    """
    columns = targets.clamp(0, logits.shape[1] - 1)
    target_mask = torch.where(columns == targets, -torch.inf, 0.0).to(logits.dtype)
    logits[torch.arange(len(logits), device=logits.device), columns] += (
        target_mask  # scatter_add_ would copy to fp32 and back
    )
    exponentials, row_sum, offset = _exponentiate(logits)
    return logits if keeps_logits else exponentials, row_sum, offset


@fuse_kernel
def _add_scaled(accumulator: Tensor, term: Tensor, row_scales: Tensor) -> None:
    accumulator.add_(term * row_scales)


@fuse_kernel_on_cuda
def _dot_rows(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b.float()).sum(1)


class _Block:
    """Some columns of a chunk's logits. Their gradient is `row_scales` [rows, 1] x exp(logits - offset)."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, columns: slice) -> None:
        self.x = x
        self.weight = weight[columns]
        self.columns = columns
        logits = matmul(x, self.weight.to(x.dtype).T, None if bias is None else bias[columns].to(x.dtype))
        self.values, self.row_sum, self.offset = self._exponentiate(logits, targets - columns.start)

    def _exponentiate(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _exponentiate_other_columns(logits, targets, False)

    def add_input_gradient(self, dx: Tensor, row_scales: Tensor) -> None:
        reduction_length = self.values.shape[1]
        if dx.is_cpu and self.weight.dtype == torch.float32:
            reduction_length = tile_sizes.MAX_FP32_REDUCTION_LENGTH
        for exponentials, weight_rows in zip(
            self.values.split(reduction_length, 1), self.weight.split(reduction_length), strict=True
        ):
            _add_scaled(dx, matmul(exponentials, weight_rows.to(exponentials.dtype)), row_scales)

    def add_weight_gradient(self, grad_buffer: Tensor, row_scales: Tensor, overwrite: bool) -> None:
        accumulate_matmul(grad_buffer[self.columns], self.values.T, scale_rows(self.x, row_scales), overwrite)

    def add_bias_gradient(self, grad_buffer: Tensor, row_scales: Tensor, overwrite: bool) -> None:
        accumulate_matmul(grad_buffer[None, self.columns], row_scales.T.to(self.values.dtype), self.values, overwrite)


class _Fp8Block(_Block):
    def __init__(self, x: Tensor, weight: Tensor, backend: Fp8MatmulBackend, targets: Tensor, columns: slice) -> None:
        super().__init__(x, weight, None, targets, columns)
        self.backend = backend
        self.needs_weight_gradient = weight.requires_grad
        self.gradient: Fp8Tensor | None = None

    def _exponentiate(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _exponentiate_other_columns(logits, targets, True)

    def add_input_gradient(self, dx: Tensor, row_scales: Tensor) -> None:
        gradient: Operand
        if target := self.backend.get_gradient_target(True, self.needs_weight_gradient):
            gradient = quantize_exponentials(self.values, self.offset, row_scales, target)
        else:
            gradient = get_scaled_exponentials(self.values, self.offset, row_scales)
        del self.values
        gradient = self.backend.cast_gradient(gradient, True, self.needs_weight_gradient)
        dx.add_(self.backend.compute_input_gradient(gradient, self.weight))
        self.gradient = gradient._replace(row_major=None)

    def add_weight_gradient(self, grad_buffer: Tensor, row_scales: Tensor, overwrite: bool) -> None:
        assert self.gradient is not None
        self.backend.add_weight_gradient(grad_buffer[self.columns], self.gradient, self.x, overwrite)


def _make_blocks(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> list[_Block]:
    backend = get_matmul_backend(weight)
    blocks: list[_Block] = []
    first_column = 0
    if isinstance(backend, Fp8MatmulBackend) and bias is None and len(weight) >= ALIGNMENT:
        first_column = len(weight) // ALIGNMENT * ALIGNMENT
        blocks.append(_Fp8Block(x, weight, backend, targets, slice(0, first_column)))
    block_column_count = tile_sizes.get_logit_block_columns(len(weight), x.is_cpu)
    for column_start in range(first_column, len(weight), block_column_count):
        blocks.append(
            _Block(x, weight, bias, targets, slice(column_start, min(column_start + block_column_count, len(weight))))
        )
    return blocks


class _Chunk:
    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        vocab_shard: VocabularyShard | None,
        z_loss: float,
    ) -> None:
        targets = targets - vocab_shard.vocab_start if vocab_shard else targets
        self.x = x.to(get_matmul_dtype(x))
        self.target_rows = targets.clamp(0, len(weight) - 1)
        self.is_local_target = self.target_rows == targets
        self.target_vectors = weight.index_select(0, self.target_rows)
        target_logit = _dot_rows(x, self.target_vectors)
        target_logit = (target_logit if bias is None else target_logit + bias[self.target_rows]) * self.is_local_target
        self.blocks = _make_blocks(self.x, weight, bias, targets)

        # In fp64: a row's logit gradients must sum to zero, or the mean of the weight's rows adds an error to dx.
        target_logit = target_logit.double()
        block_offsets = torch.stack([block.offset for block in self.blocks]).double()  # [blocks, rows, 1]
        block_row_sums = torch.stack([block.row_sum for block in self.blocks]).double()
        non_target_lse = block_offsets + block_row_sums.log()
        non_target_lse = (non_target_lse[0] if len(non_target_lse) == 1 else non_target_lse.logsumexp(0))[:, 0]
        if vocab_shard:
            gathered = vocab_shard.all_gather(torch.stack([non_target_lse, target_logit]))
            non_target_lse = gathered[:, 0].logsumexp(0)
            target_logit = gathered[:, 1].sum(0)
        self.target_logit = target_logit
        self.lse = torch.logaddexp(non_target_lse, target_logit)
        z_loss_gradient = 2 * z_loss * self.lse  # each probability's gradient term is scaled by 1 + this
        target_gradient = z_loss_gradient * torch.exp(target_logit - self.lse) - torch.exp(non_target_lse - self.lse)
        self.target_gradient = target_gradient.float() * self.is_local_target
        self.block_scales = (torch.exp(block_offsets - self.lse[:, None]) * (1 + z_loss_gradient[:, None])).float()

    def _zip_blocks_with_scales(self, row_weights: Tensor) -> Any:
        return zip(self.blocks, self.block_scales * row_weights[:, None], strict=True)

    def compute_input_gradient(self, row_weights: Tensor) -> Tensor:
        dx = self.target_vectors * (self.target_gradient * row_weights)[:, None]
        for block, row_scales in self._zip_blocks_with_scales(row_weights):
            block.add_input_gradient(dx, row_scales)
        return dx

    def make_weight_gradient_writer(self, row_weights: Tensor) -> Callable[[Tensor, bool], None]:
        def write(grad_buffer: Tensor, overwrite: bool) -> None:
            for block, row_scales in self._zip_blocks_with_scales(row_weights):
                block.add_weight_gradient(grad_buffer, row_scales, overwrite)
            grad_buffer.index_add_(0, self.target_rows, self.x * (self.target_gradient * row_weights)[:, None])

        return write

    def make_bias_gradient_writer(self, row_weights: Tensor) -> Callable[[Tensor, bool], None]:
        def write(grad_buffer: Tensor, overwrite: bool) -> None:
            for block, row_scales in self._zip_blocks_with_scales(row_weights):
                block.add_bias_gradient(grad_buffer, row_scales, overwrite)
            grad_buffer.index_add_(0, self.target_rows, self.target_gradient * row_weights)

        return write
