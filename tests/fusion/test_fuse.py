"""Compares a fused transformers model with its unfused copy."""

import copy
import json

import pytest
import tiny
import torch
import transformers
from tolerances import find_mismatched_tensors

from fivefold import UserError, fuse

FAMILIES = [*tiny.MODELS, *tiny.ENCODERS]


def build_model_pair(family, head_suffix=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        **json.loads(json.dumps(tiny.get_config_without_dropout(family) | settings))
    )
    head_suffix = head_suffix or ("ForMaskedLM" if family in tiny.ENCODERS else "ForCausalLM")
    reference = getattr(transformers, f"AutoModel{head_suffix}").from_config(config).train()
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return reference, fuse(copy.deepcopy(reference))


def make_batch(padding="right"):
    ids, mask = torch.randint(4, 257, (3, 21)), torch.arange(21) < torch.tensor([[21], [9], [14]])
    mask = mask.flip(1) if padding == "left" else mask
    labels = ids if padding == "labelled" else ids.masked_fill(~mask | (torch.rand(3, 21) < 0.3), -100)
    return {"input_ids": ids, "labels": labels} | ({} if padding == "none" else {"attention_mask": mask.long()})


def assert_same_gradients(reference, fused, arguments):
    expected, actual = reference(**arguments), fused(**arguments)
    for output in (expected, actual):
        (3 * output.loss).backward()
    assert actual.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    actual_grads, expected_grads = (
        {n: p.grad for n, p in model.named_parameters() if p.grad is not None} for model in (fused, reference)
    )
    assert actual_grads.keys() == expected_grads.keys()
    assert not find_mismatched_tensors(actual_grads, expected_grads, 2e-5)
    return actual


@pytest.mark.parametrize("padding", ["none", "right", "left", "labelled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_transformers(family, padding):
    assert assert_same_gradients(*build_model_pair(family), make_batch(padding)).logits is None


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_documents_checkpointing_frozen_weights_and_num_items_in_batch(family):
    models = build_model_pair(family, use_cache=False)
    for model in models:
        model.gradient_checkpointing_enable()
        list(model.parameters())[2].requires_grad_(False)
    positions = torch.cat([torch.arange(8), torch.arange(13)]).expand(3, -1)
    assert (
        assert_same_gradients(
            *models, make_batch("none") | {"position_ids": positions, "num_items_in_batch": 77}
        ).logits
        is None
    )


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "megatron-bert", "llama", "mixtral"])
def test_task_heads_use_the_fused_layers(family, monkeypatch):
    spans = {"start_positions": torch.tensor([3, 0, 5]), "end_positions": torch.tensor([4, 0, 8])}
    for head_suffix, labels in (
        ("ForQuestionAnswering", spans),
        ("ForSequenceClassification", {"labels": torch.tensor([0, 1, 1])}),
    ):
        reference, fused = build_model_pair(
            family, head_suffix, pad_token_id=1, classifier_dropout=0.0, seq_classif_dropout=0.0
        )
        arguments = make_batch()
        arguments["input_ids"].masked_fill_(arguments["attention_mask"] == 0, 1)
        del arguments["labels"]
        calls = []
        monkeypatch.setattr(
            fused.base_model._fusion.fused_model.layers[0], "forward", make_counting_forward(fused, calls)
        )
        assert_same_gradients(reference, fused, arguments | labels)
        assert calls


def make_counting_forward(fused, calls):
    forward = fused.base_model._fusion.fused_model.layers[0].forward
    return lambda *arguments: calls.append(1) or forward(*arguments)


@pytest.mark.parametrize("family", ["qwen3", "bert"])
def test_evaluation_gives_logits_and_hidden_states(family):
    (reference, fused), arguments = (model.eval() for model in build_model_pair(family, use_cache=False)), make_batch()
    token_mask = arguments["attention_mask"].bool()
    torch.testing.assert_close(
        fused(**arguments).logits[token_mask], reference(**arguments).logits[token_mask], atol=2e-5, rtol=1e-5
    )
    torch.testing.assert_close(*(m(**arguments, output_hidden_states=True).hidden_states for m in (fused, reference)))


def test_generation_is_unchanged():
    ids = torch.randint(4, 257, (1, 5))
    assert torch.equal(
        *(model.eval().generate(ids, max_new_tokens=6, do_sample=False) for model in build_model_pair("llama"))
    )


def test_adapters_and_hooks_are_applied():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    models = build_model_pair("llama")
    for model in models:
        model.model.layers[1].mlp.up_proj.__class__ = Doubled
    with pytest.warns(UserWarning, match="up_proj is a Doubled"):
        assert_same_gradients(*models, make_batch())
    models = build_model_pair("bert")
    for model in models:
        model.bert.embeddings.register_forward_hook(lambda module, inputs, y: y + 1)
    with pytest.warns(UserWarning, match="embeddings has a hook"):
        assert_same_gradients(*models, make_batch())


def test_deep_copy_has_independent_weights_and_supports_resized_embeddings():
    reference, fused = build_model_pair("llama")
    fused_copy = copy.deepcopy(fused)
    for parameter in fused.parameters():
        parameter.data.zero_()
    for model in (reference, fused_copy):
        torch.manual_seed(0)
        model.resize_token_embeddings(300, mean_resizing=False)
    assert_same_gradients(
        reference,
        fused_copy,
        {key: value + 40 for key, value in make_batch("labelled").items() if key != "attention_mask"},
    )


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_it_trains_under_the_trainer_and_saves_an_ordinary_model(family, tmp_path):
    models, losses = build_model_pair(family), []
    rows = [
        {key: value[row] for key, value in batch.items()} | {"unused": 0}
        for batch in (make_batch(), make_batch())
        for row in range(3)
    ]
    for model in models:
        settings = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
        settings |= {
            "learning_rate": 0.1,
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
            "save_strategy": "no",
        }
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows)
        losses.append((trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    models[1].save_pretrained(tmp_path / "saved")
    loaded = type(models[0]).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), models[0].state_dict())


def test_invalid_input_error_names_the_cause():
    with pytest.raises(UserError, match="not Linear"):
        fuse(torch.nn.Linear(2, 2))
    with pytest.raises(UserError, match="'opt' is not supported"):
        fuse(
            transformers.OPTModel(transformers.OPTConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, ffn_dim=8))
        )
    with pytest.raises(UserError, match="input_ids holds 999"):
        build_model_pair("llama")[1](input_ids=torch.tensor([[1, 999]]), labels=torch.tensor([[1, 2]]))
