"""Round trips over random layouts, the writers' default job settings, and invalid inputs."""

import json
import subprocess
import sys

import numpy as np
import pytest
from checkpoint.formats.deepspeed.deepspeed_helpers import (
    assert_tensors_equal,
    export_deepspeed,
    export_universal,
    make_synthetic_checkpoint,
    read_all_tensors,
)

from fivefold.checkpoint.formats import torch_reader
from fivefold.checkpoint.formats.deepspeed import open_deepspeed, write_deepspeed
from fivefold.utils.errors import UserError


@pytest.mark.parametrize("seed", range(60))
def test_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shapes = {f"p{i}": tuple(rng.integers(1, 12, rng.integers(0, 4)).tolist()) for i in range(rng.integers(2, 9))}
    stages = rng.integers(0, 4, 2).tolist()
    source = make_synthetic_checkpoint(
        seed, shapes, frozen_names=["p1"] if 0 not in stages and rng.random() < 0.5 else []
    )
    current_checkpoint = source
    for conversion_index, stage in enumerate(stages):
        zero_options = {key: bool(rng.integers(2)) for key in ("round_robin_gradients", "parameter_alignment")}
        config = {"zero_optimization": {**zero_options, "sub_group_size": int(rng.integers(0, 99))}}
        config |= [{}, {"bf16": {"enabled": True}}, {"fp16": {"enabled": True}}][rng.integers(3)]
        config |= [{}, {"optimizer": {"type": "AdamW"}}][rng.integers(2)]
        output_path = export_deepspeed(
            current_checkpoint, tmp_path / str(conversion_index), int(rng.integers(1, 14)), stage, config
        )
        assert_tensors_equal(read_all_tensors(output_path), source.arrays)
        current_checkpoint = open_deepspeed(str(output_path))
        for field in ("step", "update_count", "aliases", "frozen_names", "parameter_order"):
            assert getattr(current_checkpoint.metadata, field) == getattr(source.metadata, field), field
        for actual_group, expected_group in zip(
            current_checkpoint.metadata.param_groups, source.metadata.param_groups, strict=True
        ):
            assert actual_group.items() >= expected_group.items()
    if not source.metadata.frozen_names:
        assert_tensors_equal(
            read_all_tensors(export_universal(current_checkpoint, tmp_path / "universal")), source.arrays
        )


def test_reported_progress_sums_to_source_bytes(tmp_path):
    source, byte_counts = make_synthetic_checkpoint(frozen_names=["up"]), []
    write_deepspeed(
        source, tmp_path, world_size=3, stage=2, ds_config=None, groups=None, report_progress=byte_counts.append
    )
    assert sum(byte_counts) == sum(array.nbytes for array in source.arrays.values())


def test_scheduler_client_state_and_loss_scale_are_preserved(tmp_path):
    source = make_synthetic_checkpoint()
    scheduler = {"last_epoch": 5, "milestones": {"__items__": [[3, 1]]}}
    source.metadata.deepspeed = {"state": {"lr_scheduler": scheduler, "epoch": 2}, "loss_scale": 512.0}
    first_checkpoint = open_deepspeed(str(export_deepspeed(source, tmp_path / "a", 2, 3, {"fp16": {"enabled": True}})))
    second_directory = export_deepspeed(first_checkpoint, tmp_path / "b", stage=2)
    state = torch_reader.load_torch_file(str(second_directory / "global_step5/mp_rank_00_model_states.pt"))
    assert (state["lr_scheduler"], state["epoch"]) == ({"last_epoch": 5, "milestones": {3: 1}}, 2)
    assert (state["dp_world_size"], state["module"]["up"].dtype) == (2, np.float16)
    assert open_deepspeed(str(second_directory)).metadata.deepspeed["loss_scale"] == 512.0


def make_weights_only_checkpoint(has_parameter_order):
    source = make_synthetic_checkpoint()
    source.tensors = {key: info for key, info in source.tensors.items() if not key.startswith("exp_avg")}
    source.metadata.param_groups, source.metadata.optimizer = [], None
    source.metadata.parameter_order = source.metadata.parameter_order if has_parameter_order else []
    return source


