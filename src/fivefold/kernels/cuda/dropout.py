"""Counter-based dropout inside a kernel."""

# mypy: allow-untyped-defs, no-check-untyped-defs

import triton
import triton.language as tl


@triton.jit
def get_keep_mask(row_keys, column_keys, threshold):
    """`dropout.survives`, for every pair."""
    x = (row_keys[:, None] + column_keys[None]).to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return (x ^ (x >> 16)).to(tl.int32) >= threshold
