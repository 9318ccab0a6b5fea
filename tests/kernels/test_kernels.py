"""Compares each kernel, compiled and eager, with a PyTorch reference in fp64.

The fp32 tolerance covers rounding only. The 16-bit tolerance is twice the error of the reference in the same dtype.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from triton_interpreter import use_triton_on_cpu

from fivefold.kernels import grouped_matmul, matmul, tile_sizes
from fivefold.kernels import head_loss as head
from fivefold.kernels import linear as linears
from fivefold.kernels.activation import apply_activation
from fivefold.kernels.attention import compute_attention
from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.dropout import DropoutSpec, apply_dropout, hash_int32
from fivefold.kernels.embedding import lookup_embedding
from fivefold.kernels.gradient_sinks import GradientAccumulator
from fivefold.kernels.mlp import MlpOptions, apply_mlp
from fivefold.kernels.norm import NormOperands, ResidualBranch, add_residual, add_residual_and_norm, fork_residual
from fivefold.kernels.rotary import QkNormOperands, compute_rotary_table, split_heads
from fivefold.kernels.routing import ExpertRouting, combine_expert_outputs, dispatch_tokens

gpu_marks = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off on a GPU host")
pytestmark = [pytest.mark.schedule_first, pytest.mark.filterwarnings("error:The Triton kernel")]
MODES = [
    pytest.param(("cpu", torch.float32, False, False), id="fp32"),
    pytest.param(("cpu", torch.bfloat16, False, False), id="bf16-through-fp32"),
    pytest.param(("cpu", torch.float16, False, True), id="fp16-native"),
    pytest.param(("cpu", torch.bfloat16, True, True), id="bf16-native-compiled"),
    pytest.param(("cpu", torch.float32, "triton", True), id="fp32-triton", marks=needs_interpreter),
    pytest.param(("cpu", torch.float16, "triton", True), id="fp16-triton", marks=needs_interpreter),
    pytest.param(("cuda", torch.float32, False, True), id="cuda-fp32", marks=gpu_marks),
    pytest.param(("cuda", torch.bfloat16, True, True), id="cuda-bf16-compiled", marks=gpu_marks),
]


@pytest.fixture(params=MODES)
def check_kernel(request, monkeypatch):
    device, dtype, compiled, native = request.param
    monkeypatch.setattr(matmul, "cpu_supports_matmul", lambda compute_dtype: native or compute_dtype == torch.float32)
    torch.manual_seed(0)
    if compiled == "triton":
        use_triton_on_cpu(monkeypatch)

    def compute_results(function, inputs, compute_dtype):
        leaves = [x.to(dtype).to(device, compute_dtype, copy=True).requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        generator = torch.Generator().manual_seed(1)
        output_grad = [torch.randn(y.shape, generator=generator).to(dtype).to(y) for y in outputs]
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(outputs, output_grad)
        return [t.detach().double() for t in (*outputs, *(leaf.grad for leaf in leaves))]

    def compare_with_reference(kernel, reference, *inputs):
        with nullcontext() if compiled == "triton" else enable_compilation(compiled):
            actual_results = compute_results(kernel, inputs, dtype)
        triples = zip(
            actual_results,
            compute_results(reference, inputs, dtype),
            compute_results(reference, inputs, torch.float64),
            strict=True,
        )
        for index, (actual, baseline, expected) in enumerate(triples):
            tolerance = 2e-6 * expected.norm() if dtype == torch.float32 else 2 * (baseline - expected).norm()
            assert (actual - expected).norm() <= tolerance + 1e-12, f"output or gradient {index}"

    compare_with_reference.device = device
    return compare_with_reference


def make_dropout_keys(*shape, device="cpu"):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32).to(device)


def test_linear(check_kernel):
    check_kernel(linears.apply_linear, F.linear, torch.randn(37, 24), torch.randn(19, 24), torch.randn(19))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("row_count", "in_features", "out_features"), [(261, 250, 300), (1, 1100, 1000)])
def test_large_matmuls_use_onednn(check_kernel, monkeypatch, row_count, in_features, out_features):
    monkeypatch.setattr(matmul, "_prefers_onednn", lambda: True)
    check_kernel(
        linears.apply_linear,
        F.linear,
        torch.randn(row_count, in_features),
        torch.randn(out_features, in_features),
        torch.randn(out_features),
    )


@pytest.mark.parametrize("sizes", [[16, 0, 5], [16, 32, 16]])
def test_grouped_linear(check_kernel, sizes):
    def reference(x, weight):
        return torch.cat([rows @ w.T for rows, w in zip(x.split(sizes), weight.chunk(3), strict=True)])

    group_ends = torch.tensor(sizes, device=check_kernel.device).cumsum(0, dtype=torch.int32)
    check_kernel(
        lambda x, w: linears.apply_grouped_linear(x, w, group_ends),
        reference,
        torch.randn(sum(sizes), 24),
        torch.randn(3 * 16, 24),
    )


def test_vendor_grouped_matmul_matches_the_loop(monkeypatch):
    def compute_results():
        torch.manual_seed(0)
        x, weight = (torch.randn(shape, requires_grad=True) for shape in [(64, 24), (48, 24)])
        y = linears.apply_grouped_linear(x, weight, torch.tensor([16, 48, 64], dtype=torch.int32))
        return y, *torch.autograd.grad(y, [x, weight], torch.randn_like(y))

    expected = compute_results()
    monkeypatch.setattr(grouped_matmul, "_has_vendor_kernel", lambda *_: True)
    torch.testing.assert_close(compute_results(), expected)


@pytest.mark.parametrize(("name", "gated"), [("silu", True), ("gelu_tanh", False), ("gelu", False), ("relu", True)])
def test_activation(check_kernel, name, gated):
    function = getattr(F, name) if name != "gelu_tanh" else lambda x: F.gelu(x, approximate="tanh")
    reference = (lambda x: function(x[:, :21]) * x[:, 21:]) if gated else function
    check_kernel(lambda x: apply_activation(x, name, gated), reference, 3 * torch.randn(33, 42))


@pytest.mark.parametrize(("name", "gated", "recomputes"), [("silu", True, True), ("gelu", False, False)])
def test_mlp(check_kernel, name, gated, recomputes):
    def reference(x, up, bias, down):
        hidden = F.linear(x, up, bias)
        activation = getattr(F, name)(hidden[:, :21]) * hidden[:, 21:] if gated else getattr(F, name)(hidden)
        return F.linear(activation, down)

    def kernel(x, up, bias, down):
        return apply_mlp(x, up, bias, down, MlpOptions(name, gated, recomputes))

    check_kernel(
        kernel,
        reference,
        torch.randn(33, 24),
        torch.randn(42, 24) / 5,
        torch.randn(42),
        torch.randn(24, 42 // (1 + gated)),
    )


def test_post_norm_with_a_forked_residual(check_kernel):
    dropout = DropoutSpec(
        0.25, make_dropout_keys(48, device=check_kernel.device), make_dropout_keys(43, device=check_kernel.device)
    )

    def reference(x, branch_bias, weight, bias):
        normed = F.layer_norm(
            x + apply_dropout(x + branch_bias, 0.25, dropout.row_keys[:, None], dropout.column_keys), [43], weight, bias
        )
        return normed + apply_dropout(normed + branch_bias, 0.25, dropout.row_keys[:, None], dropout.column_keys)

    def kernel(x, branch_bias, weight, bias):
        residual, branch = fork_residual(x.float(), x.dtype)
        residual, normed = add_residual_and_norm(
            residual,
            ResidualBranch(branch, branch_bias, dropout),
            NormOperands(weight, bias, 1e-5, True),
            post_norm=True,
        )
        return add_residual(residual, ResidualBranch(normed, branch_bias, dropout))

    check_kernel(kernel, reference, torch.randn(48, 43), *torch.randn(3, 43))


@pytest.mark.parametrize("row_count", [21, 48])
def test_rms_norm_with_residual(check_kernel, row_count):
    def reference(x, branch, weight):
        return x + branch, F.rms_norm(x + branch, [40], weight, 1e-5)

    def kernel(x, branch, weight):
        return add_residual_and_norm(x.float(), ResidualBranch(branch), NormOperands(weight, None, 1e-5, False))

    check_kernel(kernel, reference, torch.randn(row_count, 40), torch.randn(row_count, 40), torch.randn(40))


def test_layer_norm_with_bias_dropout_and_residual(check_kernel):
    dropout = DropoutSpec(
        0.25, make_dropout_keys(48, device=check_kernel.device), make_dropout_keys(43, device=check_kernel.device)
    )

    def reference(x, branch, branch_bias, weight, bias):
        total = x + apply_dropout(branch + branch_bias, 0.25, dropout.row_keys[:, None], dropout.column_keys)
        return total, F.layer_norm(total, [43], weight, bias)

    def kernel(x, branch, branch_bias, weight, bias):
        return add_residual_and_norm(
            x.float(), ResidualBranch(branch, branch_bias, dropout), NormOperands(weight, bias, 1e-5, True)
        )

    check_kernel(kernel, reference, *torch.randn(2, 48, 43), *torch.randn(3, 43))


@pytest.mark.parametrize("normed", [False, True])
def test_rotary(check_kernel, normed):
    positions, frequencies = (
        torch.arange(19, device=check_kernel.device) * 400,
        0.1 ** torch.arange(5, device=check_kernel.device),
    )

    def reference(qkv, *norm_weights):
        q, k, v = qkv.split([4, 2, 2], 1)
        if norm_weights:
            q, k = F.rms_norm(q, [10], norm_weights[0], 1e-6), F.rms_norm(k, [10], norm_weights[1], 1e-6)
        angles = positions[:, None, None] * frequencies.double().repeat(2)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        return *(x * cos + torch.cat([-x[..., 5:], x[..., :5]], 2) * sin for x in (q, k)), v

    def kernel(qkv, *norm_weights):
        return split_heads(
            qkv.clone(),
            2,
            compute_rotary_table(positions, frequencies),
            QkNormOperands(*norm_weights, 1e-6) if norm_weights else None,
        )

    check_kernel(kernel, reference, torch.randn(19, 8, 10), *torch.randn(2 * normed, 10))


def test_the_qkv_bias_gets_its_gradient_from_the_split(check_kernel):
    def kernel(x, bias):
        return split_heads((x + bias.detach()).unflatten(1, (8, 10)), 2, None, None, bias)

    def reference(x, bias):
        return (x + bias).unflatten(1, (8, 10)).split([4, 2, 2], 1)

    check_kernel(kernel, reference, torch.randn(19, 80), torch.randn(80))


def test_rotary_angles_do_not_merge_far_positions_in_bf16():
    positions, frequencies = torch.tensor([256, 257, 8191]), 1e4 ** -(torch.arange(8).double() / 8)
    x = torch.zeros(3, 3, 16, dtype=torch.bfloat16)
    x[..., :8] = 1
    angles = positions[:, None] * frequencies
    q = split_heads(x, 1, compute_rotary_table(positions, frequencies), None)[0][:, 0]
    assert torch.equal(q, torch.cat([angles.cos(), angles.sin()], 1).bfloat16())


@pytest.mark.parametrize(
    ("length", "document_count", "window", "dropout_rate", "causal"),
    [
        (21, 0, None, 0, True),
        (300, 0, None, 0, True),
        (300, 4, None, 0, True),
        (300, 1, 70, 0, True),
        (150, 2, None, 0.2, True),
        (150, 1, None, 0.2, False),
        (300, 4, None, 0, False),
        (64, 0, None, 0, False),
    ],
)
def test_attention(check_kernel, length, document_count, window, dropout_rate, causal):
    index = np.arange(length)
    starts = np.random.default_rng(0).random((3, length)) < document_count / length
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), 1)
    document_ids = torch.from_numpy(np.cumsum(positions == 0, 1)).to(check_kernel.device)
    is_visible = (
        torch.ones(length, length, dtype=torch.bool, device=check_kernel.device).tril().triu(1 - (window or length))
    )
    is_visible = (is_visible | (not causal)) & (document_ids[:, None, :, None] == document_ids[:, None, None])
    dropout = DropoutSpec(
        dropout_rate,
        make_dropout_keys(3, length, 4, device=check_kernel.device),
        make_dropout_keys(length, device=check_kernel.device),
    )

    def reference(q, k, v):
        q, k, v = (x.repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
        weights = (q @ k.mT * 0.3).masked_fill(~is_visible, -torch.inf).softmax(3)
        if dropout_rate:
            weights = apply_dropout(weights, dropout_rate, dropout.row_keys.mT[..., None], dropout.column_keys)
        return (weights @ v).transpose(1, 2)

    def kernel(q, k, v):
        return compute_attention(
            q,
            k,
            v,
            AttentionOptions(
                AttentionMask.from_positions(positions, window, causal), 0.3, dropout if dropout_rate else None
            ),
            recompute=document_count == 1,
        )

    check_kernel(kernel, reference, torch.randn(3, length, 4, 16), *torch.randn(2, 3, length, 2, 16))


@pytest.mark.parametrize("recompute", [False, True])
def test_query_with_one_key_has_exactly_zero_score_gradient(recompute):
    positions = np.array([[0, 1, 2, 0, 0, 1], [0, 0, 1, 2, 3, 0]])
    is_first = torch.from_numpy(positions == 0)
    q, k, v = (torch.randn(2, 6, head_count, 16, requires_grad=True) for head_count in (4, 2, 2))
    output = compute_attention(q, k, v, AttentionOptions(AttentionMask.from_positions(positions), 0.3), recompute)
    output.backward(torch.randn_like(output) * is_first[..., None, None])
    assert not q.grad.any() and not k.grad.any()
    assert v.grad[is_first].all()


def test_attention_skips_masked_blocks():
    def get_score_fraction(positions, window=None):
        tiles = AttentionMask.from_positions(positions[None], window).get_tiles(1, 1, torch.device("cpu"))
        return sum(tile.key_center.numel() * len(tile.columns) for tile in tiles) / 4096**2

    assert get_score_fraction(np.arange(4096)) < 0.52
    assert get_score_fraction(np.arange(4096), window=128) < 0.07
    assert get_score_fraction(np.arange(4096) % 100) < 0.07


def test_embedding(check_kernel):
    ids = torch.tensor([3, 0, 7, 3, 3, 9, 1], device=check_kernel.device)
    check_kernel(
        lambda table: lookup_embedding(ids, table, 0, 7), lambda table: F.embedding(ids, table, 7), torch.randn(10, 6)
    )


@pytest.mark.parametrize(
    ("row_count", "vocab_size", "confidence", "z_loss"),
    [(8, 15, 0, 0), (200, 333, 0, 0), (64, 333, 1.0, 0), (64, 333, 0.3, 0.1)],
)
def test_head_and_loss_with_weighted_and_ignored_tokens(
    check_kernel, monkeypatch, row_count, vocab_size, confidence, z_loss
):
    monkeypatch.setattr(tile_sizes, "CPU_LOGIT_BLOCK_COLUMNS", 83)  # the last block is one column wide
    monkeypatch.setattr(tile_sizes, "CPU_CHUNK_BYTES", 50_000)
    weight, targets = torch.randn(vocab_size, 16), torch.randint(vocab_size, (row_count,))
    targets[1] = vocab_size - 1
    x = 0.3 * torch.randn(row_count, 16) + confidence * weight[targets]
    targets[::3] = -100
    targets = targets.to(check_kernel.device)

    class HeadLossFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias=None):
            ctx.inputs = x, weight, bias
            result = head.compute_head_loss(x, weight, targets, None, bias=bias)
            return (result.losses + z_loss * result.log_z**2) * (targets >= 0)

        @staticmethod
        def backward(ctx, output_grad):
            x, weight, bias = ctx.inputs
            sinks = [GradientAccumulator(w) for w in (weight, bias) if w is not None]
            result = head.compute_head_loss(x, weight, targets, output_grad * (targets >= 0), z_loss=z_loss, bias=bias)
            return result.input_grad, *(sink.pop_gradient() for sink in sinks)

    def reference(x, weight, bias=None):
        logits = F.linear(x, weight, bias)
        return F.cross_entropy(logits, targets, reduction="none") + z_loss * logits.logsumexp(1) ** 2 * (targets >= 0)

    check_kernel(HeadLossFunction.apply, reference, x, weight, *[torch.randn(vocab_size)] * bool(z_loss))


def test_routing(check_kernel):
    expert_indices = torch.rand(30, 4).topk(2).indices.to(check_kernel.device)  # expert 4 receives no tokens

    def kernel(x, gates):
        routing = ExpertRouting.from_choices(expert_indices, 5)
        factors = torch.arange(1, 6, device=x.device).repeat_interleave(routing.group_sizes)
        return combine_expert_outputs(dispatch_tokens(x, routing) * factors[:, None], gates.float(), routing)

    check_kernel(
        kernel,
        lambda x, gates: (x[:, None] * (expert_indices + 1)[..., None] * gates[..., None]).sum(1),
        *map(torch.randn, [(30, 12), (30, 2)]),
    )


def test_dropout_mask_has_the_expected_rate_and_is_uncorrelated():
    counter = torch.arange(1000, dtype=torch.int32)
    output = apply_dropout(torch.ones(1000, 1000), 0.1, hash_int32(counter)[:, None], hash_int32(counter + 5000))
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.9])
    dropped = (output == 0).double()
    assert dropped.mean() == pytest.approx(0.1, abs=0.0012)  # four standard errors
    for matrix in (dropped, dropped.T):
        assert (matrix.corrcoef() - torch.eye(1000)).abs().max() < 0.22
        assert matrix.mean(0).std() == pytest.approx((0.09 / 1000) ** 0.5, rel=0.1)
