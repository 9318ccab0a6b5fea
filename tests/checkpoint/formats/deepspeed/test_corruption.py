"""Corrupt, mismatched and malicious files raise an error that names the file. Pickled code never executes."""

import argparse
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from checkpoint.checkpoint_helpers import flip_bit
from checkpoint.formats.deepspeed.deepspeed_helpers import (
    assert_tensors_equal,
    export_deepspeed,
    export_universal,
    make_synthetic_checkpoint,
    read_all_tensors,
    replace_pickle,
)

from fivefold.checkpoint import convert
from fivefold.checkpoint.formats import torch_reader
from fivefold.checkpoint.formats.deepspeed import open_deepspeed
from fivefold.utils.errors import UserError


def write_checkpoint(kind, path, **options):
    source = make_synthetic_checkpoint(**options)
    output_directory = (
        export_universal(source, path) if kind == "universal" else export_deepspeed(source, path, 3, kind)
    )
    return next(output_directory.glob("global_step*"))


@pytest.mark.parametrize("kind", [0, 2, 3, "universal"])
@pytest.mark.parametrize("fault", ["missing", "truncated", "empty"])
def test_missing_or_truncated_file_error_names_the_file(kind, fault, tmp_path):
    tag_directory = write_checkpoint(kind, tmp_path / "source")
    for file in sorted(tag_directory.rglob("*.pt")):
        data = file.read_bytes()
        file.unlink() if fault == "missing" else file.write_bytes(data[: len(data) // 2 * (fault == "truncated")])
        with pytest.raises(UserError, match=str(file)):
            read_all_tensors(tag_directory.parent)
        file.write_bytes(data)


@pytest.mark.parametrize("kind", [0, 2, 3, "universal"])
def test_bit_flip_is_detected_or_leaves_tensors_unchanged(kind, tmp_path):
    """The checksums exclude only bytes that do not affect tensors, such as timestamps and padding."""
    tag_directory, rng = write_checkpoint(kind, tmp_path / "source"), np.random.default_rng(0)
    files, detected_count = sorted(tag_directory.rglob("*.pt")), 0
    for _ in range(120):
        file = files[rng.integers(len(files))]
        bit_location = int(rng.integers(file.stat().st_size)), int(rng.integers(8))
        flip_bit(file, *bit_location)
        try:
            assert_tensors_equal(read_all_tensors(tag_directory), make_synthetic_checkpoint().arrays)
        except UserError as error:
            assert str(file) in str(error)
            detected_count += 1
        flip_bit(file, *bit_location)
    assert detected_count > 40


def test_corrupt_value_fails_conversion_and_verification(tmp_path):
    file = write_checkpoint(3, tmp_path / "source") / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    flip_bit(
        file, file.read_bytes().index(make_synthetic_checkpoint().arrays["exp_avg/embed"].reshape(-1)[30].tobytes())
    )
    with pytest.raises(UserError, match=f"{file.name} is damaged"):
        open_deepspeed(str(file.parent)).verify()
    with pytest.raises(UserError, match=f"{file.name} is damaged"):
        convert(file.parent, tmp_path / "out", "safetensors")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (2, "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        (2, "mp_rank_00_model_states.pt"),
        (3, "zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        (3, "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("universal", "zero/up/step.pt"),
    ],
)
def test_shards_from_different_steps_are_rejected(kind, name, tmp_path):
    tag_directory = write_checkpoint(kind, tmp_path / "a")
    shutil.copy(write_checkpoint(kind, tmp_path / "b", seed=1, step=6) / name, tag_directory / name)
    with pytest.raises(UserError, match=f"different steps.*{name}"):
        open_deepspeed(str(tag_directory))


def test_reset_optimizer_is_not_a_step_mismatch(tmp_path):
    source = make_synthetic_checkpoint()
    source.metadata.update_count, source.metadata.deepspeed = 2, {"state": {"skipped_steps": 0}}
    assert open_deepspeed(str(export_deepspeed(source, tmp_path / "out", 2, 2))).metadata.update_count == 2


def test_a_renamed_parameter_raises(tmp_path):
    tag_directory = write_checkpoint("universal", tmp_path / "source")
    (tag_directory / "zero/up").rename(tag_directory / "zero/module.up")
    with pytest.raises(UserError, match=r"zero/up/fp32\.pt is missing"):
        open_deepspeed(str(tag_directory))


def test_universal_checkpoint_without_tensors_is_rejected(tmp_path):
    tag_directory = write_checkpoint("universal", tmp_path / "source")
    shutil.rmtree(tag_directory / "zero")
    with pytest.raises(UserError, match=r"optimizer_state\.pt is missing"):
        open_deepspeed(str(tag_directory))


def test_missing_tag_directory_is_reported(tmp_path):
    shutil.rmtree(write_checkpoint(1, tmp_path / "source"))
    with pytest.raises(UserError, match="global_step5 is missing"):
        open_deepspeed(str(tmp_path / "source"))


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_objects_are_never_executed(tmp_path):
    tag_directory, marker = write_checkpoint(2, tmp_path / "source"), tmp_path / "marker"
    model_states_path = tag_directory / "mp_rank_00_model_states.pt"
    extra_state = {
        "hook": FileCreatingPayload(marker),
        "args": argparse.Namespace(lr=1),
        "rng": np.arange(3),
        "seen": {1},
        "epoch": 2,
    }
    torch.save(torch.load(model_states_path) | extra_state, model_states_path)
    checkpoint = open_deepspeed(str(tag_directory))
    assert_tensors_equal(read_all_tensors(tag_directory), make_synthetic_checkpoint().arrays)
    assert checkpoint.metadata.deepspeed["state"]["epoch"] == 2
    assert any("argparse.Namespace" in note for note in checkpoint.notes)

    shard = tag_directory / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    torch.save({"optimizer_state_dict": FileCreatingPayload(marker)}, shard)
    with pytest.raises(UserError, match=f"{shard.name}.*io.open"):
        open_deepspeed(str(tag_directory))
    assert not marker.exists()


def test_loaded_tensors_match_torch(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    content = {
        "view": base[1:, ::2].T,
        "expanded": base[0, :1].expand(3),
        "parameter": torch.nn.Parameter(base.half()),
        "bf16": base.bfloat16(),
        "scalar": torch.tensor(7),
        "empty": base[:0],
    }
    torch.save(content, tmp_path / "x.pt")
    mapped_tensors, lazy_file = (
        torch_reader.load_torch_file(str(tmp_path / "x.pt")),
        torch_reader.TorchFile(torch_reader.StoragePath.from_url(tmp_path / "x.pt")),
    )
    for name, tensor in lazy_file.unpickle().items():
        buffer = np.empty(tensor.size, np.float32)
        tensor.read_into(buffer)
        assert buffer.tolist() == content[name].flatten().tolist()
        assert mapped_tensors[name].astype(float).tolist() == content[name].tolist()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"QK\x00", b"QK\x01"),  # the offset
        (b"K\x07\x85", b"K\x08\x85"),  # the size
        (b"K\x01\x85", b"K\x02\x85"),  # the stride
        (b"K\x01\x85", b"J\xff\xff\xff\xff\x85"),
        (pickle.STOP, pickle.dumps({"offset": 99}, 2)[2:-1] + pickle.BUILD + pickle.STOP),
    ],
)
def test_out_of_bounds_tensor_is_rejected(old, new, tmp_path):
    torch.save(torch.zeros(7), tmp_path / "x.pt")
    replace_pickle(tmp_path / "x.pt", lambda data: new.join(data.rsplit(old, 1)))
    with pytest.raises(UserError, match=r"x\.pt"):
        torch_reader.TorchFile(torch_reader.StoragePath.from_url(tmp_path / "x.pt")).unpickle()


def test_legacy_and_compressed_archives_are_rejected(tmp_path):
    torch.save({}, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(tmp_path / "deflated.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/data.pkl", pickle.dumps({}))
    for name in ("legacy.pt", "deflated.pt"):
        with pytest.raises(UserError, match=name):
            torch_reader.load_torch_file(str(tmp_path / name))
