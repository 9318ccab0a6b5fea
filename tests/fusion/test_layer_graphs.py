"""Compares graph replay of fused layers with eager execution. Without a GPU, the graphs are emulated."""

import copy

import emulated_graphs
import pytest
import tiny
import torch
import transformers
from tolerances import find_mismatched_tensors

import fivefold
from fivefold.backends import eight_bit
from fivefold.fusion import layer_graphs
from fivefold.utils.errors import UserError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 2e-2 if DEVICE == "cuda" else 1e-6  # on a GPU, some bf16 sums have no fixed order
pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:CUDA graphs are off")]


@pytest.fixture(autouse=True)
def emulate_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        emulated_graphs.emulate_graphs(monkeypatch.setattr)
        monkeypatch.setattr(layer_graphs, "has_flash_kernel", lambda *_: True)
        monkeypatch.setattr(eight_bit, "check_precision_supported", lambda *_: None)


def make_model(family):
    torch.manual_seed(0)
    settings = (tiny.MODELS | tiny.ENCODERS)[family] | {"num_hidden_layers": 2}
    settings |= {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64, "intermediate_size": 96}
    model_class = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return model_class.from_config(transformers.AutoConfig.for_model(**settings)).to(DEVICE).train()


def make_batch(seed):
    """Return rows of varying lengths that are padded to the same token count."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, 257, (2, 16), generator=generator)
    mask = torch.arange(16) < torch.randint(10, 16, (2, 1), generator=generator)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
    torch.manual_seed(seed)  # dropout
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def compute_loss(model, seed):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        return model(**make_batch(seed)).loss


def get_replay_count(model):
    return model.base_model._fusion.graphs.replay_count


@pytest.mark.parametrize("family", ["mistral", "gpt2", "bert"])
def test_replayed_layers_give_the_same_gradients_in_any_order_of_passes(family):
    def train(model):
        next(parameter for name, parameter in model.named_parameters() if ".1." in name).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for seed in range(4):
            optimizer.zero_grad()
            compute_loss(model, seed).backward()
            optimizer.step()
        first, second = compute_loss(model, 4), compute_loss(model, 5)
        first.backward()
        second.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}

    model = fivefold.fuse(make_model(family))
    assert not find_mismatched_tensors(
        train(model), train(fivefold.fuse(make_model(family), cuda_graphs=False)), TOLERANCE
    )
    assert get_replay_count(model) == 4 and get_replay_count(copy.deepcopy(model)) == 0


def test_a_replaced_parameter_is_not_read_from_its_old_address():
    model = fivefold.fuse(make_model("llama"))
    for seed in range(3):
        compute_loss(model, seed).backward()
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = torch.randn_like(weight)
    expected = compute_loss(fivefold.fuse(copy.deepcopy(model), cuda_graphs=False), 3)
    assert compute_loss(model, 3).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_an_engine_replays_its_fused_model(precision):
    if precision == "fp8" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")

    def train(**settings):
        config = {"device": DEVICE, "compile": False, "optimizer": {"name": "sgd", "lr": 0.1}} | settings
        engine = fivefold.Engine(make_model("llama"), config)
        norms = []
        for seeds in ([0], [1], [2], [3], [4, 5]):
            for seed in seeds:
                engine.backward(engine(**make_batch(seed)).loss)
            norms.append(engine.step().grad_norm)
        engine.close()
        return norms, engine.module

    norms, model = train(precision=precision)
    assert get_replay_count(model) == 4
    expected = train(precision=precision, cuda_graphs=False)[0]
    assert norms[:-1] == pytest.approx(expected[:-1], rel=TOLERANCE)
    # A replay adds a finished fp32 term to the bucket. Uncaptured, fp8 rounds that term to bf16 first.
    assert norms[-1] == pytest.approx(expected[-1], rel=max(TOLERANCE, 2**-9 if precision == "fp8" else 0))
    if precision == "fp8":
        bf16_norms = train(precision="bf16", cuda_graphs=False)[0]
        assert norms == pytest.approx(bf16_norms, rel=0.05) and norms != bf16_norms


def test_an_engine_refuses_fp8_for_a_module_that_it_cannot_fuse(monkeypatch):
    monkeypatch.setattr(eight_bit, "check_precision_supported", lambda *_: None)
    with pytest.raises(UserError, match="precision: fp8 needs a transformers model"):
        fivefold.Engine(torch.nn.Linear(16, 16), {"precision": "fp8"})
