"""fp8: matmuls compared with torchao, Triton casts compared with PyTorch casts, and delayed scaling."""

import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from tolerances import get_max_error
from training.process_helpers import read_metrics
from triton_interpreter import use_triton_on_cpu

import fivefold
from fivefold.backends import eight_bit, state_io
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.kernels import triton_dispatch
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.fp8_matmul import Fp8MatmulBackend
from fivefold.kernels.fp8_scaling import FP8_FORMATS, Fp8Scaling, OperandRole, ScalingMode
from fivefold.kernels.fp8_tensor import AMAX, Fp8Target, make_slot
from fivefold.kernels.gradient_sinks import GradientAccumulator
from fivefold.kernels.head_loss import compute_head_loss
from fivefold.kernels.linear import apply_linear
from fivefold.kernels.matmul_backend import get_matmul_backend, set_matmul_backend
from fivefold.kernels.mlp import MlpOptions, apply_mlp
from fivefold.kernels.quantize import quantize
from fivefold.tools.verification import make_ragged_rows
from fivefold.training.worker import Worker

HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
DEVICE, DTYPE = ("cuda", torch.bfloat16) if HAS_FP8 else ("cpu", torch.float16)
ALIGNED_OVERRIDES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}
pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:The Triton kernel")]


@pytest.fixture
def triton_kernels(monkeypatch):
    if HAS_FP8:
        # Autograd's CUDA thread would not inherit the context variable, and would skip the backward kernels.
        with enable_compilation(), torch.autograd.set_multithreading_enabled(False):
            yield
    else:
        use_triton_on_cpu(monkeypatch)
        yield


def compute_relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def make_random_tensors(*shapes, dtype=DTYPE):
    torch.manual_seed(0)
    return [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]


def attach_fp8(*weights, is_head=False):
    scaling = Fp8Scaling([str(index) for index in range(len(weights))], torch.device(DEVICE), caches_weights=True)
    for index, weight in enumerate(weights):
        set_matmul_backend(weight, Fp8MatmulBackend(scaling, index, is_head))
    return scaling


def run_step(scaling, function):
    scaling.begin_step()
    results = function()
    assert scaling.update_history(scaling.end_step())
    return results


@pytest.mark.parametrize("row_count", [37, 64])
def test_a_linear_layer_equals_torchaos(row_count):
    float8 = pytest.importorskip("torchao.float8")
    x, weight, bias, dy = make_random_tensors((row_count, 48), (80, 48), (80,), (row_count, 80), dtype=torch.bfloat16)
    layers = torch.nn.Sequential(torch.nn.Linear(48, 80))
    config = float8.Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True)
    float8.convert_to_float8_training(layers, config=config)

    def get_results(function):
        y = function(x, weight, bias)
        return y.detach(), *torch.autograd.grad(y, [x, weight, bias], dy)

    expected = get_results(lambda x, w, b: torch.func.functional_call(layers, {"0.weight": w, "0.bias": b}, x))
    unrounded = get_results(F.linear)
    scaling = attach_fp8(weight)
    for _ in (ScalingMode.CURRENT, ScalingMode.DELAYED):
        actual = run_step(scaling, lambda: get_results(apply_linear))
        assert get_max_error(map(compute_relative_error, actual, expected)) < 2 * 2**-9
        assert all(0.01 < error < 0.08 for error in map(compute_relative_error, actual[:3], unrounded))
    assert torch.equal(get_results(apply_linear)[0], unrounded[0]), "matmuls outside a step must run in 16 bits"


def test_weight_with_an_unaligned_dimension_stays_in_16_bits():
    weight = torch.zeros(80, 50)
    attach_fp8(weight).begin_step()
    assert not isinstance(get_matmul_backend(weight), Fp8MatmulBackend)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(64, 128), (75, 208)])
def test_the_cast_writes_torchs_bytes_in_both_layouts(triton_kernels, shape, dtype):
    x = make_random_tensors(shape)[0].detach()
    x[3, 5] = -30000  # saturates
    slot = make_slot(torch.tensor(8.0, device=DEVICE))
    actual = quantize(x, Fp8Target(slot, dtype, True, True))
    limit = torch.finfo(dtype).max
    expected = (x.float() * 8).clamp(-limit, limit).to(dtype).view(torch.uint8)
    assert torch.equal(actual.row_major.view(torch.uint8), expected)
    assert torch.equal(actual.transposed.view(torch.uint8), F.pad(expected.T, (0, -len(x) % 16)))
    assert slot[AMAX] == x.abs().max() and actual.inverse_scale == 1 / 8
    x[0, 0] = math.nan
    assert quantize(x, Fp8Target(slot, dtype, True, False)).row_major.float()[0, 0].isnan() and slot[AMAX].isnan()


def test_a_corrupt_transposed_copy_falls_back_to_one_store_per_kernel(triton_kernels, monkeypatch):
    from fivefold.kernels.cuda import quantize as kernels
    from fivefold.kernels.cuda.tiles import add_single_store_fallback

    launch = kernels.quantize[0]

    def launch_with_ptxas_fault(x, target):
        result = launch(x, target)
        if target.row_major and target.transposed:
            result.transposed.view(torch.uint8)[1, 2] ^= 1
        return result

    monkeypatch.setattr(kernels, "quantize", add_single_store_fallback(launch_with_ptxas_fault))
    checked = triton_dispatch.replaced_on_cuda("quantize.quantize")(quantize.__wrapped__)
    x = make_random_tensors((32, 48))[0].detach()
    result = checked(x, Fp8Target(make_slot(torch.tensor(8.0, device=DEVICE)), torch.float8_e4m3fn, True, True))
    assert result.has_equal_layouts() and compute_relative_error(result.dequantize(), x) < 0.04


