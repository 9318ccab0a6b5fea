"""LoRA: comparison with PEFT, resumption and exports."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from tolerances import find_mismatched_tensors
from torch.utils.flop_counter import FlopCounterMode

import fivefold
from fivefold.backends import state_io
from fivefold.checkpoint import convert, open_checkpoint
from fivefold.distributed.process_group import init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.models import cost
from fivefold.models.common.lora import randomize_lora_b
from fivefold.tools.verification import gather_gradients
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.training.worker import Worker
from fivefold.utils.errors import UserError

MODEL_CLASSES = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "question_answering": transformers.AutoModelForQuestionAnswering,
}
INPUT_IDS = torch.randint(4, 256, (2, 17), generator=torch.Generator().manual_seed(0))


def make_lora_config(directory, family="llama", lora=(), **settings):
    """Save a random base model with transformers and return a LoRA run config for it."""
    model = {"init": "pretrained", "lora": {"rank": 3, "alpha": 5} | dict(lora)}
    defaults = {"model": model, "steps": 4, "optimizer": {"lr": 0.02}, "compile": False}
    config = tiny.make_run_config(directory, family, **tiny.merge_configs(defaults, settings))
    torch.manual_seed(0)
    hf_config = transformers.AutoConfig.for_model(**tiny.get_config_without_dropout(family))
    MODEL_CLASSES[tiny.get_default_task(family)].from_config(hf_config).save_pretrained(config["model"]["source"])
    return config


def load_peft_model(config, adapter, **options):
    base = MODEL_CLASSES[config["task"]].from_pretrained(config["model"]["source"])
    return pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter, **options)


def make_worker(job, distributed_context):
    worker = Worker(job, distributed_context)
    state_io.load_weights(worker.backend, open_initial_weights(job))
    return worker


def read_losses(config):
    return [line["loss"] for line in tiny.read_jsonl(Path(config["output"], "metrics.jsonl"))]


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", []),
        ("distilbert", ["v_lin", "lin2"]),
        ("qwen2", ["q_proj", "v_proj", "*.1.mlp.up_proj"]),
        ("gpt2", []),
        ("roberta", []),
        ("mixtral", []),
    ],
)
def test_exports_and_gradients_match_peft(tmp_path, family, targets):
    config = make_lora_config(tmp_path, family, {"targets": targets}, data={"packing": False, "truncate": True})
    result = fivefold.train(config)
    convert(config["output"], tmp_path / "adapter", "peft")
    convert(config["output"], tmp_path / "merged", "hf")
    convert(tmp_path / "adapter", tmp_path / "merged again", "hf")
    reference_model = load_peft_model(config, tmp_path / "adapter", is_trainable=True)
    expected = reference_model(INPUT_IDS).logits
    with reference_model.disable_adapter():
        assert (reference_model(INPUT_IDS).logits - expected).abs().max() > 0.1
    for name in ("merged", "merged again"):
        model, loading_info = MODEL_CLASSES[config["task"]].from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(loading_info.values()) and "lora" not in (tmp_path / name / "config.json").read_text()
        torch.testing.assert_close(model(INPUT_IDS).logits, expected, atol=2e-5, rtol=0)

    job = Job.from_config(
        fivefold.load_config(tiny.merge_configs(config, {"checkpoint": {"init_from": str(tmp_path / "adapter")}}))
    )
    data = job.open_training_data()
    with init_distributed_context(RankInfo(), 1, "cpu", 60) as distributed_context:
        worker = make_worker(job, distributed_context)
        metrics = worker.backend.compute_gradients(worker.build_micro_batches(data.read_rows, range(1)))
        (actual_gradients,) = gather_gradients(worker)
    row = data.read_rows([0])
    loss = torch.nn.functional.cross_entropy(
        reference_model(torch.tensor(row.input_ids)).logits[0], torch.tensor(row.targets[0])
    )
    loss.backward()
    peft_parameters = {
        n.removeprefix("base_model.model.").replace(".default", ""): p for n, p in reference_model.named_parameters()
    }
    expected_gradients = {name: p.grad for name, p in peft_parameters.items() if p.requires_grad}
    assert metrics.loss == pytest.approx(loss.item(), rel=1e-5)
    assert actual_gradients.keys() == expected_gradients.keys() and not find_mismatched_tensors(
        actual_gradients, expected_gradients, 2e-5
    )
    assert {key.partition("/")[2] for key in open_checkpoint(result.checkpoint).tensors} == expected_gradients.keys()


def test_span_head_is_fully_trained_and_exported_with_the_adapter(tmp_path):
    config = make_lora_config(tmp_path, "bert")
    job = Job.from_config(fivefold.load_config(config | {"task": "question_answering"}))
    with init_distributed_context(RankInfo(), 1, "cpu", 60) as distributed_context:
        backend = make_worker(
            replace(job, architecture=randomize_lora_b(job.architecture)), distributed_context
        ).backend
        store = fivefold.checkpoint.CheckpointStore(config["output"])
        save_options = {
            "metadata": state_io.build_metadata(backend, 1, 0.1, {}),
            "assets": {},
            "keep_count": 1,
            "timeout_s": 60,
        }
        store.save(
            1, list(state_io.iterate_shards(backend)), rank=0, world_size=1, job_token="t", **save_options
        ).wait()
    assert not backend.model.parameter_specs["qa_outputs.weight"].is_frozen
    for output_format in ("peft", "hf"):
        convert(config["output"], tmp_path / output_format, output_format)
    merged = MODEL_CLASSES["question_answering"].from_pretrained(tmp_path / "hf")
    reference_model = load_peft_model(config | {"task": "question_answering"}, tmp_path / "peft")
    torch.testing.assert_close(
        reference_model(INPUT_IDS).start_logits, merged(INPUT_IDS).start_logits, atol=2e-5, rtol=0
    )


def test_an_adapter_made_by_peft_is_read(tmp_path):
    peft, config = pytest.importorskip("peft"), make_lora_config(tmp_path)
    base = MODEL_CLASSES["causal_lm"].from_pretrained(config["model"]["source"])
    reference_model = peft.get_peft_model(base, peft.LoraConfig(r=4, use_rslora=True, init_lora_weights=False))
    reference_model.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", tmp_path / "merged", "hf")
    merged = MODEL_CLASSES["causal_lm"].from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(INPUT_IDS).logits, reference_model(INPUT_IDS).logits, atol=2e-5, rtol=0)
    adapter_config_path = tmp_path / "adapter/adapter_config.json"
    adapter_config_path.write_text(json.dumps(json.loads(adapter_config_path.read_text()) | {"use_dora": True}))
    with pytest.raises(UserError, match="sets use_dora"):
        convert(tmp_path / "adapter", tmp_path / "other", "hf")


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_resume_eval_and_generate(tmp_path, init):
    settings = {"schedule": {"name": "constant"}, "precision": "bf16", "model": {"init": init}}
    config = make_lora_config(
        tmp_path, lora={"dropout": 0.1}, data={"validation": str(tmp_path / "text.txt")}, **settings
    )
    config["eval"] = {"max_sequences": 2}
    uninterrupted_config = config | {"output": str(tmp_path / "whole")}
    fivefold.train(uninterrupted_config)
    fivefold.train(config | {"steps": 2})
    fivefold.train(config)
    assert (
        read_losses(config) == read_losses(uninterrupted_config)
        and read_losses(config)[-1] < read_losses(config)[0] - 0.1
    )

    (tmp_path / "text.txt").write_text(tiny.TEXT[:200])
    convert(config["output"], tmp_path / "merged", "hf")
    merged_config = tiny.merge_configs(
        config, {"model": {"source": str(tmp_path / "merged"), "init": "pretrained", "lora": None}}
    )
    validation_losses = [
        fivefold.evaluate(run | {"precision": "fp32"}).loss
        for run in (config, merged_config, merged_config | {"output": None})
    ]
    assert validation_losses == pytest.approx([validation_losses[0]] * 3, rel=1e-5)
    assert len({fivefold.generate(str(path), "Line", 8, 0) for path in (config["output"], tmp_path / "merged")}) == 1
    with pytest.raises(UserError, match=r"rank 3, alpha 5.*Set model.lora to the same"):
        fivefold.evaluate(tiny.merge_configs(config, {"model": {"lora": {"rank": 3}}}))


def test_base_model_is_verified_on_resume_and_export(tmp_path):
    config = make_lora_config(tmp_path, "gpt2", steps=1)
    source, moved = Path(config["model"]["source"]), tmp_path / "moved"
    fivefold.train(config)
    with pytest.raises(UserError, match="would replace the model that the adapters need"):
        convert(config["output"], source, "hf", force=True)
    convert(config["output"], tmp_path / "merged", "hf")
    shutil.move(source, moved)
    with pytest.raises(UserError, match=r"needs the model they were trained on.*not a directory"):
        fivefold.generate(config["output"], "a")
    shutil.copytree(tmp_path / "merged", source)
    with pytest.raises(UserError, match="now holds other weights"):
        fivefold.train(config | {"steps": 2})
    convert(config["output"], tmp_path / "again", "hf", model=str(moved))
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("merged", "again")}) == 1
    assert fivefold.train(tiny.merge_configs(config, {"model": {"source": str(moved)}, "steps": 2})).step == 2


def test_frozen_weights_cost_two_bytes_each(tmp_path):
    job = Job.from_config(fivefold.load_config(make_lora_config(tmp_path, precision="bf16")))
    with init_distributed_context(RankInfo(), 1, "cpu", 60) as distributed_context:
        worker = make_worker(job, distributed_context)
        worker.backend.apply_update(
            0.1,
            worker.backend.compute_gradients(
                worker.build_micro_batches(job.open_training_data().read_rows, range(2))
            ).grad_norm,
        )
    frozen_buckets = [bucket for bucket in worker.backend.state.buckets if not bucket.is_trainable]
    assert sum(len(bucket.full_parameters) for bucket in frozen_buckets) >= cost.count_parameters(job.architecture)
    for bucket in frozen_buckets:
        tensors = [value for value in vars(bucket).values() if isinstance(value, torch.Tensor)]
        assert {(t.dtype, t.untyped_storage().data_ptr()) for t in tensors} == {
            (torch.bfloat16, bucket.full_parameters.data_ptr())
        }
        assert all(bucket not in moments for moments in worker.backend.optimizer.moments.values())


@pytest.mark.parametrize(
    ("family", "task", "model"),
    [
        ("llama", "causal_lm", {}),
        ("llama", "causal_lm", {"freeze": ["*embed*", "*.0.*", "*down_proj*"]}),
        ("llama", "causal_lm", {"lora": {"rank": 8, "targets": ["o_proj", "down_proj"]}}),
        ("bert", "masked_lm", {}),
        ("bert", "question_answering", {}),
    ],
)
def test_flop_count_matches_transformers(family, task, model):
    job = tiny.make_job(family, model=model, task=task)
    hf_config = transformers.AutoConfig.for_model(**tiny.MODELS.get(family) or tiny.ENCODERS[family])
    reference_model, seq_len, freeze_patterns = (
        MODEL_CLASSES[task].from_config(hf_config, attn_implementation="eager"),
        17,
        model.get("freeze", ()),
    )
    for name, parameter in reference_model.named_parameters():
        parameter.requires_grad = not any(Path(name).match(pattern) for pattern in freeze_patterns)
    if "lora" in model:
        peft = pytest.importorskip("peft")
        reference_model = peft.get_peft_model(
            reference_model, peft.LoraConfig(r=8, target_modules=model["lora"]["targets"])
        )
        reference_model.enable_input_require_grads()  # get_layer_flops includes the first layer's input gradients
    with FlopCounterMode(display=False) as counter:
        reference_model(INPUT_IDS[:1])[0].sum().backward()
    context_length = (
        seq_len - 1 if job.architecture.is_causal else (seq_len - 1) / 2
    )  # transformers also computes the masked attention scores
    layer_flops = sum(
        cost.get_layer_flops(job.architecture, layer_index, context_length, freeze_patterns)
        for layer_index in range(job.architecture.num_layers)
    )
    assert seq_len * (layer_flops + cost.get_head_flops(job.architecture, freeze_patterns)) == pytest.approx(
        counter.get_total_flops(), rel=2e-3
    )


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("llama", {"targets": ["query"]}, "'query' matches no matrix.* q_proj, k_proj"),
        ("llama", {"targets": ["lm_head"]}, "'lm_head' matches no matrix"),
        ("mixtral", {"targets": ["experts.0.w1"]}, "not the same matrix of every expert"),
        ("mixtral", {"targets": ["w1"], "dropout": 0.1}, "not implemented for experts"),
    ],
)
def test_invalid_targets_are_rejected(family, lora, message):
    with pytest.raises(UserError, match=message):
        tiny.make_job(family, model={"lora": lora})
