"""The probe against transformers in one process, and against itself under other layouts."""

import json
import math
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from layout_comparison import gather_weights
from monitor.probe_helpers import (
    QUANTILE_LEVELS,
    create_initialized_worker,
    monitor_sharded_tensor,
    probe_jobs,
    run_probed_steps,
)

from fivefold.distributed.launch import launch_local_ranks
from fivefold.distributed.mesh import MeshAxis
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.compilation import enable_compilation
from fivefold.models.common.inputs import Batch, ModelInputs
from fivefold.monitor import attention_statistics
from fivefold.monitor.probe import SignalProbe
from fivefold.tools.verification import gather_gradients, make_ragged_rows

SINGLE_PROCESS_CONTEXT = DistributedContext(RankInfo(), torch.device("cpu"))
BIN_RELATIVE_WIDTH = 2**-8
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
RAGGED = {"data": {"seq_len": 40, "packing": False}, "batch": {"global_size": 5, "micro_size": 2}}


def flatten_tree(tree, path=()):
    if not isinstance(tree, dict | list):
        return {path: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key: value for name, item in items for key, value in flatten_tree(item, (*path, name)).items()}


def assert_signals_close(actual, expected):
    """Rounding can shift a quantile by at most one histogram bin."""
    actual, expected = flatten_tree(actual), flatten_tree(expected)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key] == pytest.approx(
            value, rel=1.01 * BIN_RELATIVE_WIDTH if key[0] == "quantiles" else 1e-4, abs=1e-9
        ), key


def compute_rms(x):
    return x.double().square().mean().sqrt().item()


