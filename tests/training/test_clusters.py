"""Local, srun and torchrun launches, and the handling of crashed, hung and signalled ranks."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import tiny
from training import fault_injection
from training.process_helpers import (
    TIMEOUT_S,
    count_logged_steps,
    have_exited,
    read_events,
    read_metrics,
    replace_output,
    run_command,
    run_training,
    start_command,
    wait_until,
    write_run_file,
)

from fivefold.checkpoint import CheckpointStore
from fivefold.distributed.rank_info import RankInfo, read_launcher_rank_info

LONG_RUN_SETTINGS = {"steps": 10**6, "schedule": {"name": "constant"}, "checkpoint": {"every": 2}}


@contextmanager
def start_training_job(config):
    """Yields the command's process and a list of its descendants: the supervisor, then the ranks."""
    with start_command("train", config) as job:
        wait_until(lambda: count_logged_steps(config) > 2)
        (supervisor,) = psutil.Process(job.pid).children()
        yield job, [supervisor, *sorted(supervisor.children(), key=lambda process: process.pid)]


def test_local_ranks_listen_on_loopback_and_save_on_sigterm(tmp_path):
    config = tiny.make_run_config(tmp_path, **LONG_RUN_SETTINGS | {"checkpoint": {"every": 0}}, parallel={"dp": 2})
    with start_training_job(config) as (job, processes):
        connections = [connection for process in processes for connection in process.net_connections()]
        assert any(connection.status == "LISTEN" for connection in connections)
        assert all(ipaddress.ip_address(connection.laddr.ip).is_loopback for connection in connections)
        os.kill(job.pid, signal.SIGTERM)
        assert job.wait().exit_code == 0
    assert have_exited(processes)
    assert (
        CheckpointStore(config["output"]).list_steps()
        == [count_logged_steps(config)]
        == [read_events(config, "stop")[0]["step"]]
    )


@pytest.mark.parametrize(
    ("signal_number", "message"), [(signal.SIGKILL, "rank 1 died"), (signal.SIGSTOP, "rank 1 on {host} died or froze")]
)
def test_killed_or_stopped_rank_is_reported_and_leaves_no_orphan(tmp_path, signal_number, message):
    config = tiny.make_run_config(tmp_path, **LONG_RUN_SETTINGS, parallel={"dp": 3, "timeout_s": 5})
    with start_training_job(config) as (job, processes):
        processes[2].send_signal(signal_number)
        signal_time, result = time.monotonic(), job.wait()
    assert time.monotonic() - signal_time < 5 + 10  # the bound that the manual states
    assert result.exit_code == 2 and message.format(host=os.uname().nodename) in result.stderr
    assert result.stderr.count("error:") == 1 and "Traceback" not in result.stderr
    assert have_exited(processes)


def test_killing_the_command_leaves_no_orphan_and_unlocks_the_output(tmp_path):
    config = tiny.make_run_config(tmp_path, **LONG_RUN_SETTINGS, parallel={"dp": 2})
    with start_training_job(config) as (_, processes):
        job_directory = Path(processes[0].cmdline()[-1])
    wait_until(lambda: have_exited(processes))
    assert not job_directory.exists()
    assert run_command("train", config, "parallel.dp=1", f"steps={count_logged_steps(config) + 1}").exit_code == 0


