"""int8 matmuls compared with an fp64 reference, and training in int8 and fp8. fp8 is emulated on the CPU."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from tolerances import get_max_error
from training import fault_injection
from training.process_helpers import read_metrics, run_training

from fivefold.backends import eight_bit, state_io
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.kernels import int8_matmul
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.linear import apply_linear
from fivefold.kernels.matmul_backend import set_matmul_backend
from fivefold.tools.verification import gather_gradients, make_ragged_rows
from fivefold.training.worker import Worker
from fivefold.utils.errors import UserError

ALIGNED_OVERRIDES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
needs_int8 = pytest.mark.skipif(not int8_matmul.is_int8_supported(), reason="needs VNNI or AMX")


def make_operands(row_count, device="cpu"):
    torch.manual_seed(row_count)
    return [
        torch.randn(shape).to(device, torch.bfloat16) for shape in ((row_count, 48), (80, 48), (80,), (row_count, 80))
    ]


def compute_results(function, x, weight, bias, dy, matmul_backend=None):
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    if matmul_backend:
        set_matmul_backend(leaves[1], matmul_backend)
    y = function(*leaves)
    y.backward(dy)
    return [tensor.detach().double() for tensor in (y, *(leaf.grad for leaf in leaves))]


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def round_to_int8(x, dim):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round() * scale, scale


@needs_int8
@pytest.mark.parametrize(
    ("row_count", "compiled"), [(1, False), (37, False), (64, False), pytest.param(64, True, marks=pytest.mark.slow)]
)
def test_int8_error_comes_only_from_operand_rounding(row_count, compiled):
    operands = make_operands(row_count)
    with enable_compilation(compiled):
        actual = compute_results(apply_linear, *operands, int8_matmul.Int8MatmulBackend())
    x, weight, bias, dy = (tensor.double() for tensor in operands)
    rounded_weight, scales = round_to_int8(weight, 1)
    y, dx = (
        round_to_int8(x, 1)[0] @ rounded_weight.T + bias,
        round_to_int8(dy * scales.T, 1)[0] @ (rounded_weight / scales),
    )
    for actual_tensor, expected in zip(
        actual, (y, dx, round_to_int8(dy, 0)[0].T @ round_to_int8(x, 0)[0], dy.sum(0)), strict=True
    ):
        assert compute_relative_error(actual_tensor, expected) < 2 * 2**-9  # two roundings to bf16


@needs_int8
def test_int8_handles_small_rows_zeros_long_reductions_and_non_finite_values(monkeypatch):
    monkeypatch.setattr(int8_matmul, "_MAX_REDUCTION_LENGTH", 80)
    x, weight, bias, dy = make_operands(200)
    x[0], x[1], dy[:, 3], dy[2], bias[:] = 0, x[1] * 1e-6, dy[:, 3] * 1e-6, 0, 0
    y, dx, dw, _ = compute_results(apply_linear, x, weight, bias, dy, int8_matmul.Int8MatmulBackend())
    expected = compute_results(F.linear, *(tensor.double() for tensor in (x, weight, bias, dy)))
    assert not y[0].any() and not dx[2].any()
    assert (
        get_max_error(
            [
                compute_relative_error(y[1], expected[0][1]),
                compute_relative_error(dw[3], expected[2][3]),
                compute_relative_error(dw, expected[2]),
            ]
        )
        < 0.02
    )
    for non_finite_value in (torch.nan, torch.inf):
        x[5, 5] = dy[6, 6] = non_finite_value
        y, dx, dw, _ = compute_results(apply_linear, x, weight, bias, dy, int8_matmul.Int8MatmulBackend())
        assert not any(tensor.isfinite().any() for tensor in (y[5], dx[6], dw[6], dw[:, 5]))


def test_unsupported_hardware_is_rejected(monkeypatch):
    with pytest.raises(UserError, match="fp8, which needs a GPU"):
        Worker(tiny.make_job(precision="fp8"), DistributedContext(RankInfo(), torch.device("cpu")))
    monkeypatch.setattr(int8_matmul, "is_int8_supported", bool)
    with pytest.raises(UserError, match="int8, which needs a CPU with"):
        eight_bit.check_precision_supported("int8", torch.device("cpu"))


@pytest.mark.parametrize("precision", ["fp8", pytest.param("int8", marks=needs_int8)])
def test_gradients_are_close_to_fp32_and_master_weights_are_fp32(precision, monkeypatch):
    monkeypatch.setattr(eight_bit, "check_precision_supported", lambda *_: None)

    def compute_flat_gradient(precision):
        worker = Worker(
            tiny.make_job("llama", ALIGNED_OVERRIDES, precision=precision),
            DistributedContext(RankInfo(), torch.device("cpu")),
        )
        state_io.load_weights(worker.backend, None)
        worker.backend.compute_gradients(
            worker.build_micro_batches(lambda indices: make_ragged_rows(worker.job, indices), range(5))
        )
        assert {bucket.master.dtype for bucket in worker.backend.state.buckets} == {torch.float32}
        return torch.cat([tensor.flatten() for tensor in gather_gradients(worker)[0].values()])

    expected = compute_flat_gradient("fp32")
    assert (
        compute_relative_error(compute_flat_gradient("bf16"), expected)
        < compute_relative_error(compute_flat_gradient(precision), expected)
        < (0.25 if precision == "fp8" else 0.06)
    )


@pytest.mark.parametrize("precision", ["fp8", pytest.param("int8", marks=needs_int8)])
def test_training_with_zero_and_tp_matches_bf16(precision, tmp_path):
    configs = [
        tiny.make_run_config(
            tmp_path, model={"overrides": ALIGNED_OVERRIDES}, precision=name, output=str(tmp_path / name)
        )
        for name in ("bf16", precision)
    ]
    run_training(configs[0])
    run_training(configs[1], fault_injection.allow_any_precision(), parallel={"dp": 2, "zero": 3, "tp": 2})
    bf16_losses, eight_bit_losses = (read_metrics(config) for config in configs)
    assert (
        eight_bit_losses == pytest.approx(bf16_losses, rel=0.005)
        and eight_bit_losses != bf16_losses
        and eight_bit_losses[-1] < eight_bit_losses[0] - 0.3
    )
