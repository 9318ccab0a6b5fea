"""Checkpoint conversion and the `ckpt` commands."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoint.checkpoint_helpers import (
    ASSETS,
    assert_checkpoint_contains,
    flip_bit,
    make_tensors,
    save_from_ranks,
    split_into_shards,
)
from safetensors import safe_open
from safetensors.numpy import save_file
from typer.testing import CliRunner

from fivefold.checkpoint import CheckpointMetadata, CheckpointStore, convert, open_checkpoint, tensor_ops
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.cli.ckpt import app
from fivefold.utils.errors import UserError


def run_ckpt_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def run_directory(tmp_path):
    save_from_ranks(
        CheckpointStore(str(tmp_path / "run")),
        3,
        metadata=CheckpointMetadata(step=3, model_config={"model_type": "llama"}),
    )
    return tmp_path / "run"


def test_safetensors_round_trip_is_lossless(output):
    tensors = make_tensors(5) | {"exp_avg/w": np.ones((4, 6), ml_dtypes.bfloat16), "buffer/none": np.ones((0, 2), bool)}
    metadata = CheckpointMetadata(
        5, 4, {"head": "w"}, ["w"], ["w"], [{"lr": 0.1}], "adamw", {"a": 1}, {"best": float("inf")}
    )
    save_from_ranks(CheckpointStore(output), 5, split_into_shards(tensors, 3), metadata=metadata)
    convert(output, f"{output}/one.safetensors", "safetensors")
    convert(f"{output}/one.safetensors", f"{output}/back", "native")
    for name in ("one.safetensors", "back"):
        checkpoint = open_checkpoint(f"{output}/{name}")
        assert_checkpoint_contains(checkpoint, tensors)
        assert (checkpoint.metadata, checkpoint.read_assets()) == (metadata, ASSETS)
    assert StoragePath.from_url(output).list_names() == ["back", "checkpoints", "one.safetensors"]


def test_files_are_compatible_with_the_safetensors_library(tmp_path):
    tensors = {"mask": np.ones(3, bool), "w": np.arange(15, dtype=np.float16).reshape(3, 5)}
    save_file(tensors, tmp_path / "theirs", {"step": "9"})
    reference_checkpoint = open_checkpoint(str(tmp_path / "theirs"))
    np.testing.assert_array_equal(reference_checkpoint.read("param/w", np.s_[1:3, 2:4]), tensors["w"][1:3, 2:4])
    convert(tmp_path / "theirs", tmp_path / "ours", "safetensors")
    with safe_open(tmp_path / "ours", "np") as exported_file:
        assert exported_file.metadata()["step"] == "9"
        np.testing.assert_array_equal(exported_file.get_tensor("param/w"), tensors["w"].astype(np.float32), strict=True)
        np.testing.assert_array_equal(exported_file.get_tensor("param/mask"), tensors["mask"], strict=True)


def test_invalid_checkpoint_error_names_the_path(tmp_path, run_directory):
    convert(run_directory, tmp_path / "whole", "safetensors")
    data = (tmp_path / "whole").read_bytes()
    cases = {"short": data[:-1], "empty": b"", "text": b"hello, world", "header": data.replace(b"F32", b"F33")}
    for name, content in cases.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "directory").mkdir()
    for name in [*cases, "directory", "absent"]:
        with pytest.raises(UserError, match=str(tmp_path / name)):
            open_checkpoint(str(tmp_path / name))
    with pytest.raises(UserError, match="nonsense://"):
        open_checkpoint("nonsense://bucket")


@pytest.mark.parametrize("dst", [".", "run", "run/checkpoints", "run/checkpoints/step-3/index.bin", "link/checkpoints"])
def test_destination_overlapping_the_source_is_rejected(tmp_path, run_directory, dst):
    (tmp_path / "link").symlink_to(run_directory)
    original_files = read_files(run_directory)
    with pytest.raises(UserError, match="would change the source"):
        convert(run_directory, tmp_path / dst, "native", force=True)
    assert read_files(run_directory) == original_files


@pytest.mark.parametrize("to", ["native", "hf", "safetensors"])
def test_overwrite_requires_force_and_is_atomic(tmp_path, run_directory, to, monkeypatch):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "mine.txt").write_text("keep")
    with pytest.raises(UserError, match="--force"):
        convert(run_directory, output_directory, to)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_files = read_files(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Cannot write .*out.*No space left"):
        patch.setattr(tensor_ops, "stream_tensors", raise_disk_full)
        convert(run_directory, output_directory, to, force=True)
    assert read_files(tmp_path) == original_files
    assert run_ckpt_command("convert", run_directory, output_directory, "--to", to, "--force").exit_code == 0
    assert open_checkpoint(str(output_directory)).format == to
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--to", "onnx"], "Choose from native"),
        (["--to", "hf", "--stage", "2"], "--stage applies only with --to deepspeed"),
        (["--to", "hf", "--dtype", "int4"], "Choose fp32"),
        (["--to", "deepspeed", "--ds-config", "absent.json"], "absent.json is missing"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, run_directory, options, message):
    with pytest.raises(UserError, match=message):
        run_ckpt_command("convert", run_directory, tmp_path / "out", *options)


def test_inspect_escapes_tensor_names(tmp_path):
    save_file({"[red]w\x1b[2J": np.zeros((2, 3), np.float32)}, tmp_path / "file")
    text = run_ckpt_command("inspect", tmp_path / "file", "--tensors").output
    assert "1 tensors, 6 values, 24 bytes, float32" in text and r"param/[red]w\x1b[2J" in text


def test_verify_checks_every_checkpoint_of_a_run(tmp_path, run_directory):
    shard = next(Path(save_from_ranks(CheckpointStore(str(run_directory)), 4)).glob("rank-00001*"))
    assert run_ckpt_command("verify", run_directory).output.count("is whole") == 2
    flip_bit(shard, 5)
    for command in (["verify", run_directory], ["convert", shard.parent, tmp_path / "out", "--to", "safetensors"]):
        with pytest.raises(UserError, match=str(shard)):
            run_ckpt_command(*command)
    assert (
        f"Ignored the checkpoint of step 4: {shard}"
        in run_ckpt_command("convert", run_directory, tmp_path / "out", "--to", "safetensors").output
    )


def test_diff_reports_metadata_shape_and_value_differences(tmp_path):
    def write_checkpoint(name, step, **tensors):
        save_file({key.replace("_", "/"): array for key, array in tensors.items()}, tmp_path / name, {"step": step})
        return tmp_path / name

    weight = np.array([1, 2, np.nan, np.inf], np.float32)
    base_path = write_checkpoint("a", "1", param_w=weight, param_v=np.ones(4), param_s=np.ones(2))
    same_weights_path = write_checkpoint(
        "same", "2", param_w=weight.astype(np.float16), param_v=np.ones(4), param_s=np.ones(2), moment_w=weight
    )
    different_path = write_checkpoint(
        "other", "1", param_v=np.array([1, 1, 1, 1.5]), param_s=np.ones(3), param_w=np.nan_to_num(weight)
    )
    assert (
        run_ckpt_command("diff", base_path, base_path).exit_code
        == run_ckpt_command("diff", base_path, same_weights_path, "--weights-only").exit_code
        == 0
    )
    assert run_ckpt_command("diff", base_path, same_weights_path).output.splitlines()[:2] == [
        "step: 1 and 2",
        f"moment/w: only in {same_weights_path}",
    ]
    result = run_ckpt_command("diff", base_path, different_path)
    assert result.exit_code == 1
    for line in ("param/v: 1 of 4 values differ; largest gap 0.5", "param/s: shapes [2] and [3]", "param/w: 2 of 4"):
        assert line in result.output


MEMORY_MEASUREMENT_SCRIPT = """
import json, re, sys
from fivefold.checkpoint import CheckpointStore
from fivefold.checkpoint import convert
from fivefold.checkpoint import open_checkpoint

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

