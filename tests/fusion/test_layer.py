"""Compares `TransformerLayer` with `nn.TransformerEncoderLayer` in fp64 and with transformers' `BertLayer`."""

import copy
import gc

import pytest
import torch
import transformers
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.bert.modeling_bert import BertLayer

from fivefold import TransformerLayer, UserError
from fivefold.kernels.compilation import enable_compilation
from fivefold.tools.verification import compute_relative_errors

MEMORY_OPTIONS = ("invert_norm", "recompute_activation", "recompute_attention")
NO_DROPOUT = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
TORCH_NAMES = {
    "qkv.": "self_attn.in_proj_",
    "out.": "self_attn.out_proj.",
    "up.": "linear1.",
    "down.": "linear2.",
    "attention_norm.": "norm1.",
    "mlp_norm.": "norm2.",
}


@pytest.fixture(autouse=True)
def set_seed_and_disable_compilation():
    torch.manual_seed(0)
    with enable_compilation(False):
        yield


def make_layer(**options):
    layer = TransformerLayer(32, 4, 48, init_std=0.2, eps=1e-5, **options)
    for parameter in layer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    for norm in (layer.attention_norm, layer.mlp_norm):
        norm.weight.data[:3] = torch.tensor([0, 1e-6, -1e-3])
    return layer


def get_torch_name(name):
    module, parameter_name = name.split(".")
    return TORCH_NAMES[module + "."] + parameter_name


def compute_results(function, parameters, x, token_mask):
    x = x.clone().requires_grad_()
    y = function(x) * token_mask[..., None]
    output_grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    gradients = torch.autograd.grad(y, [x, *parameters.values()], output_grad)
    return dict(zip(["y", "x", *parameters], [y.detach(), *gradients], strict=True))


def compute_torch_results(layer, x, token_mask, dtype, activation="gelu"):
    architecture = layer.architecture
    reference = nn.TransformerEncoderLayer(32, 4, 48, 0.0, activation, 1e-5, True, not architecture.post_norm)
    reference.load_state_dict({get_torch_name(name): value for name, value in layer.state_dict().items()})
    reference.to(dtype)
    causal_mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1) if architecture.is_causal else None
    parameters = {name: reference.get_parameter(get_torch_name(name)) for name, _ in layer.named_parameters()}
    return compute_results(lambda x: reference(x, causal_mask, ~token_mask), parameters, x.to(dtype), token_mask)


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("memory_options", [(), *zip(MEMORY_OPTIONS), MEMORY_OPTIONS], ids="+".join)
@pytest.mark.parametrize(
    ("batch_size", "length", "causal", "dtype"),
    [
        (3, 21, False, torch.float32),
        (1, 509, False, torch.float32),
        (5, 119, True, torch.float32),
        (3, 119, False, torch.bfloat16),
        (7, 21, True, torch.float16),
    ],
)
def test_output_and_gradients_match_fp64(pre_norm, memory_options, batch_size, length, causal, dtype):
    layer = make_layer(
        pre_norm=pre_norm, causal=causal, dtype=dtype, **NO_DROPOUT, **dict.fromkeys(memory_options, True)
    )
    x, token_mask = torch.randn(batch_size, length, 32).to(dtype), torch.ones(batch_size, length, dtype=torch.bool)
    token_mask[1:, 1:] = torch.rand(batch_size - 1, length - 1) < 0.7
    expected = compute_torch_results(layer, x, token_mask, torch.float64)
    errors = compute_relative_errors(
        compute_results(lambda x: layer(x, token_mask), dict(layer.named_parameters()), x, token_mask), expected
    )
    baseline_errors = compute_relative_errors(compute_torch_results(layer, x, token_mask, dtype), expected)
    assert all(
        error < (1e-5 if dtype == torch.float32 else 2 * baseline_errors[name]) for name, error in errors.items()
    ), errors


def test_autocast_computes_in_bf16_and_gives_fp32_gradients():
    layer, x, token_mask = make_layer(**NO_DROPOUT), torch.randn(3, 21, 32), torch.ones(3, 21, dtype=torch.bool)
    actual = compute_results(
        torch.autocast("cpu", torch.bfloat16)(layer.forward), dict(layer.named_parameters()), x, token_mask
    )
    assert {value.dtype for value in actual.values()} == {torch.float32}
    assert (
        1e-4
        < max(compute_relative_errors(actual, compute_torch_results(layer, x, token_mask, torch.float64)).values())
        < 3e-2
    )


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("saves_memory", [False, True])
def test_backward_reuses_the_forward_dropout_mask(pre_norm, saves_memory):
    layer = make_layer(
        pre_norm=pre_norm, attention_dropout=0.3, hidden_dropout=0.3, **dict.fromkeys(MEMORY_OPTIONS, saves_memory)
    )
    x, direction, output_grad = torch.randn(3, 3, 21, 32)

    def compute_loss(x, seed=5):
        torch.manual_seed(seed)
        return (layer(x).double() * output_grad).sum()

    (gradient,) = torch.autograd.grad(compute_loss(x.requires_grad_()), x)
    finite_difference = (compute_loss(x + 2e-3 * direction) - compute_loss(x - 2e-3 * direction)) / 4e-3
    assert finite_difference.item() == pytest.approx((gradient * direction).sum().item(), rel=2e-3)
    assert compute_loss(x) == compute_loss(x) != compute_loss(x, seed=6)
    layer.eval()
    assert compute_loss(x) == compute_loss(x, seed=6)


