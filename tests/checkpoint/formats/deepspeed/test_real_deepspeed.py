"""DeepSpeed loads exports bit-exactly and resumes training, and its checkpoints in other settings are readable."""

import importlib.util
import json
import math
import subprocess
import sys

import pytest
from checkpoint.formats.deepspeed.deepspeed_helpers import (
    assert_matches_case,
    export_deepspeed,
    export_universal,
    make_synthetic_checkpoint,
    run_deepspeed,
)

from fivefold.checkpoint.formats.deepspeed import open_deepspeed

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def make_load_case(case, stage, world_size, *, to="native", zero=None, **spec):
    """Describe one conversion. `zero` and `spec` override the saving job's settings in the loading job."""
    return {"case": case, "stage": stage, "world_size": world_size, "to": to, "zero": zero, "spec": spec}


def assert_cases_load(shared, output_directory, *batches):
    """Check every load and return the losses. Each batch is one launch, so its cases share a world_size."""
    plan = []
    for batch in batches:
        tasks = []
        for load_case in batch:
            case = shared / "deepspeed/checkpoints" / load_case["case"]
            name = f"{len(plan)}-{len(tasks)}-{load_case['case']}-to-{load_case['to']}-z{load_case['stage']}"
            source, spec, config = open_deepspeed(str(case)), {"stage": load_case["stage"], **load_case["spec"]}, None
            if load_case["zero"] is not None:
                spec["zero"] = load_case["zero"]
                config = json.loads((case / "ds_config.json").read_text()) | {"zero_optimization": load_case["zero"]}
            if load_case["to"] == "native":
                export_deepspeed(source, output_directory / name, load_case["world_size"], load_case["stage"], config)
            elif load_case["to"] == "universal":
                export_universal(source, output_directory / name)
            elif load_case["to"] == "anonymous":  # simulates a source without DeepSpeed metadata
                source.metadata.deepspeed = {}
                export_universal(source, output_directory / name)
            tasks.append(
                {
                    "name": name,
                    "load": case if load_case["to"] == "as-is" else output_directory / name,
                    "case": case,
                    "set": spec,
                }
            )
        plan.append({"world_size": batch[0]["world_size"], "tasks": tasks})
    results = run_deepspeed(shared, output_directory, plan)
    results = [[(task["name"], results[task["name"]]) for task in batch["tasks"]] for batch in plan]
    for name, result in (pair for batch in results for pair in batch):
        has_bf16_wrapper = name.endswith("z0") and "bf16" in name
        assert (result["differences"], result["step"], result["adam_steps"]) == ({}, 3, [3 + has_bf16_wrapper]), name
        assert all(math.isfinite(loss) for loss in result["losses"]), name
    return [[result["losses"] for _, result in batch] for batch in results]


def test_resharded_checkpoints_load_bit_equal_and_resume_training(shared, tmp_path):
    losses = assert_cases_load(
        shared,
        tmp_path,
        [
            make_load_case("z3_ws2_fp32_gpt2", 3, 2, to="as-is"),
            make_load_case("z3_ws2_fp32_gpt2", 1, 2),
            make_load_case("z3_ws2_fp32_gpt2", 0, 2),
            make_load_case("z3_ws2_fp32_gpt2", 2, 2, to="universal"),
            make_load_case("z3_ws2_fp32_gpt2", 3, 2, to="anonymous"),
            make_load_case("z2_ws3_bf16_llama_roundrobin", 2, 2),
            make_load_case("z2_ws3_fp32_bert_frozen", 3, 2),
            make_load_case("z3_ws3_bf16_llama_frozen", 2, 2),
        ],
        [
            make_load_case("z3_ws4_bf16_llama_subgroups", 3, 3),
            make_load_case("z2_ws2_bf16_llama_aligned", 1, 3),
            make_load_case("z0_ws2_bf16_gpt2", 2, 3),
            make_load_case("autotp_z1_tp2_dp2_bf16_llama", 3, 3, tp=1),
            make_load_case("moe_z2_ep2_ws4_bf16", 1, 3, ep=1),
        ],
        [make_load_case("pipe_z1_pp2_dp2_bf16", 1, 1, pp=1)],
    )
    original_losses, *converted = losses[0][:5]
    for converted_losses in converted:  # the second loss follows an update, so it checks hyperparameters
        assert converted_losses == pytest.approx(original_losses, rel=1e-5)


