"""Model families with plain PyTorch blocks: gradients under each layout, tools, and rejected declarations."""

import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from layout_comparison import make_case
from models import custom_blocks
from models.custom_blocks import CONV_LLAMA, MIXED_LLAMA, PLAIN_LLAMA, PlainMlp
from safetensors.torch import load_file

import fivefold
from fivefold import LayerBlocks, LinearDeclaration, ParameterDeclaration
from fivefold.checkpoint import convert, open_checkpoint
from fivefold.distributed.launch import launch_local_ranks
from fivefold.kernels.compilation import fuse_kernel
from fivefold.models.families import MODEL_FAMILIES
from fivefold.models.transformer import Transformer
from fivefold.planner.cluster import load_builtin_cluster
from fivefold.planner.parameter_counts import count_layer_parameters
from fivefold.planner.workload import Workload
from fivefold.tools.generation import IncrementalDecoder, load_model
from fivefold.utils.errors import UserError

SMALL_MICRO_BATCHES = {"batch": {"global_size": 5, "micro_size": 2}}
LORA = {"model": {"lora": {"rank": 3, "dropout": 0.2}}}
CASES = {
    "example-zero3": (CONV_LLAMA, {"dp": 2, "zero": 3}, SMALL_MICRO_BATCHES),
    "example-tp": (CONV_LLAMA, {"tp": 2}, {}),
    "example-pp": (CONV_LLAMA, {"pp": 2}, SMALL_MICRO_BATCHES),
    "example-zero-bubble": (CONV_LLAMA, {"pp": 2, "schedule": "zero_bubble"}, SMALL_MICRO_BATCHES),
    "example-lora-tp": (CONV_LLAMA, {"tp": 2}, LORA),
    "plain-zero3-recompute": (PLAIN_LLAMA, {"dp": 2, "zero": 3}, {"recompute": "full"}),
    "plain-tp": (PLAIN_LLAMA, {"tp": 2}, {"recompute": "selective"}),
    "plain-tp-replicated-residual": (PLAIN_LLAMA, {"tp": 2, "sequence_parallel": False}, {}),
    "plain-ring": (PLAIN_LLAMA, {"cp": 2, "zero": 2}, {}),
    "plain-ulysses": (PLAIN_LLAMA, {"cp": 2, "context": "ulysses"}, {}),
    "output-norms-tp": (MIXED_LLAMA | {"attention_bias": True, "mlp_bias": True}, {"tp": 2}, {}),
}


@pytest.fixture(scope="module", autouse=True)
def registered_families():
    builtin_names = set(MODEL_FAMILIES)
    custom_blocks.register_families()
    yield
    for name in set(MODEL_FAMILIES) - builtin_names:
        MODEL_FAMILIES.unregister(name)


@pytest.fixture(scope="module")
def layout_errors():
    cases = {
        name: make_case("llama", parallel, overrides, steps=2, **settings)
        for name, (overrides, parallel, settings) in CASES.items()
    }
    return launch_local_ranks(partial(custom_blocks.compare_cases, cases), 2, preload=("layout_comparison",))


def make_run_config(directory, overrides, **settings):
    run_config = tiny.make_run_config(directory, compile=False, **{"steps": 2} | settings)
    run_config["model"]["overrides"] = overrides
    return run_config


def register_mlp(block):
    family = custom_blocks.make_family(*[LayerBlocks(mlp=block)] * 3)
    fivefold.register_model_family("test_family", family, replace=True)
    return {"model_type": "test_family"}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_fp64_reference(layout_errors, name):
    assert all(error < 1e-5 for error in layout_errors[name].values()), layout_errors[name]


