"""No command deletes or overwrites a file that it did not write, or that a running job needs."""

import errno
import json
import os
import stat
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from training import fault_injection, process_helpers

import fivefold
from fivefold import UserError
from fivefold.checkpoint import CheckpointStore, convert, open_checkpoint
from fivefold.checkpoint.detection import CHECKPOINT_FORMATS
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.report.history import read_history
from fivefold.report.page import write_page
from fivefold.tools.sweep import run_sweep


@pytest.fixture(params=["local", "object_store"])
def output(request):
    return StoragePath.from_url("output" if request.param == "local" else f"memory://bucket/{uuid.uuid4().hex}")


def write_file(file, content):
    file.parent.mkdir()
    file.write_bytes(content)
    return file


def read_tree(directory):
    return {
        file.path: file.read_bytes()
        for file in StoragePath.from_url(str(directory)).list_files()
        if file.name != ".lock"
    }


@pytest.mark.parametrize("kind", ["commented", "copied_from_a_run"])
def test_user_run_file_in_the_output_is_preserved(train, kind):
    content = b"# notes\nsteps: 1000\n" if kind == "commented" else Path("chat/run.yaml").read_bytes()
    run_file = write_file(StoragePath.from_url("output/run.yaml"), content)
    for step_count in (1, 2):
        train("output", step_count)
        assert run_file.read_bytes() == content
        assert read_history(run_file.parent).config["steps"] == step_count


@pytest.mark.parametrize("name", ["events.jsonl", "metrics.jsonl", "run.resolved.yaml", "rollbacks.json"])
def test_user_file_with_a_reserved_name_is_rejected(train, name):
    file = write_file(StoragePath.from_url("output") / name, b'{"text": "user data"}\n')
    with pytest.raises(UserError, match=name):
        train("output", 1)
    assert file.read_bytes() == b'{"text": "user data"}\n'


def test_output_with_another_programs_checkpoint_is_rejected(train, output):
    file = write_file(output / "checkpoints/step-5000/__0_0.distcp", b"weights")
    with pytest.raises(UserError, match="step-5000"):
        train(output, 1)
    assert file.read_bytes() == b"weights"


def test_pruning_and_superseding_keep_files_of_other_programs(train, output):
    train(output, 1)
    write_file(output / "checkpoints/step-1/evaluation/scores.json", b"scores")
    write_file(output / "checkpoints/step-0/__0_0.distcp", b"older")
    write_file(output / "checkpoints/step-9/__0_0.distcp", b"newer")
    train(output, 3, "checkpoint.keep=1")
    assert (output / "checkpoints").list_names() == ["step-0", "step-3"]
    assert (output / "checkpoints/step-0/__0_0.distcp").read_bytes() == b"older"
    assert (output / "superseded/step-9/__0_0.distcp").read_bytes() == b"newer"
    assert (output / "superseded/step-1").list_names() == ["evaluation"]
    assert (output / "superseded/step-1/evaluation/scores.json").read_bytes() == b"scores"


def test_pruning_a_linked_checkpoint_removes_only_the_link(train):
    Path("chat/checkpoints/step-3").rename("archive")
    Path("chat/checkpoints/step-3").symlink_to("../../archive")
    Path("archive/notes.txt").write_text("notes")
    expected_files = read_tree("archive")
    train("chat", 4, "checkpoint.keep=1")
    assert os.listdir("chat/checkpoints") == ["step-4"]
    assert read_tree("archive") == expected_files


def test_local_io_error_is_not_reported_as_corruption(monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os.path, "getsize", raise_io_error)
    with pytest.raises(UserError, match=r"^Cannot read .*Input/output error") as error_info:
        CheckpointStore("chat").open_latest()
    assert not isinstance(error_info.value, CorruptCheckpointError)


def test_destination_with_a_glob_character_is_rejected(train):
    with pytest.raises(UserError, match="as a pattern"):
        train("memory://bucket/run[12]", 1)


def test_write_page_overwrites_only_generated_reports():
    write_page("report.html", "first title", [])
    write_page("report.html", "second title", [])
    assert "second title" in Path("report.html").read_text()
    Path("report.html").write_text("<html>test results</html>")
    with pytest.raises(UserError, match="not a page written by fivefold"):
        write_page("report.html", "third title", [])
    assert Path("report.html").read_text() == "<html>test results</html>"