DATA_PARALLEL_CASES = [
    "z0_ws2_bf16_gpt2",
    "z0_ws2_fp32_llama",
    "z1_ws2_bf16_llama_frozen",
    "z1_ws3_fp32_gpt2",
    "z2_ws2_bf16_llama_aligned",
    "z2_ws3_fp32_bert_frozen",
    "z2_ws4_bf16_llama_tied",
    "z3_ws2_fp32_gpt2",
    "z3_ws3_bf16_llama_frozen",
    "z3_ws4_bf16_llama_subgroups",
    "universal_from_z2_ws3_bf16_llama",
    "universal_from_z3_ws2_bf16_llama",
]


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 5])
def test_every_fixture_at_every_stage(shared, tmp_path, world_size):
    data_parallel_cases = [
        make_load_case(case, stage, world_size) for case in DATA_PARALLEL_CASES for stage in range(4)
    ]
    data_parallel_cases += [
        make_load_case(case, 1 + i % 3, world_size, to="universal")
        for i, case in enumerate(DATA_PARALLEL_CASES)
        if "frozen" not in case
    ]
    special_cases = [
        make_load_case("z2_ws4_bf16_llama_tied", 3, world_size, to="anonymous"),
        make_load_case("z1_ws2_bf16_llama_fp32acc", 1, world_size),
        make_load_case("z1_ws2_bf16_llama_fp32acc", 3, world_size),
        make_load_case("z2_ws3_bf16_llama_roundrobin", 1, world_size),
        make_load_case("z2_ws3_bf16_llama_roundrobin", 3, world_size),
        make_load_case("z2_ws3_bf16_llama_roundrobin", 2, world_size, zero={}),
        make_load_case("z2_ws3_bf16_llama_roundrobin", 2, world_size, zero={}, to="universal"),
        make_load_case(
            "z3_ws3_bf16_llama_frozen", 2, world_size, zero={"round_robin_gradients": True, "parameter_alignment": True}
        ),
        make_load_case("z3_ws2_fp32_gpt2", 1, world_size, zero={"parameter_alignment": True}),
        make_load_case("z1_ws3_fp32_gpt2", 3, world_size, zero={"sub_group_size": 300}),
        make_load_case("autotp_z1_tp2_dp2_bf16_llama", 2, world_size, tp=1),
        make_load_case("autotp_z1_tp2_dp2_bf16_llama", 3, world_size, tp=1, to="universal"),
    ]
    moe_cases = [make_load_case("moe_z2_ep2_ws4_bf16", 2, world_size, ep=1, to=to) for to in ("native", "universal")]
    moe_cases.append(make_load_case("moe_z2_ep2_ws4_bf16", 0, world_size, ep=1))
    pipeline_batches = [
        [make_load_case("pipe_z1_pp2_dp2_bf16", 1, world_size, pp=1, to=to)] for to in ("native", "universal")
    ]
    assert_cases_load(shared, tmp_path, data_parallel_cases, special_cases, moe_cases, *pipeline_batches)


UNEVEN_MODEL_CONFIG = {
    "hidden_size": 36,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "attention_bias": True,
    "mlp_bias": True,
}
GENERATED_CASES = [
    (2, {"stage": 0, "dtype": "bf16", "optimizer": "fused", "tied": True, "frozen": ["layers.0.mlp.up_proj"]}),
    (2, {"stage": 0, "dtype": "bf16", "model": "bert", "tied": True, "frozen": ["layer.0.attention.self.key"]}),
    (2, {"stage": 0, "model": "bert", "tied": True, "buffers": True, "frozen": ["position_embeddings"]}),
    (2, {"stage": 0, "model": "moe", "ep": 2}),
    (2, {"stage": 0, "model": "pipe", "pp": 2}),
    (3, {"dtype": "bf16", "zero": {"elastic_checkpoint": True}}),
    (3, {"stage": 1, "zero": {"round_robin_gradients": True, "parameter_alignment": True}}),
    (3, {"stage": 3, "dtype": "bf16", "optimizer": "fused", "model": "bert", "tied": True, "buffers": True}),
    (11, {"stage": 3, "model": "mlp", "frozen": ["norm"]}),
    (11, {"stage": 1, "model": "mlp"}),
    (
        2,
        {
            "stage": 2,
            "tp": 2,
            "tied": True,
            "dtype": "bf16",
            "frozen": ["layers.0.mlp.up_proj"],
            "hf": UNEVEN_MODEL_CONFIG,
        },
    ),
    (3, {"stage": 1, "tp": 3, "hf": UNEVEN_MODEL_CONFIG}),
    (4, {"stage": 1, "model": "pipe", "pp": 2, "tied": True, "frozen": ["1.norm"]}),
    (4, {"stage": 1, "model": "moe", "ep": 4, "hf": {"num_experts": 12}}),
    (4, {"stage": 2, "model": "moe", "ep": 2, "optimizer": "fused", "frozen": ["embed"]}),
]


@pytest.mark.slow
def test_generated_checkpoints_in_other_settings_are_readable(shared, tmp_path):
    plan = [
        {"world_size": world_size, "tasks": [{"name": f"case{i}", "make": spec}]}
        for i, (world_size, spec) in enumerate(GENERATED_CASES)
    ]
    run_deepspeed(shared, tmp_path, plan)
    for i in range(len(GENERATED_CASES)):
        assert_matches_case(tmp_path / f"case{i}", tmp_path / f"case{i}")


@pytest.mark.slow
def test_ds_to_universal_reads_exported_checkpoints(shared, tmp_path):
    case = shared / "deepspeed/checkpoints/z2_ws4_bf16_llama_tied"
    for stage in (2, 3):
        output_directory = export_deepspeed(open_deepspeed(str(case)), tmp_path / f"z{stage}", 3, stage)
        command = [
            sys.executable,
            "-m",
            "deepspeed.checkpoint.ds_to_universal",
            "--input_folder",
            output_directory / "global_step3",
        ]
        subprocess.run([*command, "--output_folder", output_directory / "universal"], check=True, capture_output=True)
        assert_matches_case(output_directory / "universal", case)


LOSS_SCALER_SCRIPT = """
import sys, torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
got = torch.load(sys.argv[1], weights_only=False)["optimizer_state_dict"]["loss_scaler"]
want = DynamicLossScaler(2**8, 1000, 1, 2, False)
assert (type(got), vars(got)) == (type(want), vars(want)), vars(got)
"""


@pytest.mark.slow
def test_fp16_loss_scaler_matches_deepspeed(tmp_path):
    output_directory = export_deepspeed(
        make_synthetic_checkpoint(), tmp_path / "out", 1, 3, {"fp16": {"enabled": True, "initial_scale_power": 8}}
    )
    subprocess.run(
        [sys.executable, "-c", LOSS_SCALER_SCRIPT, next(output_directory.rglob("*optim_states.pt"))], check=True
    )
