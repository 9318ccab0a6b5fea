"""Loss and every gradient against transformers, through the files that it saves and loads."""

import json
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import fivefold
from fivefold.backends import state_io
from fivefold.checkpoint import convert, open_checkpoint
from fivefold.config import load_config
from fivefold.data import SequenceRows
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.transformer import Transformer
from fivefold.tools.generation import IncrementalDecoder, load_model
from fivefold.tools.verification import (
    compute_reference_gradients,
    compute_relative_errors,
    gather_gradients,
    load_initial_tensors,
)
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.training.worker import Worker

CPU = torch.device("cpu")
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
PRETRAINED_OVERRIDES = {"HuggingFaceTB/SmolLM2-135M": {}, "openai-community/gpt2": NO_DROPOUT}


def save_reference_model(family, directory):
    settings = tiny.get_config_without_dropout(family)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(directory)
    return model


def compute_transformers_gradients(model, documents, directory):
    """Run one forward pass per document. MoE gradients are saved to `directory` to get their checkpoint names.

    The softmax is in fp64: in fp32 PyTorch loses the small probabilities of a peaked distribution, which gives a 1%
    error in gpt2's gradients.
    """
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in documents])
    loss = torch.nn.functional.cross_entropy(logits.double(), torch.cat([ids[1:] for ids in documents]))
    loss.backward()
    if not hasattr(model.config, "num_experts_per_tok"):
        return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(directory)
    return loss.item(), load_file(directory / "model.safetensors")


def read_packed_rows(documents, sequence_count, indices):
    tokens = np.concatenate(documents).reshape(sequence_count, -1)
    targets = np.concatenate([[*ids[1:], -100] for ids in documents]).reshape(sequence_count, -1)
    positions = np.concatenate([np.arange(len(ids)) for ids in documents]).reshape(sequence_count, -1)
    return SequenceRows(tokens[indices], targets[indices], positions[indices], np.full(len(indices), tokens.shape[1]))


def compute_worker_gradients(job, read_rows, sequence_count):
    worker = Worker(job, DistributedContext(RankInfo(), CPU))
    state_io.load_weights(worker.backend, open_initial_weights(job))
    metrics = worker.backend.compute_gradients(worker.build_micro_batches(read_rows, range(sequence_count)))
    return metrics.loss, gather_gradients(worker)[0]


def make_job(source, **settings):
    run_config = {"model": {"source": str(source)}, "data": {"seq_len": 64}, "precision": "fp32", "compile": False}
    return Job.from_config(load_config(tiny.merge_configs(run_config, settings)))


@pytest.mark.parametrize("family", tiny.MODELS)
def test_fused_and_reference_gradients_of_packed_documents(family, tmp_path):
    reference_model = save_reference_model(family, tmp_path / "model")
    documents = torch.randint(257, (160,)).index_fill(0, torch.tensor([5, 90]), 3).split([13, 2, 65, 80])
    loss, expected = compute_transformers_gradients(reference_model, documents, tmp_path / "gradients")
    job, read_rows = make_job(tmp_path / "model"), partial(read_packed_rows, documents, 2)
    model = Transformer(job.architecture)
    reference = compute_reference_gradients(job, model, load_initial_tensors(job, model, CPU), read_rows, range(2))
    for actual_loss, actual_gradients in (compute_worker_gradients(job, read_rows, 2), reference):
        assert actual_gradients.keys() == expected.keys()
        assert actual_loss == pytest.approx(loss, rel=1e-6)
        assert max(compute_relative_errors(actual_gradients, expected).values()) < 1e-5
    if not job.architecture.moe:
        assert list(model.parameter_specs) == list(expected)


