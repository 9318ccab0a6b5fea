"""train, eval, generate and verify, through the command line."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from training import fault_injection
from training.process_helpers import (
    read_metrics,
    replace_output,
    run_command,
    run_on_ranks,
    run_training,
    start_command,
    wait_until,
    write_run_file,
)

from fivefold.checkpoint import convert
from fivefold.training.loggers.console_logger import format_count

INVALID_INPUT_CASES = {
    "empty file": ("", [], r"rows\.jsonl.*(empty|no )"),
    "broken line": ('{"text": "fine"}\n{"text": "cut\n', [], r"rows\.jsonl.*line 2"),
    "token past the vocabulary": ('{"input_ids": [1, 2, 257]}\n', [], r"rows\.jsonl.*257"),
    "batch below dp": (None, ["parallel.dp=8"], r"global_size \(6\) is smaller than parallel.dp \(8\)"),
    "misspelt key": (None, ["optimizer.weight_decy=0"], "weight_decy.*weight_decay"),
    "impossible layout": (None, ["parallel.tp=3"], "4 attention heads.*nearest layout that works: parallel.dp=3"),
    "no weights": (None, ["model.init=pretrained"], "has no weights"),
    "no output": (None, ["output=null"], "output is not set"),
    "output under a file": (None, [f"output={__file__}/run"], "Cannot create"),
    "no such checkpoint": (None, ["checkpoint.init_from=absent/step-1"], "absent/step-1 does not exist"),
    "pattern that freezes nothing": (None, ["model.freeze=*.99.*"], r"\*\.99\.\*"),
}


@pytest.mark.parametrize("name", INVALID_INPUT_CASES)
def test_invalid_input_prints_one_error_before_training(tmp_path, name):
    rows, overrides, message = INVALID_INPUT_CASES[name]
    if rows is not None:
        (tmp_path / "rows.jsonl").write_text(rows)
        overrides = [f"data.train={tmp_path}/rows.jsonl"]
    result = run_command("train", tiny.make_run_config(tmp_path), *overrides)
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(rf"error: .*{message}.*\n", result.stderr)
    assert not (tmp_path / "out/metrics.jsonl").exists()


@pytest.fixture(scope="module")
def trained_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    rows = [json.dumps({"text": line}) for line in tiny.TEXT.splitlines()[:13]]
    (directory / "held.jsonl").write_text("\n".join(rows))
    data = {"validation": str(directory / "held.jsonl"), "seq_len": 80}
    config = tiny.make_run_config(
        directory, "qwen3-moe", data=data, steps=25, eval={"every": 10}, optimizer={"lr": 0.02}
    )
    result = run_command("train", config)
    assert result.stdout == f"Step 25 is saved in {config['output']}/checkpoints/step-25\n"
    convert(config["output"], str(directory / "export"), "hf")
    return config


@pytest.fixture(scope="module")
def exported_model(trained_config):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(Path(trained_config["output"]).with_name("export"))


def test_validation_runs_on_schedule_and_does_not_affect_training(trained_config):
    assert [step for step, loss in enumerate(read_metrics(trained_config, "validation_loss"), 1) if loss] == [
        10,
        20,
        25,
    ]
    no_validation_config = replace_output(trained_config, "without", data={"validation": None})
    run_training(no_validation_config)
    assert read_metrics(no_validation_config) == read_metrics(trained_config)


def test_eval_loss_matches_transformers_under_any_layout(trained_config, exported_model):
    rows = [torch.tensor([list(line.encode())]) for line in tiny.TEXT.splitlines()[:13]]
    with torch.no_grad():
        loss_sum = sum(
            torch.nn.functional.cross_entropy(exported_model(r).logits[0, :-1], r[0, 1:], reduction="sum") for r in rows
        )
    token_count = sum(row.numel() - 1 for row in rows)
    result = json.loads(run_command("eval", trained_config, "--json", "data.packing=false", "data.train=null").stdout)
    checkpoint = f"{trained_config['output']}/checkpoints/step-25"
    assert result == {
        "checkpoint": checkpoint,
        "loss": pytest.approx(float(loss_sum) / token_count, rel=1e-5),
        "tokens": token_count,
    }
    for parallel in ({"dp": 3, "zero": 3}, {"tp": 2, "pp": 2}, {"cp": 2, "ep": 2}):
        for rank_result in run_on_ranks(
            tiny.merge_configs(trained_config, {"parallel": parallel}),
            "fivefold.training.standalone_evaluation",
            "evaluate",
        ):
            assert rank_result.loss == pytest.approx(read_metrics(trained_config, "validation_loss")[-1], rel=1e-6)


def test_generate_matches_transformers(trained_config, exported_model):
    run_generate = partial(
        run_command, "generate", trained_config["output"], "--prompt", "Line 7: the", "--max-tokens", 30
    )
    expected_ids = exported_model.generate(torch.tensor([list(b"Line 7: the")]), max_new_tokens=30, do_sample=False)[0]
    assert run_generate("--temperature", 0).stdout == bytes(expected_ids.tolist()).decode() + "\n"
    assert run_generate("--seed", 1).stdout == run_generate("--seed", 1).stdout != run_generate("--seed", 2).stdout


def test_verify_passes_on_a_shrunken_model_and_fails_without_a_reduction(tmp_path):
    config = tiny.make_run_config(tmp_path, parallel={"tp": 2})
    large_model_override = "model.overrides={hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80}"
    result = run_command("verify", config, large_model_override, "--shrink")
    assert result.exit_code == 0 and "on a shrunken model" in result.stdout and "Passed" in result.stdout
    assert run_on_ranks(config, "fivefold.tools.verification", "verify", 1e-5)[0].passed
    faulty_result = run_on_ranks(
        config, "fivefold.tools.verification", "verify", 1e-4, patches=[fault_injection.skip_replica_reduction()]
    )[0]
    assert not faulty_result.passed and "norm.weight" in next(iter(faulty_result.errors))
    strict_result = run_command("verify", config, "parallel.tp=1", "--tolerance", 1e-12)
    assert strict_result.exit_code == 2 and "differ from one process's" in strict_result.stderr


def test_missing_compiler_warns_once_and_training_succeeds(tmp_path):
    config = tiny.make_run_config(
        tmp_path, compile=True, steps=2, parallel={"dp": 2, "zero": 2, "offload": "optimizer"}
    )
    result = run_command("train", config, env={"PATH": str(tmp_path), "CXX": "g++"})
    assert result.exit_code == 0 and result.stderr.count("lacks a C++ compiler") == 1


def test_unwritable_compile_cache_warns_once_and_training_succeeds(tmp_path):
    cache_directory = f"{__file__}/cache"  # a path under a file is unwritable even for root
    config = tiny.make_run_config(tmp_path, steps=2, parallel={"pp": 2})
    result = run_command("train", config, env={"TORCHINDUCTOR_CACHE_DIR": cache_directory})
    assert (
        result.exit_code == 0
        and result.stderr.count(f"Cannot write to TORCHINDUCTOR_CACHE_DIR, {cache_directory}") == 1
    )


@pytest.mark.slow
def test_compile_cache_is_usable_after_sigkill_during_compilation(tmp_path):
    config, env = (
        tiny.make_run_config(tmp_path, compile=True, steps=2),
        {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")},
    )
    with start_command("train", config, env=env) as first_job:
        wait_until(lambda: any(tmp_path.glob("kernels/*/*.main.cpp")) and psutil.Process(first_job.pid).children())
        for process in psutil.Process(first_job.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        first_job.process.kill()
    assert run_command("train", config, env=env).exit_code == 0
    unwritable_cache_config = replace_output(config, "unwritable")
    assert (
        run_command("train", unwritable_cache_config, env={"TORCHINDUCTOR_CACHE_DIR": f"{__file__}/cache"}).exit_code
        == 0
    )
    assert read_metrics(unwritable_cache_config) == read_metrics(config)


def test_terminal_shows_a_progress_bar_below_log_messages(tmp_path):
    config = tiny.make_run_config(tmp_path, data={"validation": str(tmp_path / "text.txt")}, eval={"max_sequences": 2})
    master_fd, slave_fd = pty.openpty()
    env = {key: value for key, value in os.environ.items() if "COLOR" not in key} | {"TERM": "xterm", "COLUMNS": "80"}
    arguments, terminal_output = [sys.executable, "-m", "fivefold", "train", write_run_file(config)], b""
    with (
        subprocess.Popen(arguments, stdout=slave_fd, stderr=slave_fd, env=env),
        suppress(OSError),
        open(master_fd, "rb", 0) as terminal,
    ):
        os.close(slave_fd)
        while chunk := terminal.read(4096):
            terminal_output += chunk
    assert terminal_output.rindex(b"\x1b[?25h") > terminal_output.rindex(b"\x1b[?25l")  # the cursor is visible again
    lines = [re.sub(r"\x1b\[[\d;?]*\w", "", line.split("\r")[-1]) for line in terminal_output.decode().split("\r\n")]
    assert lines[0].startswith("llama, 21.9K parameters")
    assert lines[1].startswith("step 6: validation loss")
    assert re.fullmatch(r"step 6/6 ━+ loss \d\.\d{4}  [\d,]+ tokens/s  MFU \d+%  0:00:00 left", lines[2])


def test_sizes_are_abbreviated():
    counts = [812, 21_936, 999_700, 134_515_008, 1_345_000_001, 70_553_706_496]
    assert list(map(format_count, counts)) == ["812", "21.9K", "1M", "135M", "1.35B", "70.6B"]
