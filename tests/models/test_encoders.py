"""The encoders against transformers: gradients for both tasks, pretrained weights, and exports."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from tolerances import find_mismatched_tensors

import fivefold
from fivefold.backends import state_io
from fivefold.checkpoint import convert
from fivefold.config import load_config
from fivefold.data import SequenceRows, encode_span
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.transformer import Transformer
from fivefold.tools.verification import compute_reference_gradients, gather_gradients, load_initial_tensors
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.training.worker import Worker

MODEL_CLASS_NAMES = {"masked_lm": "AutoModelForMaskedLM", "question_answering": "AutoModelForQuestionAnswering"}
LENGTHS = np.array([21, 40, 7])


def assert_gradients_match(reference_model, source, task, tolerance, overrides=None):
    """Compare fivefold on a batch of three padded rows with transformers on each unpadded row."""
    rng, config = np.random.default_rng(0), reference_model.config
    tokens, positions = rng.integers(min(config.vocab_size, 2000), size=(3, 40)), np.arange(40)
    tokens[0, 3] = config.pad_token_id
    non_padding_mask, spans = positions < LENGTHS[:, None], [(3, 5), (0, 0), (6, 6)]
    token_type_ids = (positions > 4) * non_padding_mask * 1 if getattr(config, "type_vocab_size", 0) > 1 else None
    targets = np.where(non_padding_mask & (rng.random((3, 40)) < 0.3) & (task == "masked_lm"), tokens[::-1], -100)
    if task != "masked_lm":
        targets[:, 0] = [encode_span(*span) for span in spans]
    loss = 0
    for row_index, length in enumerate(LENGTHS):
        arrays = {"input_ids": tokens} | ({} if token_type_ids is None else {"token_type_ids": token_type_ids})
        output = reference_model(
            **{key: torch.from_numpy(array[row_index, None, :length]) for key, array in arrays.items()}
        )
        if task == "masked_lm":
            logits, labels, loss_weight = (
                output.logits[0],
                torch.from_numpy(targets[row_index, :length]),
                1 / (targets >= 0).sum(),
            )
        else:
            logits, labels, loss_weight = (
                torch.cat([output.start_logits, output.end_logits]),
                torch.tensor(spans[row_index]),
                1 / 6,
            )
        loss = loss + torch.nn.functional.cross_entropy(logits.double(), labels, reduction="sum") * loss_weight
    loss.backward()

    run_config = {"task": task, "model": {"source": str(source), "overrides": overrides or {}}, "data": {"seq_len": 40}}
    job = Job.from_config(load_config(run_config | {"precision": "fp32", "compile": False}))
    read_rows, model = (
        SequenceRows(tokens, targets, positions * non_padding_mask, LENGTHS, token_type_ids).select_rows,
        Transformer(job.architecture),
    )
    worker = Worker(job, DistributedContext(RankInfo(), torch.device("cpu")))
    state_io.load_weights(worker.backend, open_initial_weights(job))
    results = [
        (
            worker.backend.compute_gradients(worker.build_micro_batches(read_rows, range(3))).loss,
            gather_gradients(worker)[0],
        )
    ]
    if not overrides:
        results.append(
            compute_reference_gradients(
                job, model, load_initial_tensors(job, model, worker.device), read_rows, range(3)
            )
        )
    expected = {model.aliases.get(name, name): parameter.grad for name, parameter in reference_model.named_parameters()}
    assert (
        list(model.parameter_specs) == list(expected) or config.model_type == "xlm-roberta"
    )  # xlm-roberta registers its head parameters first
    for actual_loss, gradients in results:
        assert actual_loss == pytest.approx(loss.item(), rel=tolerance)
        assert not find_mismatched_tensors(gradients, expected, tolerance)


@pytest.mark.parametrize("task", MODEL_CLASS_NAMES)
@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_fused_and_reference_gradients(family, task, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**tiny.get_config_without_dropout(family))
    reference_model = getattr(transformers, MODEL_CLASS_NAMES[task]).from_config(config)
    for parameter in reference_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    reference_model.save_pretrained(tmp_path)
    assert_gradients_match(reference_model.double(), tmp_path, task, 1e-5)


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("reuse_freed_memory")
def test_pretrained_model_gradients_match_transformers(name):
    overrides = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    assert_gradients_match(
        transformers.AutoModelForMaskedLM.from_pretrained(name, **overrides), name, "masked_lm", 1e-4, overrides
    )


@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_export_reproduces_the_loss_in_transformers(family, tmp_path):
    ids = list(tiny.TEXT[:30].encode())
    labels = [token if n % 3 == 0 else -100 for n, token in enumerate(ids[::-1])]
    (tmp_path / "valid.jsonl").write_text(json.dumps({"input_ids": ids, "labels": labels}))
    run = tiny.make_run_config(tmp_path, family, steps=2)
    fivefold.train(run)
    result = fivefold.evaluate(
        tiny.merge_configs(run, {"data": {"validation": tmp_path / "valid.jsonl", "packing": False}})
    )
    convert(str(tmp_path / "out"), str(tmp_path / "hf"), "hf")
    reference_model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(loading_info.values()) and reference_model.config.architectures == [type(reference_model).__name__]
    assert result.tokens == 10
    assert result.loss == pytest.approx(
        reference_model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {"task": "causal_lm"}, "bert is an encoder: set task to masked_lm"),
        ("llama", {"task": "masked_lm"}, "llama is a decoder"),
        ("bert", {"model": {"overrides": {"is_decoder": True}}}, "is_decoder"),
        ("bert", {"model": {"overrides": {"vocab_size": 257}}}, "masks with id 257"),
        ("bert", {"model": {"qk_norm": True}}, "no model like this bert"),
        ("roberta", {"data": {"seq_len": 512}}, "at most 510"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(family, changes, message, tmp_path):
    with pytest.raises(fivefold.UserError, match=message):
        fivefold.train(tiny.make_run_config(tmp_path, family, **changes))
