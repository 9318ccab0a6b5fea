"""ZeRO stage 0 stores moments without parameter names. They are mapped to names only if that is unambiguous."""

import pytest
from checkpoint.formats.deepspeed.deepspeed_helpers import (
    assert_tensors_equal,
    export_deepspeed,
    make_synthetic_checkpoint,
    read_all_tensors,
)

from fivefold.checkpoint.formats.deepspeed import open_deepspeed

DUPLICATE_SHAPES = {"gate": (3, 4), "up": (3, 4), "norm": (4,)}
BF16_CONFIG = {"bf16": {"enabled": True}}


def make_checkpoint_with_equal_shapes_in_two_groups():
    source = make_synthetic_checkpoint(shapes=DUPLICATE_SHAPES)
    decay_group, no_decay_group = source.metadata.param_groups
    decay_group["params"], no_decay_group["params"] = ["up"], ["gate", "norm"]
    return source


@pytest.mark.parametrize(
    "source",
    [
        make_synthetic_checkpoint(shapes=DUPLICATE_SHAPES, frozen_names=["gate"]),
        make_checkpoint_with_equal_shapes_in_two_groups(),
    ],
)
def test_moments_are_omitted_if_shapes_are_ambiguous(source, tmp_path):
    output_directory = export_deepspeed(source, tmp_path / "out", 1, 0)
    assert_tensors_equal(
        read_all_tensors(output_directory),
        {key: array for key, array in source.arrays.items() if not key.startswith("exp_avg")},
    )
    assert "Only the weights" in open_deepspeed(str(output_directory)).notes[0]


@pytest.mark.parametrize(
    "source",
    [
        make_synthetic_checkpoint(shapes=DUPLICATE_SHAPES, frozen_names=["gate"]),
        make_checkpoint_with_equal_shapes_in_two_groups(),
    ],
)
@pytest.mark.parametrize("config", [BF16_CONFIG, BF16_CONFIG | {"optimizer": {"type": "AdamW"}}])
def test_master_weights_disambiguate_equal_shapes(source, config, tmp_path):
    assert_tensors_equal(read_all_tensors(export_deepspeed(source, tmp_path / "out", 1, 0, config)), source.arrays)


def test_master_weights_identify_reordered_parameters(tmp_path):
    source = make_synthetic_checkpoint(shapes=DUPLICATE_SHAPES)
    source.metadata.param_groups[0]["params"].reverse()
    assert_tensors_equal(read_all_tensors(export_deepspeed(source, tmp_path / "out", 1, 0, BF16_CONFIG)), source.arrays)


def test_frozen_parameter_with_unique_shape_is_identified(tmp_path):
    source = make_synthetic_checkpoint(frozen_names=["up"])
    output_directory = export_deepspeed(source, tmp_path / "out", 1, 0)
    assert_tensors_equal(read_all_tensors(output_directory), source.arrays)
    assert open_deepspeed(str(output_directory)).metadata.frozen_names == ["up"]


def test_moments_are_mapped_in_a_200_layer_model(tmp_path):
    source = make_synthetic_checkpoint(
        shapes={f"{i}.{name}": shape for i in range(200) for name, shape in DUPLICATE_SHAPES.items()}
    )
    assert_tensors_equal(read_all_tensors(export_deepspeed(source, tmp_path / "out", 1, 0)), source.arrays)