def test_each_dropout_has_its_rate():
    layer = TransformerLayer(64, 1, pre_norm=True, attention_dropout=0.0, hidden_dropout=0.25, init_std=0.0)
    x = torch.zeros(500, 1, 64)
    layer.down.bias.data += 1
    assert layer(x).unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (layer(x) == 0).double().mean() == pytest.approx(0.25, abs=0.01)
    # With one key, a head's output is the value vector or zero.
    layer = TransformerLayer(64, 64, pre_norm=True, attention_dropout=0.1, hidden_dropout=0.0, init_std=0.0)
    layer.qkv.bias.data += 1
    layer.out.weight.data = torch.eye(64)
    assert layer(x).unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert (layer(x) == 0).double().mean() == pytest.approx(0.1, abs=0.007)


def test_output_projection_init_std_scales_with_depth():
    layer = TransformerLayer(256, 4, depth=8)
    stds = [linear.weight.std().item() for linear in (layer.qkv, layer.up, layer.out, layer.down)]
    assert stds == pytest.approx([0.02, 0.02, 0.005, 0.005], rel=0.02)


def make_bert_layer(**settings):
    return BertLayer(transformers.BertConfig(attn_implementation="sdpa", **settings))


def test_it_loads_a_bert_layer():
    reference = make_bert_layer(hidden_size=32, num_attention_heads=4, intermediate_size=48).eval()
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    x = torch.randn(3, 21, 32)
    torch.testing.assert_close(
        copy.deepcopy(TransformerLayer(32, 4, 48).load_weights(reference)).eval()(x), reference(x)
    )
    with pytest.raises(UserError, match=r"intermediate.dense.weight has shape \[48, 32\]"):
        TransformerLayer(32, 4).load_weights(reference)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_it_loads_deepspeeds_weights(pre_norm):
    """DeepSpeed's kernel needs CUDA. Its source applies norm_w first under pre-norm and last under post-norm."""
    source = make_layer(pre_norm=pre_norm, **NO_DROPOUT)
    inner_norm, outer_norm = (
        (source.mlp_norm, source.attention_norm) if pre_norm else (source.attention_norm, source.mlp_norm)
    )
    modules = {"attn_qkv": source.qkv, "attn_o": source.out, "inter_": source.up, "output_": source.down}
    modules |= {"attn_n": inner_norm, "norm_": outer_norm}
    deepspeed_weights = {
        prefix + parameter_name[0]: value
        for prefix in modules
        for parameter_name, value in modules[prefix].state_dict().items()
    }
    layer = make_layer(pre_norm=pre_norm, activation="gelu_new", **NO_DROPOUT).load_weights(deepspeed_weights)
    x, token_mask = torch.randn(3, 21, 32), torch.ones(3, 21, dtype=torch.bool)
    expected = compute_torch_results(source, x, token_mask, torch.float32, nn.GELU("tanh"))["y"]
    torch.testing.assert_close(layer(x), expected)
    with pytest.raises(UserError, match="tanh"):
        make_layer().load_weights(deepspeed_weights)


class StorageTracker(TorchDispatchMode):
    """Records every allocated storage, including those retained outside autograd's saved tensors."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result


def measure_activation_bytes(layer):
    """Return the bytes of the input and of all live storages after forward, excluding parameters and the output."""
    with StorageTracker() as tracker:
        y = layer.bfloat16()(torch.randn(2, 128, 768, dtype=torch.bfloat16, requires_grad=True))
    gc.collect()
    excluded_storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in (y, *layer.parameters())}
    return sum(
        size for storage, size in tracker.storages.items() if not storage.expired() and storage not in excluded_storages
    )


@pytest.mark.parametrize("pre_norm", [False, True])
def test_memory_options_retain_at_most_40_percent_of_bert_activation_bytes(pre_norm):
    fused_bytes = measure_activation_bytes(
        TransformerLayer(768, 12, pre_norm=pre_norm, **dict.fromkeys(MEMORY_OPTIONS, True)).bfloat16()
    )
    reference_bytes = measure_activation_bytes(make_bert_layer().bfloat16())
    print(f"{fused_bytes / reference_bytes:.0%} of {reference_bytes / 256:,.0f} bytes a token")
    assert fused_bytes <= 0.4 * reference_bytes


def test_invalid_argument_error_names_the_cause():
    with pytest.raises(UserError, match=r"\(5\) must divide"):
        TransformerLayer(32, 5)
    with pytest.raises(UserError, match="additive"):
        make_layer()(torch.randn(2, 5, 32), torch.zeros(2, 1, 1, 5))
    with pytest.raises(UserError, match=r"\[batch, seq, 32\]"):
        make_layer()(torch.randn(5, 32))
    assert not make_layer()(torch.randn(2, 5, 32), torch.zeros(2, 5)).any()
