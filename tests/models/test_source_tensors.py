"""An export has every tensor of its source under the source's name, and a distinct output head is never discarded."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from models.fallback_models import INPUT_IDS, compute_reference_loss, edit_json, make_run, save_source
from safetensors.torch import load_file, save_file

import fivefold
from fivefold.checkpoint import convert
from fivefold.tools.generation import IncrementalDecoder, load_model
from fivefold.utils.errors import UserError


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def add_weights(directory, tensors):
    save_file(load_weights(directory) | tensors, directory / "model.safetensors", {"format": "pt"})


def export_run(directory, run):
    convert(run["output"], directory / "export", "hf", force=True)
    return load_weights(directory / "export")


def find_changed_names(exported, source):
    assert {name: tensor.shape for name, tensor in exported.items()} == {n: t.shape for n, t in source.items()}
    return {name for name in source if not torch.equal(exported[name], source[name])}


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", "gemma3", "hrm_text", pytest.param("qwen3_5", marks=pytest.mark.slow), "olmoe", "mixtral"]
)
def test_export_has_source_tensors_after_resume_without_source(tmp_path, family):
    save_source(tmp_path / "source", family)
    add_weights(tmp_path / "source", {"mtp.fc.weight": torch.randn(4, 4).bfloat16()})
    (tmp_path / "source/preprocessor_config.json").write_text("{}")
    source = load_weights(tmp_path / "source")
    run = make_run(tmp_path, checkpoint={"keep": 1})
    fivefold.train(run)
    (tmp_path / "source/model.safetensors").unlink()
    result = fivefold.train(run | {"steps": 2})

    exported = export_run(tmp_path, run)
    unused_names = {
        name for name in source if name.startswith(("mtp.", "model.visual.", "vision_tower.", "multi_modal"))
    }
    changed_names = find_changed_names(exported, source)
    assert not changed_names & unused_names and len(changed_names) > 0.8 * len(source.keys() - unused_names)
    assert exported["mtp.fc.weight"].dtype == torch.bfloat16
    assert (tmp_path / "export/preprocessor_config.json").exists()
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("source", "export")]
    assert configs[0]["architectures"] == configs[1]["architectures"] and configs[1]["dtype"] == "float32"
    assert compute_reference_loss(tmp_path / "export") == pytest.approx(result.validation_loss, rel=1e-5)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("intermediate_format", [None, "safetensors"])
def test_export_keeps_bare_names_and_a_stored_tied_copy(tmp_path, lora, intermediate_format):
    model = save_source(tmp_path / "source", "gpt2", transformers.AutoModel)
    add_weights(tmp_path / "source", {"lm_head.weight": model.wte.weight.detach().clone(), "v_head": torch.ones(3)})
    run = make_run(tmp_path, model={"lora": lora})
    result = fivefold.train(run)
    if intermediate_format:
        convert(run["output"], tmp_path / "intermediate", intermediate_format)
        run["output"] = tmp_path / "intermediate"
    exported = export_run(tmp_path, run)
    assert "h.0.attn.c_attn.weight" in find_changed_names(exported, load_weights(tmp_path / "source"))
    assert torch.equal(exported["lm_head.weight"], exported["wte.weight"])
    assert compute_reference_loss(tmp_path / "export") == pytest.approx(result.validation_loss, rel=1e-5)


def test_export_keeps_pooler_and_legacy_names_through_init_from(tmp_path):
    model = save_source(tmp_path / "saved", "bert", transformers.AutoModelForPreTraining)
    source = {name.replace("Norm.weight", "Norm.gamma"): tensor for name, tensor in model.state_dict().items()}
    run = tiny.make_run_config(tmp_path, "bert", steps=1, compile=False, model={"init": "pretrained"})
    torch.save(source, tmp_path / "bert/pytorch_model.bin")
    fivefold.train(run)
    run = tiny.merge_configs(
        run, {"steps": 2, "output": str(tmp_path / "next"), "checkpoint": {"init_from": run["output"]}}
    )
    fivefold.train(run)
    exported = export_run(tmp_path, run)
    unchanged_names = source.keys() - find_changed_names(exported, source)
    assert {name for name in source if "pooler" in name or "seq_relationship" in name} <= unchanged_names
    assert torch.equal(exported["cls.predictions.decoder.weight"], exported["bert.embeddings.word_embeddings.weight"])
    assert "bert.embeddings.LayerNorm.gamma" not in unchanged_names


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"parallel": {"dp": 2, "pp": 2, "zero": 1}}, {"device": "xla"}])
def test_export_has_source_tensors_under_any_layout(tmp_path, settings):
    if settings.get("device") == "xla":
        pytest.importorskip("jax")
    save_source(tmp_path / "source", "gpt2", transformers.AutoModel)
    add_weights(tmp_path / "source", {"v_head": torch.ones(3), "h.0.attn.masked_bias": torch.tensor(-1e4)})
    run = make_run(tmp_path, **settings)
    fivefold.train(run)
    result = fivefold.train(run | {"steps": 2})
    assert "v_head" not in find_changed_names(export_run(tmp_path, run), load_weights(tmp_path / "source"))
    assert compute_reference_loss(tmp_path / "export") == pytest.approx(result.validation_loss, rel=1e-5)


def test_export_omits_layers_removed_by_an_override(tmp_path):
    save_source(tmp_path / "source", "llama")
    add_weights(tmp_path / "source", {"model.layers.3.eh_proj.weight": torch.ones(2, 2)})
    run = make_run(tmp_path, model={"overrides": {"num_hidden_layers": 1}})
    fivefold.train(run)
    assert {name.split(".")[2] for name in export_run(tmp_path, run) if ".layers." in name} == {"0", "3"}


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("llama", {"rank": 2}), ("opt", None)])
def test_distinct_head_under_tied_config_is_trained_and_exported(tmp_path, family, lora):
    save_source(tmp_path / "source", family, tie_word_embeddings=False)
    edit_json(tmp_path / "source/config.json", tie_word_embeddings=True)
    run = make_run(tmp_path, model={"lora": lora})
    assert fivefold.evaluate(run).loss == pytest.approx(compute_reference_loss(tmp_path / "source"), rel=1e-5)
    fivefold.train(run)
    result = fivefold.train(run | {"steps": 2})
    export_run(tmp_path, run)
    assert compute_reference_loss(tmp_path / "export") == pytest.approx(result.validation_loss, rel=1e-5)
    assert fivefold.evaluate(run).loss == pytest.approx(result.validation_loss, rel=1e-6)
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] is False


def test_distinct_head_in_generate_and_under_explicit_tying(tmp_path):
    model = save_source(tmp_path / "source", "llama", tie_word_embeddings=False)
    edit_json(tmp_path / "source/config.json", tie_word_embeddings=True)
    device = torch.device("cpu")
    decoder = IncrementalDecoder(
        load_model(fivefold.checkpoint.open_checkpoint(str(tmp_path / "source")), device), device
    )
    torch.testing.assert_close(decoder.compute_next_logits(INPUT_IDS[0].tolist()), model(INPUT_IDS).logits[0, -1])

    run = make_run(tmp_path, model={"overrides": {"tie_word_embeddings": True}})
    fivefold.train(run)
    exported = export_run(tmp_path, run)
    assert torch.equal(exported["lm_head.weight"], exported["model.embed_tokens.weight"])


def test_distinct_encoder_head_is_refused(tmp_path):
    run = tiny.make_run_config(tmp_path, "bert", compile=False, model={"init": "pretrained"})
    save_source(tmp_path / "saved", "bert", transformers.AutoModelForMaskedLM, tie_word_embeddings=False)
    shutil.copy(tmp_path / "saved/model.safetensors", tmp_path / "bert")
    with pytest.raises(UserError, match=r"cls\.predictions\.decoder\.weight that differs"):
        fivefold.train(run)
