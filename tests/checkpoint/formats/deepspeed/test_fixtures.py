"""Checkpoints saved by DeepSpeed, compared with the tensors of the engine that saved them."""

import dataclasses
import json
import shutil

import fsspec
import numpy as np
import pytest
from checkpoint.formats.deepspeed.deepspeed_helpers import (
    assert_matches_case,
    assert_tensors_equal,
    export_deepspeed,
    export_universal,
    read_all_tensors,
)
from safetensors.numpy import load_file

from fivefold.checkpoint import convert, open_checkpoint
from fivefold.checkpoint.formats.deepspeed import is_deepspeed_checkpoint, open_deepspeed
from fivefold.utils.errors import UserError

CASES = """autotp_z1_tp2_dp2_bf16_llama moe_z2_ep2_ws4_bf16 pipe_z1_pp2_dp2_bf16 universal_from_z2_ws3_bf16_llama
universal_from_z3_ws2_bf16_llama z0_ws2_bf16_gpt2 z0_ws2_fp32_llama z1_ws2_bf16_llama_fp32acc z1_ws2_bf16_llama_frozen
z1_ws3_fp32_gpt2 z2_ws2_bf16_llama_aligned z2_ws3_bf16_llama_roundrobin z2_ws3_fp32_bert_frozen z2_ws4_bf16_llama_tied
z3_ws2_fp32_gpt2 z3_ws3_bf16_llama_frozen z3_ws4_bf16_llama_subgroups""".split()  # noqa: SIM905


@pytest.fixture
def cases_directory(shared):
    return shared / "deepspeed/checkpoints"


@pytest.mark.parametrize("name", CASES)
def test_converts_bit_equal(cases_directory, name, tmp_path):
    assert_matches_case(cases_directory / name, cases_directory / name)
    open_checkpoint(str(cases_directory / name)).verify()
    convert(cases_directory / name, tmp_path / "out.safetensors", "safetensors")
    assert_tensors_equal(
        load_file(tmp_path / "out.safetensors"), load_file(cases_directory / name / "expected.safetensors")
    )


@pytest.mark.parametrize("name", CASES)
def test_resharding_through_intermediate_formats(cases_directory, name, tmp_path):
    source = open_deepspeed(str(cases_directory / name))
    convert(cases_directory / name, tmp_path / "native", "native")
    intermediate = open_checkpoint(str(tmp_path / "native"))
    assert dataclasses.asdict(intermediate.metadata) == dataclasses.asdict(source.metadata)
    if not source.metadata.frozen_names:
        intermediate = open_deepspeed(str(export_universal(intermediate, tmp_path / "universal")))
    for stage in (1, 3):
        output_directory = export_deepspeed(intermediate, tmp_path / f"z{stage}", 5, stage)
        assert_matches_case(output_directory, cases_directory / name)
        groups = open_deepspeed(str(output_directory)).metadata.param_groups
        assert [g["params"] for g in groups] == [g["params"] for g in source.metadata.param_groups]


@pytest.mark.parametrize("name", ["autotp_z1_tp2_dp2_bf16_llama", "z3_ws3_bf16_llama_frozen", "z1_ws3_fp32_gpt2"])
def test_region_read_matches_full_tensor_slice(cases_directory, name):
    checkpoint, rng = open_deepspeed(str(cases_directory / name)), np.random.default_rng(0)
    for key, info in checkpoint.tensors.items():
        region = tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in info.shape)
        assert_tensors_equal({key: checkpoint.read(key, region)}, {key: checkpoint.read(key)[region]})


def test_metadata_matches_the_saved_job(cases_directory):
    case = cases_directory / "z2_ws3_bf16_llama_roundrobin"
    metadata = open_deepspeed(str(case)).metadata
    assert metadata.parameter_order[:2] == ["model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight"]
    decay_group, no_decay_group = metadata.param_groups
    assert decay_group["params"] == [name for name in metadata.parameter_order if "norm" not in name]
    assert (decay_group["weight_decay"], no_decay_group["weight_decay"], decay_group["betas"]) == (
        0.1,
        0.0,
        [0.9, 0.95],
    )
    assert (metadata.optimizer, metadata.model_config["model_type"]) == ("adamw", "llama")
    assert metadata.deepspeed["ds_config"] == json.loads((case / "ds_config.json").read_text())


def test_tag_directory_and_url_open_with_assets(cases_directory, tmp_path, memory_url):
    case = shutil.copytree(
        cases_directory / "z3_ws3_bf16_llama_frozen", tmp_path / "case", copy_function=shutil.copyfile
    )
    case.chmod(0o755)
    (case / "tokenizer.json").write_text("{}")
    fsspec.filesystem("memory").put(f"{case}/", f"{memory_url}/", recursive=True)
    for path in (f"{case}/global_step3", memory_url, f"{memory_url}/global_step3/"):
        assert is_deepspeed_checkpoint(path)
        assert_matches_case(path, case)
        assert open_deepspeed(path).read_assets() == {"tokenizer.json": b"{}"}
    assert not any(is_deepspeed_checkpoint(str(path)) for path in (tmp_path, tmp_path / "absent", case / "latest"))


@pytest.mark.parametrize("name", ["moe_z2_ep2_ws4_bf16", "pipe_z1_pp2_dp2_bf16", "autotp_z1_tp2_dp2_bf16_llama"])
def test_missing_file_error_names_the_file(cases_directory, name, tmp_path):
    for file in (cases_directory / name / "global_step3").iterdir():
        incomplete_directory = shutil.copytree(
            file.parent, tmp_path / file.name / "tag", ignore=shutil.ignore_patterns(file.name)
        )
        expected_pattern = (
            "layer_" if file.name == "layer_00-model_states.pt" else file.name
        )  # tied layers have no index
        with pytest.raises(UserError, match=expected_pattern):
            read_all_tensors(incomplete_directory)


@pytest.mark.parametrize("name", ["z2_ws3_fp32_bert_frozen", "z3_ws3_bf16_llama_frozen"])
def test_tied_frozen_and_buffers_load_strictly(cases_directory, name):
    """Aliases of tied weights must be preserved, or load_state_dict(strict=True) fails."""
    import torch
    import transformers

    def compute_logits(tensors, aliases):
        config = transformers.AutoConfig.from_pretrained(cases_directory / name)
        model = getattr(transformers, config.architectures[0])(config).eval()
        model.register_buffer("extra_scale", torch.zeros(7))
        model.register_buffer("extra_count", torch.zeros(3, dtype=torch.long))
        state = {key.partition("/")[2]: torch.tensor(t) for key, t in tensors.items() if not key.startswith("exp_avg")}
        model.load_state_dict(
            state | {alias: state[stored_name] for alias, stored_name in aliases.items()}, strict=True
        )
        return model(torch.arange(12)[None]).logits

    aliases = json.loads((cases_directory / name / "case.json").read_text())["aliases"]
    actual_logits = compute_logits(
        read_all_tensors(cases_directory / name), open_deepspeed(str(cases_directory / name)).metadata.aliases
    )
    assert torch.equal(
        actual_logits, compute_logits(load_file(cases_directory / name / "expected.safetensors"), aliases)
    )
