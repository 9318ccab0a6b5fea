"""Each config key of a transformers fallback model is applied at any micro-batch size, or rejected by name."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from models.fallback_models import SIZES, compute_reference_loss, edit_json, make_run, save_source
from safetensors.torch import load_file

import fivefold
from fivefold.checkpoint import convert
from fivefold.training import experiment, resume
from fivefold.training.job import Job
from fivefold.utils.errors import UserError

GENERATOR = torch.Generator().manual_seed(0)
ROWS = [torch.randint(3, 64, (length,), generator=GENERATOR).tolist() for length in (20, 18, 17, 16, 15)]
SGD = {"name": "sgd", "lr": 1.0, "weight_decay": 0.0, "clip_norm": None}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0, 8.0, 8.0, 8.0]}
VERSION_1 = {"semantics_version": 1}
slow = pytest.mark.slow


def compute_gradients(directory, **settings):
    """Return the weight change of one SGD step at lr=1, which equals the gradient."""
    run = make_run(directory, ROWS, optimizer=SGD, **settings)
    del run["data"]["validation"]
    fivefold.train(run)
    convert(run["output"], directory / "export", "hf")
    initial_model, trained_model = (
        transformers.AutoModelForCausalLM.from_pretrained(directory / n) for n in ("source", "export")
    )
    return {name: parameter - trained_model.get_parameter(name) for name, parameter in initial_model.named_parameters()}


def compute_reference_gradients(directory, compute_auxiliary_loss, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory / "source")
    label_count = sum(len(row) - 1 for row in ROWS)
    token_count = sum(map(len, ROWS))
    for row in ROWS:
        input_ids = torch.tensor([row])
        output = model(input_ids, use_cache=False, **options)
        loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], input_ids[0, 1:], reduction="sum")
        (loss / label_count + compute_auxiliary_loss(output) * len(row) / token_count).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def get_balance_loss(output):
    if getattr(output, "aux_loss", None) is not None:
        return output.aux_loss
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func(tuple(output.router_logits), 4, 2)


@pytest.mark.parametrize(
    ("family", "key", "settings"),
    [
        ("qwen3_5_moe", "router_aux_loss_coef", {}),
        ("gpt_oss", "router_aux_loss_coef", {"batch": {"micro_size": 2}}),
        ("llama4_text", "router_aux_loss_coef", {}),
        ("jetmoe", "aux_loss_coef", {}),
        pytest.param("qwen3_next", "router_aux_loss_coef", {"batch": {"micro_size": 1}}, marks=slow),
        pytest.param("olmoe", "router_aux_loss_coef", {"parallel": {"dp": 2, "zero": 3}}, marks=slow),
    ],
)
def test_balance_loss_gradient_matches_transformers(tmp_path, family, key, settings):
    save_source(tmp_path / "source", family)
    gradients = compute_gradients(tmp_path, model={"overrides": {key: 0.5}}, **settings)
    expected = compute_reference_gradients(tmp_path, lambda out: 0.5 * get_balance_loss(out), output_router_logits=True)
    torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("micro_size", [1, 5])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16, "max_position_embeddings": 64}),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 16}),
    ],
)
def test_length_dependent_rope_matches_unbatched_rows(tmp_path, family, changes, micro_size):
    save_source(tmp_path / "source", family, **changes)
    loss = fivefold.evaluate(make_run(tmp_path, ROWS, batch={"micro_size": micro_size})).loss
    assert loss == pytest.approx(compute_reference_loss(tmp_path / "source", ROWS), rel=1e-6)


def test_attention_soft_capping_is_applied(tmp_path):
    save_source(tmp_path / "source", "gemma2", attn_logit_softcapping=0.05, query_pre_attn_scalar=1)
    expected = compute_reference_loss(tmp_path / "source", attn_implementation="eager")
    assert fivefold.evaluate(make_run(tmp_path)).loss == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("family", ["bamba", pytest.param("granitemoehybrid", marks=slow)])
def test_config_with_infinity_trains_and_exports(tmp_path, family):
    save_source(tmp_path / "source", family)
    assert '"__float__": "Infinity"' in (tmp_path / "source/config.json").read_text()
    run = make_run(tmp_path)
    result = fivefold.train(run)
    convert(run["output"], tmp_path / "export", "hf")
    assert compute_reference_loss(tmp_path / "export") == pytest.approx(result.validation_loss, rel=1e-5)


@slow
def test_z_loss_coefficient_equals_run_file_z_loss(tmp_path):
    save_source(tmp_path / "source", "bamba")
    weights = []
    for index, settings in enumerate([{"z_loss": 0.1}, {"model": {"overrides": {"z_loss_coefficient": 0.1}}}]):
        run = make_run(tmp_path, optimizer=SGD, output=str(tmp_path / f"run{index}"), **settings)
        fivefold.train(run)
        convert(run["output"], tmp_path / f"export{index}", "hf")
        weights.append(load_file(tmp_path / f"export{index}/model.safetensors"))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("family", "changes", "key"),
    [
        ("olmoe", {"aux_loss_alpha": 0.001}, "aux_loss_alpha"),
        ("olmoe", {"router_z_loss_coef": 0.001}, "router_z_loss_coef"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("olmo2", {"is_causal": False}, "is_causal"),
    ],
)
def test_unimplemented_key_is_refused(tmp_path, family, changes, key):
    save_source(tmp_path / "source", family)
    edit_json(tmp_path / "source/config.json", **changes)
    with pytest.raises(UserError, match=f"sets {key}"):
        fivefold.train(make_run(tmp_path))


def test_run_stored_without_semantics_version_keeps_its_objective(tmp_path, monkeypatch):
    save_source(tmp_path / "source", "gpt_oss", router_aux_loss_coef=0.5)
    run = make_run(tmp_path, steps=2, optimizer=SGD)
    without_balance = {"model": {"overrides": {"router_aux_loss_coef": 0.0}}, "output": str(tmp_path / "reference")}
    expected = fivefold.train(tiny.merge_configs(run, without_balance)).validation_loss

    def describe_as_release(*arguments, describe=experiment.describe_experiment):
        return {key: value for key, value in describe(*arguments).items() if "semantics_version" not in key}

    with monkeypatch.context() as patch:
        patch.setattr(experiment, "describe_experiment", describe_as_release)
        patch.setattr(
            resume,
            "match_weight_tying",
            lambda job, _: replace(job, architecture=replace(job.architecture, **VERSION_1)),
        )
        fivefold.train(run | {"steps": 1})
    assert fivefold.train(run).validation_loss == expected


def test_resume_refuses_a_changed_config_key(tmp_path):
    save_source(tmp_path / "source", "olmoe")
    run = make_run(tmp_path)
    fivefold.train(run)
    edit_json(tmp_path / "source/config.json", clip_qkv=0.5)
    with pytest.raises(UserError, match="the model's settings differs"):
        fivefold.train(run | {"steps": 2})


def resolve_hf_config(directory, stored, overrides):
    (directory / "source").mkdir()
    (directory / "source/config.json").write_text(transformers.AutoConfig.for_model(**stored).to_json_string())
    return Job.from_config(
        fivefold.load_config(make_run(directory, model={"overrides": overrides}))
    ).architecture.hf_config


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        (
            {"model_type": "olmo2", "rope_theta": 500.0},
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
        ),
        (
            {"model_type": "phi"},
            {"partial_rotary_factor": 0.25, "rope_theta": 7.0},
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "rope_theta": 7.0}},
        ),
        ({"model_type": "gptj"}, {"num_hidden_layers": 3}, {"n_layer": 3}),
        ({"model_type": "qwen3_5", "text_config": SIZES}, {"rms_norm_eps": 0.5}, {"rms_norm_eps": 0.5} | SIZES),
        ({"model_type": "qwen3_5", "text_config": SIZES}, {"text_config": {"head_dim": 4}}, SIZES | {"head_dim": 4}),
    ],
)
def test_override_changes_only_its_key(tmp_path, stored, overrides, expected):
    config = resolve_hf_config(tmp_path, json.loads(json.dumps(stored)), overrides)
    text_config = config.get("text_config", config)
    assert {key: text_config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("opt", {"rope_theta": 5.0}, "no setting 'rope_theta'"),
        ("qwen3_5", {"text_config": {"hiden_size": 8}}, "nearest known one is 'hidden_size'"),
        ("gemma3_text", {"rope_theta": 5.0}, "sets rope_theta to 5.0, but transformers derives"),
    ],
)
def test_override_without_effect_is_refused(tmp_path, family, overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_hf_config(tmp_path, {"model_type": family}, overrides)