def test_sweep_keeps_another_programs_results():
    file = write_file(StoragePath.from_url("output/sweep.json"), b'{"method": "grid"}')
    with pytest.raises(UserError, match=r"sweep\.json exists"):
        run_sweep(fivefold.load_config("chat.json", ["output=output"]))
    assert file.read_bytes() == b'{"method": "grid"}'


def test_answers_do_not_overwrite_a_data_file():
    from fivefold.cli.evaluate import evaluate_model

    with pytest.raises(UserError, match="would overwrite"):
        evaluate_model("chat.json", ["task=question_answering"], answers=Path("chats.jsonl"))


@pytest.mark.parametrize("destination", ["", "job", "job/checkpoints", "job/checkpoints/step-1", "job/metrics.jsonl"])
def test_convert_does_not_replace_a_running_job(output, destination):
    write_file(output / "job/checkpoints/step-1/index.bin", b"index")
    write_file(output / "job/metrics.jsonl", b"metrics")
    with CheckpointStore(str(output / "job")).lock():
        expected_files = read_tree(output)
        with pytest.raises(UserError, match="Another job"):
            convert("chat", str(output / destination), "hf", force=True)
        assert read_tree(output) == expected_files
        convert("chat", str(output / "job/export"), "hf")
    convert("chat", str(output / destination), "hf", force=True)
    assert open_checkpoint(str(output / destination)).format == "hf"


def test_convert_writes_through_a_link_but_does_not_replace_its_target():
    Path("disk/lost+found").mkdir(parents=True)
    Path("export").symlink_to("disk")
    inode = Path("disk").stat().st_ino
    convert("chat", "export", "hf")
    assert Path("export").is_symlink()
    assert Path("disk").stat().st_ino == inode
    assert open_checkpoint("disk").format == "hf"
    with pytest.raises(UserError, match="symbolic link"):
        convert("chat", "export", "native", force=True)
    convert("chat", "disk", "native", force=True)
    assert open_checkpoint("export").format == "native"
    assert {"lost+found"} == {name for name in os.listdir("disk") if name.startswith(("lost", ".", "model"))}


@pytest.mark.slow
def test_convert_writes_into_a_mount_point():
    Path("volume").mkdir()
    if subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("mount namespaces are not permitted")
    command = f"{sys.executable} -m fivefold ckpt"
    script = f"mount -t tmpfs tmpfs volume && {command} convert chat volume --to hf && {command} verify volume"
    subprocess.run(["unshare", "-m", "sh", "-c", script], check=True)


@pytest.mark.parametrize("failing_call", range(4))
def test_failed_move_restores_the_destination(monkeypatch, failing_call):
    for name in ("config.json", "weights.bin"):
        write_file(StoragePath.from_url("export") / name, name.encode())
    expected_files = read_tree("export")
    rename, calls = os.rename, []

    def rename_or_fail(source, target):
        calls.append(source)
        if len(calls) == failing_call + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_or_fail)
    with pytest.raises(UserError, match="No space"):
        convert("chat", "export", "hf", force=True)
    assert read_tree("export") == expected_files
    assert sorted(os.listdir("export")) == ["config.json", "weights.bin"]


@pytest.mark.parametrize("to", [name for name, entry in CHECKPOINT_FORMATS.items() if entry.write])
def test_convert_syncs_every_file_and_directory_entry(monkeypatch, to):
    synced_states = {}

    def get_state(file):
        status = os.stat(file)
        return status.st_ino, sorted(os.listdir(file)) if stat.S_ISDIR(status.st_mode) else status.st_size

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_states.update([get_state(descriptor)]))
    options = {"peft": {"model": "model"}, "deepspeed": {"world_size": 2, "stage": 2}}.get(to, {})
    convert("lora" if to == "peft" else "chat", "new/parent/export", to, **options)
    for path in [Path(), Path("new"), *Path("new").rglob("*")]:
        inode, expected_state = get_state(path)
        assert synced_states.get(inode) == expected_state, path


@pytest.mark.slow
def test_slow_verification_does_not_exceed_the_collective_timeout():
    config = json.loads(Path("chat.json").read_text()) | {"output": os.path.abspath("chat"), "steps": 4}
    result = process_helpers.run_training(
        config, fault_injection.delay_verification(12), parallel={"dp": 2, "timeout_s": 5}
    )
    assert result.step == 4