@pytest.mark.parametrize(
    ("env", "expected_rank_info"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"}, None),  # the batch script itself
        (
            {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "12", "SLURM_STEP_NUM_NODES": "3"}
            | {"SLURM_STEP_NODELIST": "gpu[008-009,012]-ib,big1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "1"},
            RankInfo(5, 12, 1, 4, "tcp://gpu008-ib:20113"),
        ),
        (
            {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "SLURM_PROCID": "1"}
            | {"MASTER_ADDR": "::1", "MASTER_PORT": "29500", "TORCHELASTIC_MAX_RESTARTS": "3"},
            RankInfo(3, 4, 1, 2, "tcp://[::1]:29500", is_elastic=True),
        ),
    ],
)
def test_a_launchers_environment_is_read(env, expected_rank_info):
    assert read_launcher_rank_info(env) == expected_rank_info


# A launcher's store listens on every address, so these jobs run in isolated network namespaces.


@pytest.fixture
def hosts():
    """PIDs that own two namespaces, 10.0.0.1 and 10.0.0.2, joined by a veth pair and destroyed on process exit."""
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("making network namespaces needs root, iproute2 and util-linux")
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("this container may not make network namespaces")
    with ExitStack() as stack:
        pids = []
        for index in (1, 2):  # the host name is the IP address, so no DNS is needed
            arguments = ["unshare", "--net", "--uts", "sh", "-c", f"hostname 10.0.0.{index} && echo && exec cat"]
            namespace_process = stack.enter_context(
                subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert namespace_process.stdout.readline()
            pids.append(namespace_process.pid)
        add_veth_command = f"link add cable type veth peer name cable netns {pids[1]}\n"
        for index, pid in enumerate(pids, 1):
            script = (
                add_veth_command * (index == 1)
                + f"addr add 10.0.0.{index}/24 dev cable\nlink set cable up\nlink set lo up\n"
            )
            subprocess.run([*make_nsenter_command(pid), "ip", "-batch", "-"], input=script, text=True, check=True)
        yield pids


def make_nsenter_command(host):
    return ["nsenter", "--target", str(host), "--net", "--uts"]


@contextmanager
def start_srun_tasks(hosts, config, *patches):
    def start_task(rank, host):
        env = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "12"}
        env |= {"SLURM_STEP_NODELIST": "10.0.0.[1-2]", "SLURM_STEP_NUM_NODES": "2", "GLOO_SOCKET_IFNAME": "cable"}
        return start_command("train", config, patches=[fault_injection.enter_host_namespace(host), *patches], env=env)

    with ExitStack() as stack:
        yield [stack.enter_context(start_task(*rank_and_host)) for rank_and_host in enumerate(hosts)]


@contextmanager
def start_torchrun_agent(host, config, *options):
    arguments = [
        *make_nsenter_command(host),
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        "-m",
        "fivefold",
        "train",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    agent = psutil.Popen([*arguments, write_run_file(config)], env=env)
    try:
        yield agent
    finally:
        kill_process_tree(agent)


def kill_process_tree(agent):
    with suppress(psutil.NoSuchProcess):
        for process in [agent, *agent.children(recursive=True)]:
            process.kill()
    agent.wait()


def test_a_job_under_srun_matches_one_process(tmp_path, hosts):
    reference_config = tiny.make_run_config(tmp_path)
    config = replace_output(reference_config, "spread", parallel={"dp": "auto", "zero": 3})
    with start_srun_tasks(hosts, config) as tasks:
        first, second = (task.wait() for task in tasks)
    assert (first.exit_code, second.exit_code, second.stdout) == (0, 0, "") and "dp=2 zero=3" in first.stderr
    run_training(reference_config)
    assert read_metrics(config) == pytest.approx(read_metrics(reference_config), rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (fault_injection.hang_at_step(3, 1), "rank 1 on 10.0.0.2 is stuck"),
        (fault_injection.send_signal_at_step(3, signal.SIGKILL, 1), "rank 1 on 10.0.0.2 died"),
        (fault_injection.send_signal_at_step(3, signal.SIGKILL, 0), "rank 0 or its host"),
    ],
)
def test_job_reports_failed_rank_and_exits_without_launcher_intervention(tmp_path, hosts, fault, message):
    with start_srun_tasks(hosts, tiny.make_run_config(tmp_path, parallel={"dp": 2, "timeout_s": 4}), fault) as tasks:
        results = [task.wait() for task in tasks]
    assert all(result.exit_code for result in results)
    assert sum(result.stderr.count(f"error: {message}") for result in results) == 1
    assert not any("Traceback" in result.stderr for result in results)


@pytest.mark.slow
def test_suspended_job_resumes_and_network_partition_terminates_both_ranks(tmp_path, hosts):
    config = tiny.make_run_config(tmp_path, **LONG_RUN_SETTINGS, parallel={"dp": 2, "timeout_s": 5})
    with start_srun_tasks(hosts, config) as tasks:
        wait_until(lambda: count_logged_steps(config) > 2)
        for signal_number, delay_s in ((signal.SIGSTOP, 7), (signal.SIGCONT, 1)):
            for task in tasks:
                os.kill(task.pid, signal_number)
            time.sleep(delay_s)
        previous_step_count = count_logged_steps(config)
        wait_until(lambda: count_logged_steps(config) > previous_step_count)
        subprocess.run([*make_nsenter_command(hosts[1]), "ip", "link", "set", "cable", "down"], check=True)
        disconnect_time, (first, second) = time.monotonic(), (task.wait() for task in tasks)
    assert time.monotonic() - disconnect_time < 5 + 10
    assert "rank 1 on 10.0.0.2 died or froze" in first.stderr and "rank 0 or its host" in second.stderr


def test_a_job_on_two_hosts_under_torchrun_matches_one_process(tmp_path, hosts):
    reference_config = tiny.make_run_config(tmp_path)
    config = replace_output(reference_config, "spread", parallel={"dp": "auto", "tp": 2, "zero": 2})
    options = "--nnodes=2", "--nproc-per-node=2", "--master-addr=10.0.0.1"
    with (
        start_torchrun_agent(hosts[0], config, *options, "--node-rank=0") as first_agent,
        start_torchrun_agent(hosts[1], config, *options, "--node-rank=1") as second_agent,
    ):
        wait_until(lambda: first_agent.poll() or second_agent.poll() or first_agent.poll() == second_agent.poll() == 0)
        assert (first_agent.poll(), second_agent.poll()) == (0, 0)
    run_training(reference_config)
    assert read_metrics(config) == pytest.approx(read_metrics(reference_config), rel=1e-5)


@pytest.mark.slow
def test_elastic_job_continues_with_remaining_ranks(tmp_path, hosts):
    """With tp=2, only two of the three remaining ranks are used; the third is idle."""
    reference_config = tiny.make_run_config(
        tmp_path, steps=150, checkpoint={"every": 5}, batch={"global_size": 2}, optimizer={"lr": 1e-4}
    )
    config = replace_output(reference_config, "elastic", parallel={"dp": "auto", "tp": 2})
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400", "--rdzv-id=test", "--nnodes=1:2"
    options = *rendezvous, "--max-restarts=3", "--rdzv-conf=last_call_timeout=8,keep_alive_interval=2"
    with start_torchrun_agent(hosts[0], config, *options, "--nproc-per-node=3") as first_agent:
        with start_torchrun_agent(hosts[1], config, *options, "--nproc-per-node=1"):
            wait_until(lambda: count_logged_steps(config) > 12)
        assert first_agent.wait(TIMEOUT_S) == 0
    assert "The layout was dp=2 tp=2, and is" in read_events(config, "resume")[-1]["message"]
    run_training(reference_config)
    assert read_metrics(config) == pytest.approx(read_metrics(reference_config), rel=1e-5)
