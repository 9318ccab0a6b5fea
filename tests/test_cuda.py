"""End-to-end training steps on GPUs. The CUDA tests of individual kernels are in tests/kernels."""

import copy
import json

import pytest
import tiny
import torch
import transformers
from tolerances import find_mismatched_tensors
from training import gpu_launch
from training.process_helpers import read_metrics, run_command

import fivefold

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
MODEL_OVERRIDES = {"hidden_size": 128, "num_hidden_layers": 2}


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "qwen3-moe", "bert"])
def test_fp32_gradients_match_the_reference(family, tmp_path):
    assert fivefold.verify(tiny.make_run_config(tmp_path, family, device="cuda")).passed


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("llama", {"offload": "optimizer"}),
        ("llama", {"dp": 2, "zero": 3, "offload": "parameters"}),
        ("gpt2", {"dp": 2, "zero": 1, "tp": 2}),
        ("llama", {"dp": 2, "zero": 2, "pp": 2, "schedule": "zero_bubble"}),
        ("gpt2", {"pp": 3}),
        ("bert", {"cp": 2, "context": "ulysses"}),
        ("mixtral", {"cp": 2, "ep": 2, "zero": 3}),
    ],
    ids=str,
)
def test_a_layout_gives_the_references_gradients(family, parallel, tmp_path):
    assert gpu_launch.verify_on_gpus(
        tiny.make_run_config(tmp_path, family, device="cuda", parallel=parallel, batch={"micro_size": 1})
    ).passed


def test_context_parallel_run_resumes_on_one_gpu(tmp_path):
    run = tiny.make_run_config(tmp_path, "gpt2", schedule={"name": "constant"}, monitor={"quantiles": [0.5]})
    fivefold.train(reference_run := run | {"output": str(tmp_path / "cpu")})
    run |= {"device": "cuda", "precision": "bf16"}
    gpu_launch.train_on_gpus(run | {"steps": 3, "parallel": {"cp": 2, "zero": 3}})
    fivefold.train(run)
    assert read_metrics(run) == pytest.approx(read_metrics(reference_run), rel=0.003)
    assert read_metrics(run, "grad_norm") == pytest.approx(read_metrics(reference_run, "grad_norm"), rel=0.03)


@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("mixtral", "bf16"), ("distilbert", "fp16")])
def test_compiled_run_matches_cpu_and_resumes_exactly(family, precision, tmp_path):
    def train(output, **settings):
        run = tiny.make_run_config(
            tmp_path, family, model={"overrides": MODEL_OVERRIDES}, schedule={"name": "constant"}
        )
        return fivefold.train(run | {"output": tmp_path / output} | settings).loss

    gpu_settings = {"device": "cuda", "precision": precision, "compile": True, "deterministic": True}
    uninterrupted_loss = train("whole", **gpu_settings)
    assert uninterrupted_loss == pytest.approx(train("cpu"), rel=0.01)
    train("halves", steps=3, **gpu_settings)
    assert train("halves", **gpu_settings) == uninterrupted_loss


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_a_fused_model_has_transformers_gradients(family):
    model_class = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    model = (
        model_class.from_config(transformers.AutoConfig.for_model(**tiny.get_config_without_dropout(family)))
        .cuda()
        .train()
    )
    ids = torch.randint(4, 257, (3, 21), device="cuda")
    expected = torch.autograd.grad(model(input_ids=ids, labels=ids).loss, list(model.parameters()))
    actual = torch.autograd.grad(fivefold.fuse(model)(input_ids=ids, labels=ids).loss, list(model.parameters()))
    assert not find_mismatched_tensors(dict(enumerate(actual)), dict(enumerate(expected)), 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"name": "muon"}},
        {"optimizer": {"name": "lamb"}, "recompute": "full", "parallel": {"offload": "optimizer"}},
        {"model": {"lora": {"rank": 4, "dropout": 0.1}}, "recompute": "selective"},
        {"data": {"packing": False, "truncate": True}, "z_loss": 1e-4, "monitor": {"every": 2, "quantiles": [0.5]}},
    ],
    ids=["muon", "lamb", "lora", "monitored"],
)
def test_bf16_run_matches_fp32_cpu_run(settings, tmp_path):
    runs = [
        tiny.make_run_config(
            tmp_path, "gpt2", device=device, precision=precision, output=str(tmp_path / precision), **settings
        )
        for device, precision in (("cpu", "fp32"), ("cuda", "bf16"))
    ]
    for run in runs:
        fivefold.train(run)
    assert read_metrics(runs[1]) == pytest.approx(read_metrics(runs[0]), rel=0.003)


