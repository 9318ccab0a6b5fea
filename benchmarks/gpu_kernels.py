"""The Triton kernels at the sizes of real models.

    python benchmarks/gpu_kernels.py [TEXT...]                     # on a GPU: bandwidth or FLOP/s of each
    python benchmarks/gpu_kernels.py --compile 80 90 100 [TEXT...]  # anywhere: registers, spills and shared memory

TEXT selects the cases whose names contain it. With --compile, the exit code is 1 if a kernel spills or does not fit.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fivefold.kernels import flash_attention
from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.cuda import activation, grouped_matmul, norm, quantize, rotary, softmax
from fivefold.kernels.dropout import DropoutSpec
from fivefold.kernels.fp8_tensor import Fp8Target, make_slot

SHARED_MEMORY_LIMITS = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
BF16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 16384 if DEVICE == "cuda" else 256


class Launch(NamedTuple):
    run: Callable[[], object]
    byte_count: int = 0
    flops: float = 0


def make_random(*shape, dtype=BF16):
    if DEVICE == "cpu":  # only compiled
        return torch.empty(shape, dtype=dtype)
    return torch.randn(shape, dtype=BF16, device=DEVICE).to(dtype)


def make_keys(*shape):
    return torch.randint(2**31, shape, dtype=torch.int32, device=DEVICE)


def make_target(dtype):
    return dtype and Fp8Target(make_slot(torch.tensor(4.0, device=DEVICE)), dtype, True, True)


def make_quantize(width, dtype):
    x = make_random(TOKENS, width)
    return Launch(partial(quantize.quantize[0], x, make_target(dtype)), 4 * x.numel())


def make_quantize_exponentials(vocab_size):
    logits = make_random(TOKENS // 2, vocab_size)
    offsets, factors = make_random(2, TOKENS // 2, 1, dtype=FP32)
    run = partial(quantize.quantize_exponentials[0], logits, offsets, factors, make_target(E5M2))
    return Launch(run, 4 * logits.numel())


def make_activation_forward(name, gated, width, dtype=None):
    x = make_random(TOKENS, width * (1 + gated))
    return Launch(partial(activation.forward[0], x, name, gated, make_target(dtype)), 2 * (x.numel() + TOKENS * width))


def make_activation_backward(name, gated, width, dtype=None):
    x = make_random(TOKENS, width * (1 + gated))
    dy = make_random(TOKENS, width)
    run = partial(activation.backward[0], dy, x, name, gated, not gated, make_target(dtype))
    return Launch(run, 4 * x.numel() + 2 * dy.numel())


def make_norm_backward(hidden_size, is_bert):
    residual, grad_residual = make_random(2, TOKENS, hidden_size, dtype=FP32)
    mean, rstd = make_random(2, TOKENS, 1, dtype=FP32)
    dy = make_random(TOKENS, hidden_size)
    weight = make_random(hidden_size)
    if is_bert:
        inputs = (dy, grad_residual, None, residual, mean, rstd, weight)
        options = (True, 0.1, make_keys(TOKENS, 1), make_keys(hidden_size), BF16, True)
    else:
        inputs = (dy, None, grad_residual, residual, None, rstd, weight)
        options = (False, 0.0, None, None, BF16, False)
    return Launch(partial(norm.backward, *inputs, *options), 16 * dy.numel())


def make_rotary(is_backward, num_heads, num_kv_heads, head_dim, has_norm=False, has_table=True, has_bias=False):
    qkv = make_random(TOKENS, num_heads + 2 * num_kv_heads, head_dim)
    table = make_random(TOKENS, 2, 2, head_dim // 2, dtype=FP32).clamp_(-0.7, 0.7) if has_table else None
    weight = make_random(head_dim) if has_norm else None
    rotated_bytes = 2 * TOKENS * (num_heads + num_kv_heads) * head_dim
    if not is_backward:
        return Launch(partial(rotary.forward, qkv, num_kv_heads, table, weight, weight, 1e-6), 2 * rotated_bytes)
    grads = [make_random(TOKENS, count, head_dim) for count in (num_heads, num_kv_heads, num_kv_heads)]
    run = partial(rotary.backward, *grads, table, qkv if has_norm else None, weight, weight, 1e-6, has_bias)
    return Launch(run, 4 * qkv.numel() + has_norm * rotated_bytes)


def make_softmax(vocab_size, keeps_logits):
    logits = make_random(TOKENS // 2, vocab_size)
    targets = torch.zeros(len(logits), dtype=torch.int64, device=DEVICE)
    return Launch(
        partial(softmax.exponentiate_logits, logits, targets, keeps_logits), (4 - 2 * keeps_logits) * logits.numel()
    )


def make_grouped(kind, dtype, input_size=2048, output_size=1536):
    group_count = TOKENS // 128
    sizes = np.random.default_rng(0).integers(48, 81, group_count) * 16
    ends = torch.tensor(sizes.cumsum(), dtype=torch.int32, device=DEVICE)
    row_count = int(sizes.sum())
    scale = torch.ones((), device=DEVICE) if dtype.itemsize == 1 else None
    flops = 2 * row_count * input_size * output_size
    if kind == "weight gradient":
        x, dy = (
            make_random(size, row_count, dtype=dtype).T if scale else make_random(row_count, size)
            for size in (input_size, output_size)
        )
        totals = make_random(group_count, output_size, input_size, dtype=FP32)
        return Launch(partial(grouped_matmul.accumulate_weight_gradients, x, dy, ends, scale, totals, False), 0, flops)
    x = make_random(row_count, input_size, dtype=dtype)
    matrices = make_random(group_count, output_size, input_size, dtype=dtype).mT
    return Launch(partial(grouped_matmul.multiply_groups, x, matrices, ends, scale, BF16), 0, flops)


def make_attention(length, num_heads, num_kv_heads, head_dim, is_causal, rate):
    batch_size = max(1, TOKENS // length)
    q, k, v = (make_random(batch_size, length, count, head_dim) for count in (num_heads, num_kv_heads, num_kv_heads))
    dropout = DropoutSpec(rate, make_keys(batch_size, num_heads, length).mT, make_keys(length)) if rate else None
    options = AttentionOptions(
        AttentionMask.from_positions(np.tile(np.arange(length), (batch_size, 1)), None, is_causal), 0.1, dropout
    )

    def run():
        flash_attention.backward(q, q, k, v, *flash_attention.forward(q, k, v, options), options)

    return Launch(run, 0, 14 * q.numel() * length / (1 + is_causal))


CASES = {
    "fp8 cast, 2,048": partial(make_quantize, 2048, E4M3),
    "fp8 cast of the logits' gradient": partial(make_quantize_exponentials, 131072),
    "SwiGLU forward": partial(make_activation_forward, "silu", True, 8192),
    "SwiGLU forward, fp8": partial(make_activation_forward, "silu", True, 8192, E4M3),
    "SwiGLU backward": partial(make_activation_backward, "silu", True, 8192),
    "SwiGLU backward, fp8": partial(make_activation_backward, "silu", True, 8192, E5M2),
    "GELU forward": partial(make_activation_forward, "gelu", False, 4096),
    "GELU backward": partial(make_activation_backward, "gelu", False, 4096),
    "tanh GELU backward": partial(make_activation_backward, "gelu_tanh", False, 3072),
    "tanh GELU backward, fp8": partial(make_activation_backward, "gelu_tanh", False, 3072, E5M2),
    "norm backward, RMS, 1,536": partial(make_norm_backward, 1536, False),
    "norm backward, RMS, 4,096": partial(make_norm_backward, 4096, False),
    "norm backward, RMS, 8,192": partial(make_norm_backward, 8192, False),
    "norm backward, BERT, 1,024": partial(make_norm_backward, 1024, True),
    "rotary forward": partial(make_rotary, False, 32, 32, 64),
    "rotary backward": partial(make_rotary, True, 32, 32, 64),
    "rotary forward, QK norm": partial(make_rotary, False, 16, 8, 128, has_norm=True),
    "rotary backward, QK norm": partial(make_rotary, True, 16, 8, 128, has_norm=True),
    "rotary backward, bias only": partial(make_rotary, True, 12, 12, 64, has_table=False, has_bias=True),
    "softmax, 131,072": partial(make_softmax, 131072, False),
    "softmax, 50,240": partial(make_softmax, 50240, False),
    "softmax, sums only": partial(make_softmax, 131072, True),
    "grouped matmul": partial(make_grouped, "output", BF16),
    "grouped matmul, fp8": partial(make_grouped, "output", E4M3),
    "grouped weight gradient": partial(make_grouped, "weight gradient", BF16),
    "grouped weight gradient, fp8": partial(make_grouped, "weight gradient", E4M3),
    "attention, BERT, 128": partial(make_attention, 128, 16, 16, 64, False, 0.1),
    "attention, BERT, 512": partial(make_attention, 512, 16, 16, 64, False, 0.1),
    "attention, causal, head size 128": partial(make_attention, 1024, 16, 8, 128, True, 0.0),
    "attention, causal, head size 256": partial(make_attention, 1024, 4, 1, 256, True, 0.0),
}


def measure_rate(launch):
    seconds = triton.testing.do_bench(launch.run, warmup=5, rep=25, return_mode="median") / 1e3
    rate = (
        f"{launch.flops / seconds / 1e12:.0f} TFLOP/s"
        if launch.flops
        else f"{launch.byte_count / seconds / 1e12:.2f} TB/s"
    )
    return f"{seconds * 1e3:.3f} ms, {rate}"


def compile_launch(launch, architecture):
    """Returns (name, registers, spilled bytes, shared memory bytes) for each kernel, specialised as on that GPU."""
    target = GPUTarget("cuda", architecture, 32)
    driver = mock.Mock(get_current_device=lambda: architecture, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    run_kernel = JITFunction.run
    resources = []

    def compile_kernel(function, *arguments, grid, warmup, **keywords):
        kernel = run_kernel(function, *arguments, grid=grid, warmup=True, **keywords)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
        resources.append((kernel.name, registers, spilled, kernel.metadata.shared))

    with (
        mock.patch.object(JITFunction, "run", compile_kernel),
        mock.patch.object(grouped_matmul, "get_architecture", lambda _: architecture),
        mock.patch.object(flash_attention, "get_architecture", lambda _: architecture),
    ):
        launch.run()
    return resources


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", default=[""], metavar="TEXT")
    parser.add_argument("--compile", nargs="+", type=int, choices=SHARED_MEMORY_LIMITS, default=[])
    arguments = parser.parse_args()
    if not arguments.compile and DEVICE == "cpu":
        parser.error("timing needs a GPU; without one, pass --compile")
    failure_count = 0
    for name, make_launch in CASES.items():
        if not any(text in name for text in arguments.texts):
            continue
        if not arguments.compile:
            print(f"{name}: {measure_rate(make_launch())}", flush=True)
        for architecture in arguments.compile:
            if "fp8" in name and architecture < 89:
                continue
            for kernel, registers, spilled, shared in compile_launch(make_launch(), architecture):
                failure_count += spilled > 0 or shared > SHARED_MEMORY_LIMITS[architecture]
                usage = f"{registers} registers, {spilled} bytes spilled, {shared:,} bytes shared"
                print(f"{name}: {kernel} on sm_{architecture}: {usage}", flush=True)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