class Spy(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.logits, self.expert_indices = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "softmax" and args[0].dim() == 4:
            self.logits.append(args[0].detach())
        if function.__name__ == "topk":
            self.expert_indices.append(result.indices)
        return result

    def compute_signals(self, layer_names):
        signals = defaultdict(dict)
        for index, name in enumerate(layer_names):
            signals["attention_logit"][name] = max(x.max().item() for x in self.logits[index::3])
            entropies = [torch.special.entr(x.double().softmax(3)).sum(3).flatten() for x in self.logits[index::3]]
            signals["attention_entropy"][name] = torch.cat(entropies).mean().item()
            if self.expert_indices:
                counts = torch.cat(self.expert_indices[index::3]).flatten().bincount(minlength=4)
                signals["expert_load"][name] = (counts / counts.sum()).tolist()
        return signals


def load_reference_model(class_name, settings, tensors, directory):
    import transformers
    from safetensors.torch import save_file

    (directory / "config.json").write_text(json.dumps(settings))
    save_file(tensors, directory / "model.safetensors")
    return getattr(transformers, class_name).from_pretrained(directory, attn_implementation="eager")


def iterate_documents(rows):
    """Yields (row, token indices) per document, so that transformers runs without packing or padding."""
    for row, length in enumerate(rows.lengths):
        for token_indices in np.split(np.arange(length), np.flatnonzero(rows.positions[row, :length] == 0)[1:]):
            yield row, token_indices


def compute_reference_signals(family, overrides, tensors, rows, directory):
    model = load_reference_model("AutoModelForCausalLM", tiny.MODELS[family] | overrides, tensors, directory)
    prefix, block = ("transformer.h", "attn") if family == "gpt2" else ("model.layers", "self_attn")
    layer_names, recorded_tensors = [f"{prefix}.{i}" for i in range(3)], defaultdict(list)

    def record_tensors(name, module, args, kwargs, output):
        output = output[0] if isinstance(output, tuple) else output
        recorded_tensors[name, "input"].append((args[0] if args else kwargs["hidden_states"]).detach().flatten(0, -2))
        recorded_tensors[name, "output"].append(output.detach().flatten(0, -2))
        output.register_hook(lambda gradient: recorded_tensors[name, "gradient"].append(gradient.flatten(0, -2)))

    for name in [layer + suffix for layer in layer_names for suffix in ("", f".{block}", ".mlp")]:
        model.get_submodule(name).register_forward_hook(partial(record_tensors, name), with_kwargs=True)
    spy = Spy()
    for row, token_indices in iterate_documents(rows):
        with spy:
            logits = model(torch.from_numpy(rows.input_ids[row, token_indices])[None]).logits[0]
        loss = torch.nn.functional.cross_entropy(
            logits, torch.from_numpy(rows.targets[row, token_indices]), reduction="sum"
        )
        (loss / (rows.targets >= 0).sum()).backward()

    signals = spy.compute_signals(layer_names)
    for (name, kind), parts in recorded_tensors.items():
        x = torch.cat(parts).double()
        name = name.replace("mlp", "block_sparse_moe") if family == "mixtral" else name  # the name in checkpoints
        for key, values in ((kind, x), (f"{kind}_rms", x.square().mean(1).sqrt())):
            exact = {str(q): values.quantile(q, interpolation="lower").item() for q in QUANTILE_LEVELS}
            signals["quantiles"].setdefault(name, {})[key] = exact | {"non_finite": 0}
    return signals


def test_an_encoder_against_transformers(tmp_path):
    job = tiny.make_job("bert", {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}, **RAGGED)
    worker, rows, spy = (
        create_initialized_worker(job, SINGLE_PROCESS_CONTEXT),
        make_ragged_rows(job, np.arange(5)),
        Spy(),
    )
    model = load_reference_model("AutoModelForMaskedLM", tiny.ENCODERS["bert"], gather_weights(worker), tmp_path)
    for row, token_indices in iterate_documents(rows):
        with spy:
            model(
                torch.from_numpy(rows.input_ids[row, token_indices])[None],
                token_type_ids=torch.from_numpy(rows.token_type_ids[row, token_indices])[None],
            )
    with SignalProbe(worker.backend).sample_step() as signals:
        worker.backend.compute_gradients(worker.build_micro_batches(partial(make_ragged_rows, job), range(5)))
    expected = spy.compute_signals([f"bert.encoder.layer.{i}" for i in range(3)])
    assert_signals_close({key: signals[key] for key in expected}, expected)


@pytest.mark.parametrize(
    ("family", "overrides"), [("mistral", {}), ("gpt2", NO_DROPOUT), ("mixtral", {"router_aux_loss_coef": 0.0})]
)
def test_signals_match_transformers(family, overrides, tmp_path):
    job = tiny.make_job(family, overrides, **RAGGED)
    worker = create_initialized_worker(job, SINGLE_PROCESS_CONTEXT)
    for step in range(2):  # the first step makes the biases nonzero
        before = gather_weights(worker)
        with SignalProbe(worker.backend, QUANTILE_LEVELS, ["rms"]).sample_step() as signals:
            metrics = worker.backend.compute_gradients(
                worker.build_micro_batches(partial(make_ragged_rows, job), range(5))
            )
            worker.backend.apply_update(0.02 / 4**step, metrics.grad_norm)
    expected, after = (
        compute_reference_signals(family, overrides, before, make_ragged_rows(job, np.arange(5)), tmp_path),
        gather_weights(worker),
    )
    expected["grad_rms"] = {name: compute_rms(gradient) for name, gradient in gather_gradients(worker)[0].items()}
    expected["update_rms"] = {name: compute_rms(after[name] - before[name]) for name in after}
    expected["param_rms"] = {name: compute_rms(tensor) for name, tensor in after.items()}
    assert_signals_close(signals, expected)


SGD = {"name": "sgd", "lr": 0.3}
SETTINGS = {
    "gpt2": {"optimizer": SGD, "model": {"freeze": ["*.wte.*", "*.1.mlp.c_fc.*"]}} | RAGGED,
    "llama": {"optimizer": {"name": "muon", "lr": 0.01, "eps": 1e-4}, "batch": {"global_size": 3, "micro_size": 1}},
    "bert": {"optimizer": SGD} | RAGGED,
    "qwen3-moe": {"optimizer": {"name": "lamb", "lr": 0.01, "eps": 1e-4}} | RAGGED,
}
LAYOUTS = {
    "zero3-tp": ("gpt2", {"dp": 2, "tp": 2, "zero": 3}, "full"),
    "copied-stream-pp": ("gpt2", {"tp": 2, "pp": 2, "sequence_parallel": False, "schedule": "zero_bubble"}, "none"),
    "ring": ("gpt2", {"cp": 4, "zero": 1}, "selective"),
    "shared-kv-heads": ("llama", {"tp": 4}, "selective"),
    "tied-pp-uneven": ("llama", {"dp": 2, "pp": 2, "zero": 2}, "full"),
    "ulysses-tp": ("llama", {"cp": 2, "tp": 2, "context": "ulysses"}, "full"),
    "encoder-ring-tp": ("bert", {"cp": 2, "tp": 2}, "full"),
    "ep-ring": ("qwen3-moe", {"dp": 2, "cp": 2, "ep": 4, "zero": 3}, "full"),
    "ep-tp": ("qwen3-moe", {"dp": 2, "tp": 2, "ep": 2}, "none"),
}


@pytest.fixture(scope="module")
def four_rank_results():
    """The ranks also check that their signals are equal and that the final weights match an unmonitored run."""
    jobs = {
        name: tiny.make_job(family, parallel=parallel, recompute=recompute, **SETTINGS[family])
        for name, (family, parallel, recompute) in LAYOUTS.items()
    }
    preload = ("monitor.probe_helpers", "torch._dynamo", "torch.distributed.pipelining", "torch.distributed.tensor")
    return launch_local_ranks(partial(probe_jobs, jobs), 4, preload)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_signals(layout, four_rank_results):
    family = LAYOUTS[layout][0]
    sampled, unsampled_signals, _ = run_probed_steps(tiny.make_job(family, **SETTINGS[family]), SINGLE_PROCESS_CONTEXT)
    assert_signals_close(four_rank_results[layout][0], sampled)
    assert_signals_close(four_rank_results[layout][1], unsampled_signals)


def test_the_quantile_monitor_merges_ranks(four_rank_results):
    np.testing.assert_equal(four_rank_results["any module"], monitor_sharded_tensor(0, 1))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_unsampled_step_measurement_matches_sampling(precision):
    job = tiny.make_job("mixtral", precision=precision, **RAGGED)
    worker = create_initialized_worker(job, SINGLE_PROCESS_CONTEXT)
    probe, batches = (
        SignalProbe(worker.backend, QUANTILE_LEVELS),
        worker.build_micro_batches(partial(make_ragged_rows, job), range(5)),
    )
    if precision == "fp16":
        worker.backend.loss_scaler.scale = 2.0**24  # overflows, so the batch is retried
    with probe.sample_step() as sampled:
        metrics = worker.backend.compute_gradients(batches)
    assert worker.backend.loss_scaler.scale < 2**24
    parameter_specs = worker.backend.model.parameter_specs
    squares = [value**2 * math.prod(parameter_specs[name].full_shape) for name, value in sampled["grad_rms"].items()]
    assert math.sqrt(sum(squares)) == pytest.approx(metrics.grad_norm)
    for kinds in sampled["quantiles"].values():
        gradient = kinds.pop("gradient")
        assert gradient["non_finite"] == 0 and 0 < gradient["1.0"] < 1
    assert probe.measure_unsampled_step(batches) == sampled


def test_non_finite_values_point_to_their_layer():
    job = tiny.make_job()
    worker = create_initialized_worker(job, SINGLE_PROCESS_CONTEXT)
    worker.backend.model.layers[1].mlp.down.weight.value.data[0, 0] = math.nan
    with SignalProbe(worker.backend, QUANTILE_LEVELS).sample_step() as signals:
        worker.backend.compute_gradients(worker.build_micro_batches(partial(make_ragged_rows, job), range(5)))
    assert [math.isnan(value) for value in signals["attention_logit"].values()] == [False, False, True]
    assert signals["quantiles"]["model.layers.1.mlp"]["input"]["non_finite"] == 0
    assert signals["quantiles"]["model.layers.1.mlp"]["output"]["non_finite"] == 5 * 24


@pytest.mark.parametrize("seed", range(6))
@enable_compilation(False)
def test_attention_under_any_range_of_keys(seed, monkeypatch):
    monkeypatch.setattr(attention_statistics, "_KEY_CHUNK_SIZE", [4096, 70][seed % 2])
    generator, length = np.random.default_rng(seed), 130 + 37 * seed
    low, high = np.sort(generator.integers(length, size=(2, 2, length)), 0)
    is_real_token = generator.random((2, length)) < 0.8
    q, k = (
        torch.from_numpy(generator.normal(size=(2, length, num_heads, 8)) * 3**seed).float() for num_heads in (6, 2)
    )
    inputs = ModelInputs(Batch(low, low, low, np.where(is_real_token, 0, -1), low), q.device)
    max_logit, entropy, count = attention_statistics.compute_attention_statistics(
        q, k, AttentionOptions(AttentionMask(low, high + 1, length), 0.3), inputs, MeshAxis()
    )
    is_visible = torch.from_numpy((low[..., None] <= np.arange(length)) & (np.arange(length) <= high[..., None]))
    logits = 0.3 * torch.einsum("bqhd,bkhd->bqhk", q.double(), k.double().repeat_interleave(3, 2))
    logits = logits.masked_fill(~is_visible[:, :, None], -math.inf)[is_real_token]
    assert max_logit.item() == pytest.approx(logits.max().item(), rel=1e-5)
    assert (entropy / count).item() == pytest.approx(
        torch.special.entr(logits.softmax(2)).sum(2).mean().item(), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_compiled_path(precision):
    jobs = [
        tiny.make_job(compile=compiled, precision=precision, recompute="full", optimizer=SGD)
        for compiled in (True, False)
    ]
    signals, _, weights = run_probed_steps(jobs[0], SINGLE_PROCESS_CONTEXT)
    assert all(map(torch.equal, weights, run_probed_steps(jobs[0], SINGLE_PROCESS_CONTEXT, is_sampled=False)[2]))
    expected = run_probed_steps(jobs[1], SINGLE_PROCESS_CONTEXT)[0]
    for key in ("attention_logit", "attention_entropy", "grad_rms", "update_rms"):
        assert signals[key] == pytest.approx(expected[key], rel=1e-4 if precision == "fp32" else 8 * BIN_RELATIVE_WIDTH)
