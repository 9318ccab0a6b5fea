"""Hugging Face model directories, with transformers as the reference."""

import json

import numpy as np
import pytest
import torch
import transformers
from checkpoint.checkpoint_helpers import assert_checkpoint_contains, save_from_ranks, split_into_shards

from fivefold.checkpoint import CheckpointMetadata, CheckpointStore, convert, open_checkpoint
from fivefold.checkpoint.formats import hf
from fivefold.utils.errors import UserError

MODEL_SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_model(family):
    torch.manual_seed(0)
    if family == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**MODEL_SIZES, bos_token_id=0, eos_token_id=0)
        ).eval()
    if "bert" in family:
        config = transformers.AutoConfig.for_model(family, **MODEL_SIZES, intermediate_size=24, hidden_dim=24)
        return transformers.AutoModelForMaskedLM.from_config(config).eval()
    config = transformers.LlamaConfig(**MODEL_SIZES, intermediate_size=24, tie_word_embeddings=family == "tied llama")
    return transformers.LlamaForCausalLM(config).eval()


def save_run(model, output, config):
    """Save `model` like the trainer: tied weights stored once, with optimizer moments. Return the aliases."""
    names_by_id = {id(parameter): name for name, parameter in model.named_parameters()}
    aliases = {
        name: names_by_id[id(p)]
        for name, p in model.named_parameters(remove_duplicate=False)
        if name != names_by_id[id(p)]
    }
    tensors = {f"{kind}/{n}": p.detach().numpy() for n, p in model.named_parameters() for kind in ("param", "exp_avg")}
    save_from_ranks(
        CheckpointStore(str(output)),
        1,
        split_into_shards(tensors, 2),
        metadata=CheckpointMetadata(aliases=aliases, model_config=config),
        assets={},
    )
    return aliases


@pytest.mark.parametrize(
    ("family", "dtype", "shard_bytes"),
    [
        *[("llama", None, 4000), ("tied llama", "bf16", 10**9), ("gpt2", "fp16", 4000)],
        *[(family, None, 10**9) for family in ("bert", "roberta", "distilbert")],
    ],
)
def test_an_export_loads_in_transformers(tmp_path, monkeypatch, family, dtype, shard_bytes):
    monkeypatch.setattr(hf, "MAX_SHARD_BYTES", shard_bytes)
    model = build_model(family)
    aliases = save_run(model, tmp_path / "run", model.config.to_dict())
    convert(tmp_path / "run", tmp_path / "hf", "hf", dtype=dtype)
    assert (tmp_path / "hf/model.safetensors.index.json").exists() == (shard_bytes == 4000)

    loaded, loading_info = type(model).from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(loading_info.values())
    assert loaded.dtype == {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    torch.testing.assert_close(loaded.state_dict(), model.to(loaded.dtype).state_dict(), rtol=0, atol=0)
    assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == bool(aliases)
    assert open_checkpoint(str(tmp_path / "hf")).metadata.aliases == aliases


def test_tied_weight_is_duplicated_if_tie_word_embeddings_is_false(tmp_path):
    model = build_model("tied llama")
    save_run(model, tmp_path / "run", model.config.to_dict() | {"tie_word_embeddings": False})
    convert(tmp_path / "run", tmp_path / "hf", "hf")
    assert torch.equal(type(model).from_pretrained(tmp_path / "hf").lm_head.weight, model.lm_head.weight)


def test_model_supplies_the_config_and_tokenizer(tmp_path):
    model = build_model("llama")
    save_run(model, tmp_path / "run", None)
    with pytest.raises(UserError, match="--model"):
        convert(tmp_path / "run", tmp_path / "hf", "hf")
    model.config.save_pretrained(tmp_path / "model")
    transformers.BertTokenizer(vocab={"[UNK]": 0, "hello": 1}).save_pretrained(tmp_path / "model")
    assert convert(tmp_path / "run", tmp_path / "hf", "hf", model=str(tmp_path / "model")) == []
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer.encode("hello", add_special_tokens=False) == [1]


def test_fp16_overflow_is_rejected(tmp_path):
    shards_by_rank = split_into_shards({"param/w": np.full(2, 1e6, np.float32)}, 1)
    save_from_ranks(
        CheckpointStore(str(tmp_path)),
        1,
        shards_by_rank,
        metadata=CheckpointMetadata(model_config={"model_type": "llama"}),
    )
    with pytest.raises(UserError, match="param/w has values too large"):
        convert(tmp_path, tmp_path / "hf", "hf", dtype="fp16")


@pytest.mark.parametrize("layout", ["single", "sharded", "pickle"])
def test_transformers_checkpoint_is_readable(tmp_path, layout):
    model = build_model("tied llama")
    if layout == "pickle":
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        model.save_pretrained(tmp_path, max_shard_size="4KB" if layout == "sharded" else "1GB")
    checkpoint = open_checkpoint(str(tmp_path))
    tensors = {f"param/{name}": parameter.detach().numpy() for name, parameter in model.named_parameters()}
    assert_checkpoint_contains(checkpoint, tensors)
    for key, array in tensors.items():
        region = (slice(3, 9),) * array.ndim
        np.testing.assert_array_equal(checkpoint.read(key, region), array[region])
    assert checkpoint.metadata.model_config["hidden_size"] == 16
    assert checkpoint.metadata.aliases == {"lm_head.weight": "model.embed_tokens.weight"}


@pytest.mark.parametrize(
    ("file", "message"), [("../outside", "not a plain name"), ("gone.safetensors", "gone.*missing")]
)
def test_invalid_index_is_rejected(tmp_path, file, message):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": file}}))
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("case", ["z2_ws4_bf16_llama_tied", "z3_ws2_fp32_gpt2"])
def test_a_deepspeed_checkpoint_exports_to_transformers(shared, tmp_path, case):
    source = shared / "deepspeed/checkpoints" / case
    convert(source, tmp_path / "hf", "hf")
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(loading_info.values())
    expected = open_checkpoint(str(source / "expected.safetensors"))
    for name, parameter in model.named_parameters():
        np.testing.assert_array_equal(parameter.detach().numpy(), expected.read(f"param/{name}"))
