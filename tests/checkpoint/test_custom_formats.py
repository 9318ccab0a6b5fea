"""`register_checkpoint_format`, with the npz format that docs/extending.md defines."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import tiny

import fivefold
from fivefold.checkpoint import Checkpoint, CheckpointMetadata, TensorInfo, convert, open_checkpoint
from fivefold.checkpoint.detection import CHECKPOINT_FORMATS
from fivefold.utils.errors import UserError

DOCS_PATH = Path(__file__).resolve().parents[2] / "docs" / "extending.md"


@pytest.fixture(scope="module")
def run_config(tmp_path_factory):
    config = tiny.make_run_config(tmp_path_factory.mktemp("run"), steps=1, compile=False)
    fivefold.train(config)
    return config


@pytest.fixture(autouse=True)
def npz_format():
    section = DOCS_PATH.read_text().partition("## Checkpoint formats")[2]
    source = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    namespace = {"io": io, "np": np, "fivefold": fivefold}
    exec(
        source,
        namespace
        | {exported_class.__name__: exported_class for exported_class in (Checkpoint, CheckpointMetadata, TensorInfo)},
    )
    yield
    CHECKPOINT_FORMATS.unregister("npz")


def test_format_is_written_detected_and_used_for_init_from(run_config, tmp_path):
    npz_path = tmp_path / "model.npz"
    convert(run_config["output"], npz_path, "npz")
    convert(npz_path, tmp_path / "native", "native")
    expected = open_checkpoint(run_config["output"])
    round_trip = open_checkpoint(str(tmp_path / "native"))
    assert open_checkpoint(str(npz_path)).format == "npz"
    assert round_trip.tensors == expected.tensors
    for key in expected.tensors:
        np.testing.assert_array_equal(round_trip.read(key), expected.read(key))

    evaluation_config = tiny.merge_configs(run_config, {"data": {"validation": run_config["data"]["train"]}})
    evaluation_config["data"]["seq_len"] = 256
    expected_loss = fivefold.evaluate(evaluation_config).loss
    changes = {"output": None, "checkpoint": {"init_from": str(npz_path)}}
    assert fivefold.evaluate(evaluation_config | changes).loss == expected_loss


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("npz", {"dtype": "bf16"}, "--dtype applies only with --to hf or peft, not npz"),
        ("run-directory", {}, "Unknown format 'run-directory'. Choose from native, .*, deepspeed-universal, npz"),
    ],
)
def test_invalid_conversion_is_rejected(run_config, tmp_path, to, options, message):
    with pytest.raises(UserError, match=message):
        convert(run_config["output"], tmp_path / "destination", to, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "neither read nor write"),
        ({"read": print}, "both detect and read"),
        ({"write": print, "option_names": ("level",)}, "option_names must be among"),
        ({"write": print, "lora_mode": "merged"}, "lora_mode must be one of"),
    ],
)
def test_invalid_registration_is_rejected(fields, message):
    with pytest.raises(UserError, match=message):
        fivefold.register_checkpoint_format("rejected", fivefold.CheckpointFormat(**fields))
