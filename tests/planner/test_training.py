"""Planner features used by `train`: automatic layout, batch size in tokens, and out-of-memory advice."""

import pytest
import tiny
from planner import planner_helpers
from training import fault_injection
from training.process_helpers import read_metrics, run_command

from fivefold.config import load_config
from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.model_source import read_architecture
from fivefold.planner.auto_layout import choose_auto_layout
from fivefold.planner.cluster import load_builtin_cluster
from fivefold.training import auto_sizing
from fivefold.utils.errors import UserError


def test_parallel_auto_trains_to_the_same_losses(tmp_path):
    default_config = tiny.make_run_config(tmp_path, steps=2)
    auto = default_config | {"parallel": "auto", "output": str(tmp_path / "auto")}
    assert run_command("train", default_config).exit_code == run_command("train", auto).exit_code == 0
    assert read_metrics(auto) == read_metrics(default_config)


def test_parallel_auto_uses_all_ranks_and_keeps_explicit_settings(tmp_path):
    config = load_config(planner_helpers.make_run_config(tmp_path) | {"parallel": "auto"})
    architecture = read_architecture(config.model, config.task)
    layout = choose_auto_layout(config, architecture, load_builtin_cluster("h100"), 16)
    assert layout.world_size == 16 and not layout.auto
    pinned = choose_auto_layout(
        load_config(config, ["parallel.tp=8", "parallel.timeout_s=5"]), architecture, load_builtin_cluster("h100"), 16
    )
    assert (pinned.world_size, pinned.tp, pinned.timeout_s) == (16, 8, 5)
    with pytest.raises(UserError, match="found no layout"):
        choose_auto_layout(
            config, architecture, load_builtin_cluster("a100-40gb").apply_overrides({"node": {"host_memory_gib": 8}}), 1
        )


def test_all_ranks_choose_the_same_layout_and_elastic_jobs_allow_idle_ranks(tmp_path):
    config = load_config(tiny.make_run_config(tmp_path, batch={"global_size": 2}) | {"parallel": "auto"})
    architecture = read_architecture(config.model, config.task)
    assert (
        len({auto_sizing.choose_auto_layout(config, architecture, RankInfo(rank, 4, rank % 2, 2)) for rank in range(4)})
        == 1
    )
    assert auto_sizing.choose_auto_layout(config, architecture, RankInfo(0, 7, 0, 7, is_elastic=True)).world_size == 6


def test_a_batch_in_tokens():
    settings = {"model": {"source": "x"}, "data": {"seq_len": 4096}, "batch": {"global_tokens": 2**22}}
    assert load_config(load_config(settings)).batch.global_size == 1024
    assert load_config(settings, ["batch.global_size=3"]).batch.global_size == 3
    assert load_config(load_config(settings), ["batch.global_tokens=8192"]).batch.global_size == 2
    with pytest.raises(UserError, match="such as 4001792"):
        load_config(settings, ["batch.global_tokens=4e6"])
    with pytest.raises(UserError, match="not both"):
        load_config(settings | {"batch": {"global_tokens": 4096, "global_size": 1}})


def test_out_of_memory_error_suggests_a_smaller_micro_size(tmp_path):
    config = tiny.make_run_config(
        tmp_path, data={"seq_len": 256}, batch={"global_size": 16, "micro_size": 16}, compile=False
    )
    result = run_command("train", config, patches=[fault_injection.exhaust_memory()])
    assert result.exit_code == 2 and "out of memory" in result.stderr and "Traceback" not in result.stderr
    assert load_config(config, result.stderr.splitlines()[-1].rpartition(": ")[2].split()).batch.micro_size < 16


@pytest.mark.parametrize(
    ("error", "expects_advice"),
    [
        (UserError("rank 1 failed:\nTraceback\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate"), True),
        (MemoryError(), True),
        (UserError("rank 1 died (killed by SIGKILL, as happens when memory runs out). Run again to resume."), False),
        (UserError("cannot read 'out of memory.txt'"), False),
        (RuntimeError("shapes differ"), False),
    ],
)
def test_other_errors_pass_unchanged(error, expects_advice):
    job = tiny.make_job(parallel={"dp": 2})
    with (
        pytest.raises(Exception) as raised,
        auto_sizing.explain_out_of_memory(job.config, job.architecture, job.layout, None),
    ):
        raise error
    assert (raised.value is not error and "GiB" in str(raised.value)) if expects_advice else raised.value is error


def test_a_cpu_run_that_cannot_fit_is_warned_of_first(tmp_path, capsys):
    config = load_config(planner_helpers.make_run_config(tmp_path, "405b", device="cpu"))
    with auto_sizing.explain_out_of_memory(
        config, read_architecture(config.model, config.task), ParallelLayout(), None
    ):
        assert "may run out of memory" in capsys.readouterr().err
