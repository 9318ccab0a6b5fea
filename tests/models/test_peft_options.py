"""A PEFT adapter gives PEFT's logits or is refused by the option's name, in both directions."""

import copy
import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from models.fallback_models import INPUT_IDS, edit_json, make_run, save_source

import fivefold
from fivefold.checkpoint import convert
from fivefold.checkpoint.formats.peft import peft_config
from fivefold.utils.errors import UserError

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CAUSAL_LM = transformers.AutoModelForCausalLM
BOTH_EMBEDDINGS = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    for family in ("llama", "llama-biased", "gpt2", "opt", "qwen3_5"):
        save_source(directory / family, family)
    save_source(directory / "bare-gpt2", "gpt2", transformers.AutoModel)
    save_source(directory / "bert", "bert", transformers.AutoModelForMaskedLM)
    return directory


def save_adapter(source, directory, options, model_class=CAUSAL_LM, **model_options):
    """Saves an adapter whose trainable tensors are all perturbed, and returns its logits as PEFT loads it."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, **copy.deepcopy(options))  # PEFT edits modules_to_save in place
    model = peft.get_peft_model(model_class.from_pretrained(source, **model_options), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(directory)
    return peft.PeftModel.from_pretrained(model_class.from_pretrained(source, **model_options), directory)(INPUT_IDS)[0]


def assert_merged_logits(directory, expected, model_class=CAUSAL_LM):
    convert(directory / "adapter", directory / "merged", "hf")
    merged, loading_info = model_class.from_pretrained(directory / "merged", output_loading_info=True)
    assert not loading_info["missing_keys"]
    torch.testing.assert_close(merged(INPUT_IDS)[0], expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-biased", {"bias": "all"}),
        ("llama-biased", {"bias": "lora_only"}),
        ("llama-biased", {"bias": "all", "modules_to_save": ["down_proj"]}),
        ("llama-biased", {"target_modules": ["lm_head", "o_proj"]}),
        ("llama-biased", {"modules_to_save": BOTH_EMBEDDINGS}),
        ("llama", {"target_modules": ["lm_head", "o_proj"]}),
        ("llama", {"modules_to_save": ["norm"]}),
        *[
            ("llama", {"modules_to_save": modules, "ensure_weight_tying": is_tied})
            for modules in (["lm_head"], ["embed_tokens"], BOTH_EMBEDDINGS)
            for is_tied in (False, True)
        ],
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "lora_dropout": 0.5}),
        ("llama", {"target_modules": r".*\.1\.mlp\..*_proj", "use_rslora": True, "lora_alpha": 3}),
        ("llama", {"layers_to_transform": [0, 2], "layers_pattern": "layers"}),
        ("llama", {"layers_to_transform": 0}),
        ("llama", {"init_lora_weights": "orthogonal"}),
        ("llama", {"init_lora_weights": "gaussian", "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
        ("bare-gpt2", {"bias": "all", "modules_to_save": ["lm_head"]}),
        ("opt", {"modules_to_save": BOTH_EMBEDDINGS}),
        ("qwen3_5", {"target_modules": ["q_proj"], "modules_to_save": BOTH_EMBEDDINGS}),
    ],
)
def test_merged_adapter_matches_peft(sources, tmp_path, family, options):
    assert_merged_logits(tmp_path, save_adapter(sources / family, tmp_path / "adapter", options))


@pytest.mark.parametrize(("family", "flag"), [("gpt2", False), ("opt", True)])
def test_square_matrices_ignore_a_wrong_fan_in_fan_out(sources, tmp_path, family, flag):
    expected = save_adapter(sources / family, tmp_path / "adapter", {"target_modules": ["attn.c_proj", "q_proj"]})
    edit_json(tmp_path / "adapter/adapter_config.json", fan_in_fan_out=flag)
    assert_merged_logits(tmp_path, expected)


@pytest.mark.parametrize(("family", "task"), [("llama", "SEQ_CLS"), ("bert", "TOKEN_CLS")])
def test_classification_head_is_merged(sources, tmp_path, family, task):
    kind = "Sequence" if task == "SEQ_CLS" else "Token"
    model_class = getattr(transformers, f"AutoModelFor{kind}Classification")
    expected = save_adapter(sources / family, tmp_path / "adapter", {"task_type": task}, model_class, num_labels=3)
    assert_merged_logits(tmp_path, expected, model_class)


@pytest.fixture(scope="module")
def plain_adapter(sources, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    save_adapter(sources / "llama", directory, {})
    return directory


REFUSED_OPTIONS = [
    *[{"init_lora_weights": name} for name in ("pissa", "olora", "corda", "astra", "loftq", "lora_ga", "mica", "nora")],
    *[{name: {}} for name in ("kasa_config", "velora_config", "monteclora_config", "arrow_config", "use_bdlora")],
    *[{name: True} for name in ("use_dora", "use_qalora", "lora_bias", "option_of_a_later_release")],
    *[{name: {"q_proj": 2}} for name in ("rank_pattern", "alpha_pattern", "megatron_config")],
    *[{name: [1]} for name in ("trainable_token_indices", "alora_invocation_tokens", "layers_to_transform")],
    {"layer_replication": [[0, 2]]},
    {"target_parameters": ["gate.weight"]},
    {"target_modules": ["q_proj"]},
    {"exclude_modules": ".*v_proj"},
    {"peft_type": "IA3"},
    {"revision": "v2", "base_model_name_or_path": "owner/model"},
]


@pytest.mark.parametrize("changes", REFUSED_OPTIONS, ids=str)
def test_unimplemented_option_is_refused(plain_adapter, tmp_path, changes):
    shutil.copytree(plain_adapter, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=f"(sets|which) {next(iter(changes))} "):
        convert(tmp_path / "adapter", tmp_path / "merged", "hf")


def test_defaults_of_installed_peft_are_accepted():
    config = {field.name: getattr(peft.LoraConfig(), field.name) for field in dataclasses.fields(peft.LoraConfig)}
    assert peft_config.find_unsupported_option(config) is None


def test_embedding_copy_without_a_known_head_is_refused(sources, tmp_path):
    save_adapter(sources / "opt", tmp_path / "adapter", {"modules_to_save": ["embed_tokens"]})
    with pytest.raises(UserError, match="in modules_to_save without the output head"):
        convert(tmp_path / "adapter", tmp_path / "merged", "hf")


@pytest.mark.parametrize("overrides", [{"rope_theta": 7.0}, {"hidden_act": "relu"}, {"num_hidden_layers": 1}])
def test_export_with_overrides_needs_a_matching_base(tmp_path, overrides):
    save_source(tmp_path / "source", "llama")
    run = make_run(tmp_path, model={"lora": {"rank": 2}, "overrides": overrides})
    result = fivefold.train(run)
    with pytest.raises(UserError, match=f"model.overrides differ .* in {next(iter(overrides))}: "):
        convert(run["output"], tmp_path / "adapter", "peft")

    shutil.copytree(tmp_path / "source", tmp_path / "base")
    rope = json.loads((tmp_path / "base/config.json").read_text())["rope_parameters"]
    rope["rope_theta"] = overrides.get("rope_theta", rope["rope_theta"])
    edit_json(tmp_path / "base/config.json", rope_parameters=rope, **overrides)
    convert(run["output"], tmp_path / "adapter", "peft", model=str(tmp_path / "base"))
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert model(INPUT_IDS, labels=INPUT_IDS).loss.item() == pytest.approx(result.validation_loss, rel=1e-5)


def test_export_accepts_overrides_that_only_affect_training(tmp_path):
    save_source(tmp_path / "source", "qwen3-moe")
    overrides = {"attention_dropout": 0.1, "router_aux_loss_coef": 0.0, "num_experts": 8}
    run = make_run(tmp_path, model={"lora": {"rank": 2}, "overrides": overrides})
    result = fivefold.train(run)
    convert(run["output"], tmp_path / "adapter", "peft")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert model(INPUT_IDS, labels=INPUT_IDS).loss.item() == pytest.approx(result.validation_loss, rel=1e-5)


def test_export_refuses_a_tie_that_transformers_would_undo(tmp_path):
    save_source(tmp_path / "source", "llama", tie_word_embeddings=False)
    edit_json(tmp_path / "source/config.json", tie_word_embeddings=True)
    run = make_run(tmp_path, model={"lora": {"rank": 2}, "overrides": {"tie_word_embeddings": True}})
    fivefold.train(run)
    with pytest.raises(UserError, match="in tie_word_embeddings: true"):
        convert(run["output"], tmp_path / "adapter", "peft")


def test_export_refuses_a_base_with_other_frozen_weights(tmp_path):
    save_source(tmp_path / "source", "llama")
    save_adapter(tmp_path / "source", tmp_path / "start", {"modules_to_save": ["lm_head"]})
    lora = {"rank": 4, "alpha": 8, "targets": ["q_proj", "v_proj"]}
    run = make_run(tmp_path, model={"lora": lora}, checkpoint={"init_from": str(tmp_path / "start")})
    fivefold.train(run)
    with pytest.raises(UserError, match=r"other values of lm_head\.weight"):
        convert(run["output"], tmp_path / "adapter", "peft", model=str(tmp_path / "source"))
