"""Each config.json key is parsed as transformers parses it, or rejected with an error that names it."""

import json

import pytest
import tiny
import transformers

import fivefold
from fivefold.checkpoint import convert
from fivefold.models.families import MODEL_FAMILIES, parse_architecture
from fivefold.utils.errors import UserError


@pytest.mark.parametrize("family", list(MODEL_FAMILIES))
def test_defaults_match_transformers(family):
    explicit_defaults = json.loads(transformers.AutoConfig.for_model(family).to_json_string())
    assert parse_architecture({"model_type": family}) == parse_architecture(explicit_defaults)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"full_attention": {"rope_theta": 5.0}}}, "section for full_attention"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"model_type": "gemma"}, "'gemma' is not supported"),
        ({"hidden_size": "big"}, "hidden_size cannot be 'big'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"num_key_value_heads": 3}, "must divide"),
    ],
)
def test_unimplemented_setting_is_rejected(changes, message):
    with pytest.raises(UserError, match=message):
        parse_architecture(tiny.MODELS["llama"] | changes)


def test_a_misspelt_override_names_the_nearest_key():
    with pytest.raises(UserError, match="nearest known one is 'num_hidden_layers'"):
        parse_architecture(tiny.MODELS["llama"], {"num_hiden_layers": 2})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"sliding_window": 4}, "llama has no setting 'sliding_window'"), ({"rope_scaling": {"factor": 2}}, "rope_type")],
)
def test_override_without_effect_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        parse_architecture(tiny.MODELS["llama"] | {"sliding_window": None}, overrides)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_top_level_original_max_position_embeddings_matches_transformers(family):
    settings = tiny.MODELS[family] | {"original_max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    expected = transformers.AutoModel.from_config(config).rotary_emb.inv_freq.tolist()
    assert parse_architecture(settings).rotary.frequencies == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral"])
def test_a_model_with_qk_norm_loads_in_transformers(family, tmp_path):
    fivefold.train(tiny.make_run_config(tmp_path, family, steps=1, model={"qk_norm": True}))
    convert(str(tmp_path / "out"), str(tmp_path / "hf"), "hf")
    exported_model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(loading_info.values()) and hasattr(exported_model.model.layers[0].self_attn, "q_norm")


@pytest.mark.parametrize(
    ("model", "message"),
    [({"init": "pretrained"}, "has no weights"), ({"freeze": ["*.nothing"]}, "matches no parameter")],
)
def test_missing_weights_and_unmatched_patterns_are_errors(model, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fivefold.train(tiny.make_run_config(tmp_path, model=model))