before, root = peak(), sys.argv[1]
CheckpointStore(f"{root}/run").open_latest()
convert(f"{root}/run", f"{root}/hf", "hf", dtype="bf16")
convert(f"{root}/hf", f"{root}/one", "safetensors")
open_checkpoint(f"{root}/one").verify()
print(json.dumps([peak() - before, [name for name in ("torch", "transformers", "fsspec") if name in sys.modules]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_300_mb_conversion_has_bounded_rss_and_does_not_import_torch(tmp_path):
    tensor = np.ones((750, 1000), np.float32)
    shards_by_rank = split_into_shards({f"param/{index}": tensor for index in range(100)}, 2)
    save_from_ranks(
        CheckpointStore(str(tmp_path / "run")),
        1,
        shards_by_rank,
        metadata=CheckpointMetadata(model_config={"model_type": "llama"}),
    )
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_MEASUREMENT_SCRIPT, tmp_path], capture_output=True, text=True, check=True
    )
    peak_rss_growth, imported_modules = json.loads(result.stdout)
    assert peak_rss_growth < 8 * tensor.nbytes
    assert imported_modules == []
    for name in ("run", "hf", "one"):
        (StoragePath.from_url(tmp_path) / name).remove()


@pytest.mark.parametrize("target", [["deepspeed", "--world-size", 3, "--stage", 3], ["deepspeed-universal"]])
def test_deepspeed_conversion_through_the_cli(shared, output, target):
    source = shared / "deepspeed/checkpoints/z2_ws4_bf16_llama_tied"
    for src, dst, to in [(source, "native", ["native"]), (f"{output}/native", "ds", target)]:
        assert run_ckpt_command("convert", src, f"{output}/{dst}", "--to", *to).exit_code == 0
    assert f"format      {target[0]}\n" in run_ckpt_command("inspect", f"{output}/ds").output
    assert "is whole" in run_ckpt_command("verify", f"{output}/ds").output
    assert run_ckpt_command("diff", f"{output}/ds", source / "expected.safetensors").exit_code == 0
    assert StoragePath.from_url(output).list_names() == ["ds", "native"]