def test_the_commands_find_the_gpu(tmp_path):
    run = tiny.make_run_config(
        tmp_path, device="auto", precision="auto", data={"validation": str(tmp_path / "text.txt")}
    )
    trained = fivefold.train(run)
    assert fivefold.evaluate(run).loss == pytest.approx(trained.validation_loss)
    assert fivefold.generate(run["output"], "Line", max_tokens=8).startswith("Line")
    process = run_command("profile", run, "--json", "--steps", 1)
    assert process.exit_code == 0, process.stderr
    profile = json.loads(process.stdout)
    assert profile["peak_bytes"] > 0 and profile["seconds"]["backward"] > 0
    assert "gpu" in {finding["check"] for finding in json.loads(run_command("doctor", "--json").stdout)["findings"]}


@pytest.mark.parametrize("parallel", [{}, {"zero": 3, "offload": "parameters"}], ids=str)
def test_engine_matches_a_pytorch_loop_and_reloads(parallel, tmp_path):
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 1)).cuda()
    settings = {"optimizer": {"name": "sgd", "lr": 0.05, "weight_decay": 0, "clip_norm": 0}, "precision": "fp32"}
    settings |= {"schedule": {"warmup_steps": 0}, "parallel": parallel, "output": str(tmp_path)}
    engine, optimizer = (
        fivefold.Engine(copy.deepcopy(reference), settings),
        torch.optim.SGD(reference.parameters(), 0.05),
    )
    for x in torch.randn(3, 5, 8, device="cuda"):
        engine.backward(engine(x).square().mean())
        engine.step()
        optimizer.zero_grad()
        reference(x).square().mean().backward()
        optimizer.step()
    engine.save(extra={"epoch": 1})
    assert engine.load() == {"epoch": 1}
    assert not find_mismatched_tensors(
        engine.state_dict(), {name: value.cpu() for name, value in reference.state_dict().items()}, 1e-5
    )
    engine.close()


def test_a_deepspeed_script_trains_on_the_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**tiny.MODELS["llama"]))
    ids = torch.randint(4, 257, (2, 32))
    expected = model(input_ids=ids, labels=ids).loss.item()
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    config |= {"optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}
    engine, *_ = fivefold.deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    losses, ids = [], ids.to(engine.device)
    for _ in range(4):
        engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
        engine.step()
        losses.append(loss.item())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    assert ids.device.type == "cuda" and losses[0] == pytest.approx(expected, rel=0.005) and losses[-1] < expected - 0.5


def test_padded_layer_uses_the_same_dropout_mask_as_cpu():
    layer, (x, dy) = fivefold.TransformerLayer(128, heads=2), torch.randn(2, 3, 119, 128)
    mask = torch.arange(119) < torch.tensor([[119], [21], [70]])

    def compute_results(device, dtype):
        torch.manual_seed(0)
        layer_copy = copy.deepcopy(layer).to(device)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            y = layer_copy(x.to(device), mask.to(device))
        return dict(
            enumerate(
                t.detach().float().cpu() for t in (y, *torch.autograd.grad(y, list(layer_copy.parameters()), dy.to(y)))
            )
        )

    assert not find_mismatched_tensors(
        compute_results("cuda", torch.float16), compute_results("cpu", torch.float32), 3e-3
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantiles_match_cpu(dtype):
    def compute_quantiles(x):
        with fivefold.QuantileMonitor(module := torch.nn.Identity(), [0.01, 0.5, 0.99]) as monitor:
            module(x)
        return monitor.results()[""]["input"]

    x = torch.randn(600_001).to(dtype)
    assert compute_quantiles(x.cuda()) == pytest.approx(compute_quantiles(x), rel=0.01)