@pytest.mark.parametrize(("is_grouped", "recomputes"), [(False, False), (False, True), (True, False)])
def test_an_mlp_with_fused_casts_equals_separate_casts(triton_kernels, is_grouped, recomputes):
    group_count = 2 if is_grouped else 1
    x, up, down, dy = make_random_tensors((48, 32), (group_count * 96, 32), (group_count * 32, 48), (48, 32))
    group_ends = torch.tensor([16, 48], dtype=torch.int32, device=DEVICE) if is_grouped else None

    def get_results():
        y = apply_mlp(x, up, None, down, MlpOptions("silu", True, recomputes, group_ends))
        return y.detach(), *torch.autograd.grad(y, [x, up, down], dy)

    unrounded = get_results()
    scaling = attach_fp8(up, down)
    with enable_compilation(False):
        run_step(scaling, get_results)
        expected = run_step(scaling, get_results)
    actual = run_step(scaling, get_results)
    assert (
        get_max_error(map(compute_relative_error, actual, expected)) < 0.03
    )  # a few values round to the adjacent fp8 value
    assert all(0.02 < error < 0.15 for error in map(compute_relative_error, actual, unrounded))


def test_the_heads_loss_is_exact_and_its_gradients_are_close(triton_kernels):
    x, weight = make_random_tensors((40, 32), (16 * 9 + 3, 32))
    targets = torch.arange(40, device=DEVICE) * 146 // 39
    x = x.detach() / 4
    leaves = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    losses = F.cross_entropy(leaves[0] @ leaves[1].T, targets, reduction="none")
    expected = torch.autograd.grad(losses.sum(), leaves)
    accumulator = GradientAccumulator(weight)
    scaling = attach_fp8(weight, is_head=True)
    for _ in (ScalingMode.CURRENT, ScalingMode.DELAYED):
        result = run_step(scaling, lambda: compute_head_loss(x, weight, targets, torch.ones(40, device=DEVICE)))
        assert compute_relative_error(result.losses, losses.detach()) < 1e-3
        assert all(
            0.003 < error < 0.04
            for error in map(compute_relative_error, (result.input_grad, accumulator.pop_gradient()), expected)
        )


@pytest.mark.parametrize("role", list(OperandRole))
@pytest.mark.parametrize("seed", range(3))
def test_a_delayed_scale_is_a_power_of_two_and_is_rejected_outside_its_range(role, seed):
    history = 10 ** torch.empty(3).uniform_(-9, 4, generator=torch.Generator().manual_seed(seed))
    _, margin_bits, max_unused_bits = FP8_FORMATS[role]

    def is_accepted(factor):
        scaling = Fp8Scaling(["matrix"], torch.device("cpu"), caches_weights=True)
        scaling.load_state_dict({"matrix": history.tolist()})
        scaling.begin_step()
        assert (scaling.slots[..., :2].frexp().mantissa == 0.5).all()
        scaling.slots[0, :, AMAX] = history
        scaling.slots[0, role, AMAX] *= factor
        return scaling.update_history(scaling.end_step())

    assert is_accepted(0.99 * 2**margin_bits) and is_accepted(2.0**-max_unused_bits) and is_accepted(0)
    assert not any(map(is_accepted, [2.01 * 2**margin_bits, 0.99 * 2.0**-max_unused_bits, math.inf, math.nan]))


def test_a_step_that_saturates_is_run_again_with_current_scales(monkeypatch):
    monkeypatch.setattr(eight_bit, "check_precision_supported", lambda *_: None)
    worker = Worker(
        tiny.make_job("llama", ALIGNED_OVERRIDES, precision="fp8"), DistributedContext(RankInfo(), torch.device("cpu"))
    )
    state_io.load_weights(worker.backend, None)
    batches = worker.build_micro_batches(lambda indices: make_ragged_rows(worker.job, indices), range(5))
    expected = worker.backend.compute_gradients(batches)
    scaling = worker.backend.fp8_scaling
    history = scaling.state_dict()
    scaling.load_state_dict({name: [amax / 100 for amax in values] for name, values in history.items()})
    assert worker.backend.compute_gradients(batches) == expected
    assert scaling.state_dict() == history


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_run_resumes_exactly(family, tmp_path, monkeypatch):
    monkeypatch.setattr(eight_bit, "check_precision_supported", lambda *_: None)
    run_config = tiny.make_run_config(
        tmp_path, family, model={"overrides": ALIGNED_OVERRIDES}, schedule={"name": "constant"}, steps=5
    )
    run_config |= {"precision": "fp8", "device": DEVICE, "deterministic": True, "compile": HAS_FP8}
    resumed = run_config | {"output": str(tmp_path / "resumed")}
    for config in (run_config, resumed | {"steps": 2}, resumed):
        fivefold.train(config)
    assert read_metrics(resumed, "grad_norm") == read_metrics(run_config, "grad_norm")
    assert read_metrics(run_config)[-1] < read_metrics(run_config)[0] - 0.3