@pytest.mark.parametrize("name", PRETRAINED_OVERRIDES)
@pytest.mark.usefixtures("reuse_freed_memory")
def test_pretrained_model_gradients_match_transformers(name):
    reference_model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, **PRETRAINED_OVERRIDES[name]
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(tiny.TEXT[:2000], return_tensors="pt").input_ids[0, :192]
    loss, expected = compute_transformers_gradients(reference_model, ids.split([150, 42]), None)
    del reference_model
    actual_loss, actual_gradients = compute_worker_gradients(
        make_job(name, model={"overrides": PRETRAINED_OVERRIDES[name]}),
        partial(read_packed_rows, ids.split([150, 42]), 1),
        1,
    )
    assert actual_loss == pytest.approx(loss, rel=1e-4)
    assert max(compute_relative_errors(actual_gradients, expected).values()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED_OVERRIDES)
def test_fine_tuned_export_reproduces_the_validation_loss(name, shared, tmp_path):
    lines = [line[:400] for line in (shared / "data/wikitext2_test.txt").read_text().splitlines() if len(line) > 400][
        :3
    ]
    (tmp_path / "valid.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    data = {
        "train": str(shared / "data/wikitext2_valid.txt"),
        "validation": str(tmp_path / "valid.jsonl"),
        "seq_len": 160,
    }
    config = {
        "model": {"source": name},
        "data": data,
        "batch": {"global_size": 1},
        "optimizer": {"lr": 2e-5},
        "steps": 3,
    }
    config |= {"output": str(tmp_path / "out"), "precision": "fp32", "compile": False}
    unpacked_config = load_config(config, ["data.packing=false"])
    initial_result = fivefold.evaluate(unpacked_config)
    fivefold.train(config)
    final_result = fivefold.evaluate(unpacked_config)
    assert (
        initial_result.checkpoint == name
        and final_result.checkpoint.endswith("step-3")
        and final_result.loss < initial_result.loss
    )

    convert(str(tmp_path / "out"), str(tmp_path / "hf"), "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    rows = [
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(line, return_tensors="pt").input_ids
        for line in lines
    ]
    with torch.no_grad():
        loss_sum = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    assert final_result.tokens == sum(ids.numel() - 1 for ids in rows)
    assert final_result.loss == pytest.approx(loss_sum / final_result.tokens, rel=1e-5)


@pytest.mark.parametrize(("family", "tp"), [(family, 1) for family in tiny.MODELS] + [("llama", 2)])
def test_an_export_gives_the_same_logits_in_transformers(family, tp, tmp_path):
    """fivefold's logits are decoded incrementally with the key-value cache."""
    fivefold.train(tiny.make_run_config(tmp_path, family, steps=2, parallel={"tp": tp}))
    convert(str(tmp_path / "out"), str(tmp_path / "hf"), "hf")
    reference_model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(loading_info.values())
    ids, decoder = (
        list(tiny.TEXT[:30].encode()),
        IncrementalDecoder(load_model(open_checkpoint(str(tmp_path / "out")), CPU), CPU),
    )
    logits = torch.stack(
        [decoder.compute_next_logits(ids[start:stop]) for start, stop in [(0, 12), (12, 13), (13, 29), (29, 30)]]
    )
    torch.testing.assert_close(
        logits, reference_model(torch.tensor([ids])).logits[0, [11, 12, 28, 29]], atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_16_bit_error_is_at_most_twice_plain_pytorchs(family, precision, tmp_path):
    dtype, documents = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision], torch.randint(257, (2, 64)).unbind()
    _, fp64_gradients = compute_transformers_gradients(save_reference_model(family, tmp_path).double(), documents, None)
    _, pytorch_gradients = compute_transformers_gradients(
        save_reference_model(family, tmp_path).to(dtype), documents, None
    )
    worker = Worker(make_job(tmp_path, precision=precision), DistributedContext(RankInfo(), CPU))
    state_io.load_weights(worker.backend, open_initial_weights(worker.job))
    worker.backend.compute_gradients(worker.build_micro_batches(partial(read_packed_rows, documents, 2), range(2)))
    gradients = {
        name: gradient / worker.backend.loss_scaler.scale for name, gradient in gather_gradients(worker)[0].items()
    }
    pytorch_errors = compute_relative_errors(pytorch_gradients, fp64_gradients)
    assert all(
        error <= 2 * pytorch_errors[name] for name, error in compute_relative_errors(gradients, fp64_gradients).items()
    )