def test_trained_model_resumes_exports_and_generates(tmp_path):
    monitor = {"every": 1, "quantiles": [0.5]}
    fivefold.train(make_run_config(tmp_path, CONV_LLAMA, monitor=monitor, schedule={"name": "constant"}))
    with pytest.raises(UserError, match="layer_blocks differs"):
        fivefold.train(make_run_config(tmp_path, CONV_LLAMA | {"conv_kernel_size": 2}, schedule={"name": "constant"}))
    result = fivefold.train(make_run_config(tmp_path, CONV_LLAMA, steps=3, schedule={"name": "constant"}))
    convert(result.checkpoint, tmp_path / "exported", "hf")
    model = load_model(open_checkpoint(str(tmp_path / "exported")), torch.device("cpu"))
    tensors = {name: tensor.double() for name, tensor in load_file(tmp_path / "exported/model.safetensors").items()}
    decoder = IncrementalDecoder(model, torch.device("cpu"))
    decoder.compute_next_logits([5, 6, 7])
    expected = custom_blocks.compute_conv_llama_logits(tensors, torch.tensor([5, 6, 7, 8]))[-1]
    torch.testing.assert_close(decoder.compute_next_logits([8]).double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("overrides", [CONV_LLAMA, PLAIN_LLAMA])
def test_planner_counts_declared_parameters(overrides):
    job = tiny.make_job("llama", overrides)
    workload = Workload.from_config(job.config, job.architecture, load_builtin_cluster("h100"), 1)
    for layer, kind in zip(Transformer(job.architecture).layers, workload.layer_kinds, strict=True):
        dense_pool, _ = count_layer_parameters(workload, 1, 1, kind)
        assert dense_pool.total == sum(parameter.numel() for parameter in layer.parameters())


def test_unsupported_layout_names_the_block():
    with pytest.raises(UserError, match=r"parallel.cp is 2, but block GatedConvolution"):
        tiny.make_job("llama", CONV_LLAMA, parallel={"cp": 2})
    with pytest.raises(UserError, match=r"does not divide conv.in_proj of block GatedConvolution"):
        tiny.make_job("llama", CONV_LLAMA | {"conv_channels": 21}, parallel={"tp": 2})


@dataclass(frozen=True)
class DropoutBlock(fivefold.Block):
    declarations: tuple

    def declare_parameters(self):
        return self.declarations

    def forward(self, x, context):
        return torch.nn.functional.dropout(x)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (DropoutBlock((ParameterDeclaration("kernel", (2, 1, 3)),)), "only non-empty vectors and matrices"),
        (DropoutBlock((ParameterDeclaration("scale", (4,), tp_split="columns"),)), "has tp_split='columns'"),
        (DropoutBlock((LinearDeclaration("up", 24, 24, "rows"),)), "output projection needs tp_split='columns'"),
        (DropoutBlock((LinearDeclaration("self_attn.q_proj", 24, 24),)), "self_attn.q_proj more than once"),
        (DropoutBlock([]), "frozen dataclass with hashable fields"),
        (PlainMlp, "must be an instance"),
        (DropoutBlock(()), "draws random numbers"),
    ],
)
def test_invalid_block_is_rejected(tmp_path, block, message):
    with pytest.raises(UserError, match=message):
        fivefold.train(make_run_config(tmp_path, register_mlp(block)))


def test_fused_function_rejects_an_argument_that_requires_grad():
    double = fuse_kernel(lambda x: 2 * x)
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="argument 0 requires grad"):
        double(x)
    with torch.no_grad():
        assert double(x).tolist() == [2, 2]


def get_losses(run_config):
    fivefold.train(run_config)
    return [record["loss"] for record in tiny.read_jsonl(Path(run_config["output"], "metrics.jsonl"))]


@pytest.mark.parametrize(
    ("overrides", "settings", "tolerance"),
    [
        (PLAIN_LLAMA, {"precision": "bf16"}, 2e-2),
        (CONV_LLAMA, {"precision": "bf16"}, 2e-2),
        pytest.param(CONV_LLAMA, {"device": "xla"}, 1e-4, marks=pytest.mark.slow),
        pytest.param(PLAIN_LLAMA, {"device": "xla"}, 1e-4, marks=pytest.mark.slow),
    ],
)
def test_losses_match_fp32_pytorch(tmp_path, overrides, settings, tolerance):
    expected = get_losses(make_run_config(tmp_path, overrides))
    actual = get_losses(make_run_config(tmp_path, overrides, output=str(tmp_path / "other"), **settings))
    assert actual == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
def test_example_runs_as_a_script_and_as_a_plugin(tmp_path):
    example_path = str(custom_blocks.EXAMPLE_PATH)
    overrides = ["parallel.dp=2", "parallel.zero=3", "steps=8", "compile=false", "device=cpu"]
    subprocess.run([sys.executable, example_path, tmp_path, *overrides], check=True)
    losses = [record["loss"] for record in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert losses[-1] < losses[0] - 0.5
    command = [sys.executable, "-m", "fivefold", "--plugin", example_path, "generate", tmp_path / "run"]
    assert subprocess.check_output([*command, "--prompt", "import", "--max-tokens", "3"]).startswith(b"import")
