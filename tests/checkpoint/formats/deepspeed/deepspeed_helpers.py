"""Synthetic checkpoints, tensor assertions, and helpers that modify saved files."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from fivefold.checkpoint.formats.deepspeed import open_deepspeed, write_deepspeed, write_universal
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, TensorInfo

KINDS = ("param", "exp_avg", "exp_avg_sq")
ADAM = {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-8}


class InMemoryCheckpoint(Checkpoint):
    format = path = "memory"

    def __init__(self, arrays, metadata):
        self.arrays, self.metadata, self.notes = arrays, metadata, []
        self.tensors = {key: TensorInfo(array.shape, array.dtype) for key, array in arrays.items()}

    def read(self, key, region=None):
        return self.arrays[key][region or ...]


def make_synthetic_checkpoint(seed=0, shapes=None, frozen_names=(), step=5):
    """Build a checkpoint with a weight decay group (ndim > 1), a no-decay group, a tied weight and two buffers.

    The values of `frozen_names` are exactly representable in 16 bits.
    """
    rng = np.random.default_rng(seed)
    shapes = shapes or {"embed": (13, 5), "norm": (5,), "up": (7, 5), "bias": (7,), "down": (5, 7)}
    arrays = {"buffer/count": rng.integers(0, 2**40, 3), "buffer/mask": rng.random((2, 2)) > 0.5}
    for name, shape in shapes.items():
        if name in frozen_names:
            arrays[f"param/{name}"] = np.asarray(rng.integers(-99, 99, shape), np.float32)
        else:
            arrays |= {f"{kind}/{name}": np.asarray(rng.random(shape), np.float32) for kind in KINDS}
    trainable_names = [name for name in shapes if name not in frozen_names]
    groups = [
        {**ADAM, "weight_decay": 0.1, "params": [name for name in trainable_names if len(shapes[name]) > 1]},
        {**ADAM, "weight_decay": 0.0, "params": [name for name in trainable_names if len(shapes[name]) < 2]},
    ]
    groups = [group for group in groups if group["params"]]
    metadata = CheckpointMetadata(
        step, step, {"head": next(iter(shapes))}, list(frozen_names), list(shapes), groups, "adamw"
    )
    return InMemoryCheckpoint(arrays, metadata)


def export_deepspeed(source, dst, world_size=None, stage=None, ds_config=None, groups=None):
    dst.mkdir(parents=True)
    write_deepspeed(
        source, dst, world_size=world_size, stage=stage, ds_config=ds_config, groups=groups, report_progress=int
    )
    return dst


def export_universal(source, dst, groups=None):
    dst.mkdir(parents=True)
    write_universal(source, dst, groups=groups, report_progress=int)
    return dst


def read_all_tensors(path):
    checkpoint = open_deepspeed(str(path))
    return {key: checkpoint.read(key) for key in checkpoint.tensors}


def assert_tensors_equal(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key, array in expected.items():
        assert (actual[key].dtype, actual[key].shape, actual[key].tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        ), key


def assert_matches_case(path, case_directory):
    assert_tensors_equal(read_all_tensors(path), load_file(case_directory / "expected.safetensors"))
    case, metadata = json.loads((case_directory / "case.json").read_text()), open_deepspeed(str(path)).metadata
    assert (metadata.step, metadata.update_count) == (case["step"], case["step"])
    assert (metadata.aliases, sorted(metadata.frozen_names)) == (case["aliases"], sorted(case["frozen"]))


def replace_pickle(path, transform):
    """Rewrite the archive at `path`, replacing data.pkl with `transform(data)` and updating the checksums."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, transform(data) if name.endswith("data.pkl") else data)


def run_deepspeed(shared, output_directory, plan):
    """Run `plan` with real_deepspeed.py and return the results by task name."""
    (output_directory / "plan").write_text(json.dumps(plan, default=str))
    command = [
        sys.executable,
        Path(__file__).with_name("real_deepspeed.py"),
        shared / "deepspeed",
        output_directory / "plan",
    ]
    process = subprocess.run([*command, output_directory], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    results = {path.stem: json.loads(path.read_text()) for path in output_directory.glob("*.json")}
    missing_tasks = [task["name"] for batch in plan for task in batch["tasks"] if task["name"] not in results]
    excerpt_start = max(0, process.stdout.find("Traceback") - 500)
    assert not missing_tasks, f"{missing_tasks}\n{process.stdout[excerpt_start : excerpt_start + 6000]}"
    return results