@pytest.mark.parametrize(
    ("groups", "members"),
    [
        ("one", [["embed", "norm", "up", "bias", "down"]]),
        ("decay-first", [["embed", "up", "down"], ["norm", "bias"]]),
        ("no-decay-first", [["norm", "bias"], ["embed", "up", "down"]]),
        ([{"params": ["down", "up"]}, {"params": ["*"]}], [["down", "up"], ["embed", "norm", "bias"]]),
    ],
)
def test_explicit_parameter_groups(groups, members, tmp_path):
    if not isinstance(groups, str):
        (tmp_path / "groups.json").write_text(json.dumps(groups))
        groups = str(tmp_path / "groups.json")
    source, config = (
        make_weights_only_checkpoint(has_parameter_order=True),
        {"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}},
    )
    exported = open_deepspeed(str(export_deepspeed(source, tmp_path / "out", 2, 1, config, groups)))
    assert [group["params"] for group in exported.metadata.param_groups] == members
    assert (exported.metadata.param_groups[0]["lr"], exported.metadata.update_count) == (0.5, 0)
    assert not exported.read("exp_avg/up").any()
    assert "fresh optimizer" in source.notes[0]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (make_synthetic_checkpoint(), {"stage": None}, "--stage"),
        (make_synthetic_checkpoint(), {"world_size": None}, "--world-size"),
        (make_synthetic_checkpoint(), {"stage": 4}, "0, 1, 2 or 3"),
        (make_synthetic_checkpoint(), {"world_size": 0}, "at least 1"),
        (make_synthetic_checkpoint(), {"groups": "two"}, "neither a known word nor a file"),
        (make_synthetic_checkpoint(), {"ds_config": {"tensor_parallel": {"autotp_size": 2}}}, "tensor parallelism"),
        (
            make_synthetic_checkpoint(),
            {"ds_config": {"zero_optimization": {"sub_group_size": "big"}}},
            "sub_group_size",
        ),
        (make_weights_only_checkpoint(has_parameter_order=True), {}, "--groups, or use --to deepspeed-universal"),
        (make_weights_only_checkpoint(has_parameter_order=True), {"groups": "one"}, "learning rate"),
        (make_weights_only_checkpoint(has_parameter_order=False), {"groups": "one"}, "order of the model's parameters"),
    ],
)
def test_native_export_rejects_invalid_inputs(source, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export_deepspeed(source, tmp_path / "out", **{"world_size": 2, "stage": 3, **options})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "not JSON"),
        ('{"params": []}', "list of objects"),
        ('[{"params": ["*", "upp"]}]', "'upp' matches no"),
        ('[{"params": ["up"]}]', "exactly one"),
    ],
)
def test_invalid_groups_file_is_rejected(text, message, tmp_path):
    (tmp_path / "groups.json").write_text(text)
    with pytest.raises(UserError, match=message):
        export_deepspeed(make_synthetic_checkpoint(), tmp_path / "out", 2, 1, groups=str(tmp_path / "groups.json"))


def test_universal_export_rejects_unsupported_sources(tmp_path):
    with pytest.raises(UserError, match=r"frozen.*native"):
        export_universal(make_synthetic_checkpoint(frozen_names=["up"]), tmp_path / "a")
    with pytest.raises(UserError, match="directory's name"):
        export_universal(make_synthetic_checkpoint(shapes={"../up": (2,)}), tmp_path / "b")
    muon = make_synthetic_checkpoint()
    muon.metadata.optimizer = "muon"
    with pytest.raises(UserError, match="muon"):
        export_universal(muon, tmp_path / "c")


MEMORY_MEASUREMENT_SCRIPT = """
import json, resource, sys, tracemalloc
from fivefold.checkpoint import convert
from fivefold.checkpoint.formats import deepspeed
resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
tracemalloc.start()
convert(sys.argv[1], sys.argv[2], sys.argv[3], **json.loads(sys.argv[4]))
print(json.dumps([tracemalloc.get_traced_memory()[1], sorted({"torch", "deepspeed"} & set(sys.modules))]))
"""


def measure_conversion_memory(source, output_path, to, **options):
    command = [sys.executable, "-c", MEMORY_MEASUREMENT_SCRIPT, source, output_path, to, json.dumps(options)]
    peak_bytes, imported_modules = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert imported_modules == []
    return peak_bytes


def test_memory_stays_within_a_few_tensors(tmp_path):
    """Peak memory must scale with tensor size, not model size. The source is 300 MB in tensors of 3 MB."""
    source = make_synthetic_checkpoint(shapes={"p0": (1000, 750)})
    for i in range(1, 33):
        source.tensors |= {key.replace("p0", f"p{i}"): info for key, info in source.tensors.items() if "p0" in key}
        source.arrays |= {key.replace("p0", f"p{i}"): array for key, array in source.arrays.items() if "p0" in key}
        source.metadata.param_groups[0]["params"].append(f"p{i}")
    path = export_deepspeed(source, tmp_path / "source", 4, 3)
    for to, options in (("safetensors", {}), ("deepspeed-universal", {}), ("deepspeed", {"stage": 2})):
        assert measure_conversion_memory(path, tmp_path / "out", to, force=True, **options) < 5 * 3e6, to


def test_world_size_above_the_file_descriptor_limit(tmp_path):
    source = make_synthetic_checkpoint(frozen_names=["up"])
    measure_conversion_memory(export_deepspeed(source, tmp_path / "a", 170, 1), tmp_path / "b", "deepspeed", stage=3)
    assert_tensors_equal(read_all_tensors(tmp_path / "b"), source.arrays)
