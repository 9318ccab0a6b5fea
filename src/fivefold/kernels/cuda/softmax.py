"""The head's exponentials, in place, with one read of the logits.

bf16 has fp32's range, so a row's offset need not be its maximum: it is the largest logit of the first block, and
moves only if a later logit exceeds it by `_MAX_EXPONENT`. The blocks already written are then rescaled.
"""

# mypy: allow-untyped-defs, no-check-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fivefold.kernels.cuda.tiles import round_up_to_power_of_2
from fivefold.kernels.exponential import MASKED_ROW_MAX

MAX_BLOCK_COLUMNS = 4096
ELEMENTS_PER_WARP = 1024

_NOTHING = tl.constexpr(MASKED_ROW_MAX)
_MAX_EXPONENT = tl.constexpr(20.0)


# fmt: off
@triton.jit
def exponentiate_kernel(
    Logits, Targets, Totals, Offsets, COLUMN_COUNT: tl.constexpr, STORES: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    Logits += row * COLUMN_COUNT
    target = tl.load(Targets + row).to(tl.int32)
    offset = tl.full((), _NOTHING, tl.float32)
    row_sums = tl.zeros((BLOCK_COLUMNS,), tl.float32)
    for start in range(0, COLUMN_COUNT, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        logits = tl.load(Logits + columns, columns < COLUMN_COUNT, float("-inf")).to(tl.float32)
        logits = tl.where(columns == target, float("-inf"), logits)
        maximum = tl.max(logits)
        if maximum > offset + _MAX_EXPONENT:
            correction = tl.exp(offset - maximum)
            row_sums *= correction
            offset = maximum
            if STORES:
                tl.debug_barrier()
                for earlier_start in range(0, start, BLOCK_COLUMNS):
                    pointers = Logits + earlier_start + tl.arange(0, BLOCK_COLUMNS)
                    tl.store(pointers, tl.load(pointers).to(tl.float32) * correction)
        exponentials = tl.exp(logits - offset)
        row_sums += exponentials
        if STORES:
            tl.store(Logits + columns, exponentials, columns < COLUMN_COUNT)
    if not STORES:
        tl.store(Logits + target, float("-inf"), (target >= 0) & (target < COLUMN_COUNT))
    tl.store(Totals + row, tl.maximum(tl.sum(row_sums), 1e-30, propagate_nan=tl.PropagateNan.ALL))
    tl.store(Offsets + row, offset)
# fmt: on


def exponentiate_logits(logits: Tensor, targets: Tensor, keeps_logits: bool) -> Any:
    if logits.dtype == torch.float16 or not logits.is_contiguous():
        return NotImplemented
    row_count, column_count = logits.shape
    row_sums = logits.new_empty((row_count, 1), dtype=torch.float32)
    offsets = torch.empty_like(row_sums)
    block_columns = min(MAX_BLOCK_COLUMNS, round_up_to_power_of_2(column_count))
    exponentiate_kernel[(row_count,)](
        *(logits, targets.contiguous(), row_sums, offsets),
        COLUMN_COUNT=column_count,
        STORES=not keeps_logits,
        BLOCK_COLUMNS=block_columns,
        num_warps=max(1, block_columns // ELEMENTS_PER_WARP),
        enable_fp_fusion=True,
    )
    return logits, row_sums, offsets
