"""Compares the Triton attention kernel with an fp64 reference, at the tolerance of test_kernels.py.

Without a GPU it runs in Triton's interpreter, where fp16 is the only correct 16-bit dtype.
"""

import numpy as np
import pytest
import torch
from triton_interpreter import cache_builtin_names

from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.dropout import DropoutSpec, apply_dropout

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
flash = pytest.importorskip("fivefold.kernels.flash_attention", reason="needs Triton", exc_type=ModuleNotFoundError)
pytestmark = pytest.mark.cuda


def make_positions(batch_size, length, boundary_count):
    index, starts = (
        np.arange(length),
        np.random.default_rng(length).random((batch_size, length)) < boundary_count / length,
    )
    return index - np.maximum.accumulate(np.where(starts, index, 0), 1)


def compute_reference(q, k, v, d_out, options):
    (mask, scale, dropout), columns = options, np.arange(k.shape[1])
    is_visible = torch.from_numpy((columns >= mask.key_start[..., None]) & (columns < mask.key_stop[..., None])).to(
        DEVICE
    )[:, None]
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in leaves)
    logits = (q @ k.mT * scale).masked_fill(~is_visible, -1e4)
    weights = logits.softmax(3) * is_visible
    if dropout:
        weights = apply_dropout(weights, dropout.rate, dropout.row_keys.mT[..., None], dropout.column_keys)
    out = (weights @ v).transpose(1, 2)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out), logits.detach().logsumexp(3).mT


CASES = {
    "causal": (AttentionMask.from_positions(make_positions(1, 300, 0)), 2, 2, 64, 0),
    "one token": (AttentionMask.from_positions(make_positions(2, 1, 0)), 2, 1, 16, 0),
    "packed, shared keys": (AttentionMask.from_positions(make_positions(2, 290, 2)), 4, 2, 128, 0),
    "window, odd width": (AttentionMask.from_positions(make_positions(1, 400, 1), 170), 2, 1, 6, 0),
    "encoder, dropout": (AttentionMask.from_positions(make_positions(2, 256, 0), causal=False), 2, 2, 64, 0.1),
    "joined rows, dropout": (AttentionMask.from_positions(make_positions(1, 333, 3), causal=False), 2, 1, 80, 0.3),
    "wide": (AttentionMask.from_positions(make_positions(1, 70, 1)), 1, 1, 256, 0.1),
    "a ring's turn": (
        AttentionMask.from_positions(make_positions(2, 400, 1)).select_block(np.r_[:100, 300:400], np.r_[100:270]),
        2,
        1,
        32,
        0.1,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(case, monkeypatch):
    cache_builtin_names(monkeypatch)
    mask, num_heads, num_kv_heads, head_dim, dropout_rate = CASES[case]
    (batch_size, query_count), key_count = mask.key_start.shape, mask.key_count
    torch.manual_seed(0)
    merged = torch.randn(batch_size, max(query_count, key_count), 2 * num_heads + 2 * num_kv_heads, head_dim).to(
        DEVICE, DTYPE
    )
    q, d_out, k, v = merged.split([num_heads, num_heads, num_kv_heads, num_kv_heads], 2)
    q, d_out, k, v = q[:, :query_count], d_out[:, :query_count], k[:, :key_count], v[:, :key_count]
    dropout_keys = [
        torch.randint(-(2**31), 2**31, s, dtype=torch.int32).to(DEVICE) for s in (q.shape[:3], (key_count,))
    ]
    options = AttentionOptions(mask, head_dim**-0.5, DropoutSpec(dropout_rate, *dropout_keys) if dropout_rate else None)

    out, lse = flash.forward(q, k, v, options)
    actual_results = out, *flash.backward(d_out, q, k, v, out, lse, options)
    *expected_results, expected_lse = compute_reference(*(x.double() for x in (q, k, v, d_out)), options)
    for actual, baseline, expected in zip(
        actual_results, compute_reference(q, k, v, d_out, options), expected_results, strict=False
    ):
        assert (actual - expected).norm() <= 2 * (baseline - expected).norm() + 1e-5
    has_visible_keys = torch.from_numpy(mask.key_stop > mask.key_start).to(DEVICE)
    assert (lse - expected_lse)[has_visible_keys].abs().max() < 1e-5 and (lse[~has_visible_keys] < -1e29).all()
