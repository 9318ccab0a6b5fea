"""Training speed on one GPU, beside the peers.

    python benchmarks/gpu.py [CASE...] [--only TEXT...] [--deadline SECONDS] [--profile COUNT] [--output DIRECTORY]

A case is "WORKLOAD TRAINER [KEY=VALUE...]", as in "llama-1b3 fivefold precision=fp8". The trainers are `fivefold`
(`fivefold.train` with default settings), `compiled` (transformers), `deepspeed`, `liger`, `fuse` (`fivefold.fuse` in a
plain loop) and `script` (the DeepSpeed script on `fivefold.deepspeed`).

Each case is a process. They fill the compile caches in parallel, on one layer, and are then timed one at a time. A
step's time is the wall time between two lines of metrics.jsonl, so it includes data loading and logging.
"""

import argparse
import itertools
import json
import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
from gpu_workloads import WORKLOADS

# A case that waits holds a CUDA context, so those that need the least memory come first.
DEFAULT_CASES = [
    *(f"{name} fivefold" for name in ("qwen3-0.6b", "gpt2", "bert-128", "bert-512")),
    *(
        f"{name} fivefold{override}"
        for name in ("llama-1b3", "moe", "qwen2.5-1.5b")
        for override in ("", " precision=fp8")
    ),
    *(f"{name} compiled" for name in ("qwen3-0.6b", "gpt2", "bert-128", "bert-512", "llama-1b3")),
    *(f"llama-1b3 {trainer}" for trainer in ("deepspeed", "script", "fuse", "liger")),
]
REQUIRED_PACKAGES = {"deepspeed": "deepspeed", "liger": "liger_kernel"}
UNTIMED_STEP_COUNT = 4
"""CUDA graphs are captured at step 2 and verified at step 3, and a step's update runs during the next one."""
PEER_UNTIMED_STEP_COUNT = 2
PROFILED_STEP_COUNT = 4
MONITOR_INTERVAL = 20
WARM_UP_START_SHARE = 0.45
"""Of the deadline. A case whose warm-up has not started by then compiles during its untimed steps."""
WARM_UP_END_SHARE = 0.65
CASE_TIMEOUT_S = 150
POLL_INTERVAL_S = 0.0005


class CaseFailed(Exception):
    pass


class Case:
    def __init__(self, name, directory, device):
        self.name = name
        self.directory = directory
        self.device = device
        workload_name, self.trainer, *_ = name.split()
        self.workload = WORKLOADS[workload_name]
        self.untimed_step_count = UNTIMED_STEP_COUNT if self.trainer == "fivefold" else PEER_UNTIMED_STEP_COUNT
        self.log_path = directory / "worker.log"
        self.process = None
        directory.mkdir()
        self.log_path.touch()

    def warm_up(self, latest_start, deadline):
        """A failure here, such as running out of the shared GPU memory, leaves the timed run to a new process."""
        if time.monotonic() > latest_start:
            return
        try:
            self.start_phase("warm-up")
            self.wait_for_steps("warm-up", self.untimed_step_count, deadline, poll_interval_s=0.05)
            self.end_phase("warm-up", deadline)
        except CaseFailed as error:
            print(f"{self.name}: no warm-up ({error})", file=sys.stderr, flush=True)
            self.stop()

    def measure(self, deadline, is_profiled):
        if time.monotonic() > deadline:
            raise CaseFailed("not started before the deadline")
        step_count = self.untimed_step_count + self.workload.timed_step_count
        start_time = time.monotonic()
        self.start_phase("timed")
        end_times = self.wait_for_steps("timed", step_count, deadline)
        if is_profiled:
            self.process.send_signal(signal.SIGUSR2)
            self.wait_for_steps("timed", step_count + PROFILED_STEP_COUNT, deadline)
        result = self.end_phase("timed", deadline)
        lines = (self.directory / "timed" / "metrics.jsonl").read_text().splitlines()
        losses = [json.loads(line)["loss"] for line in lines[:step_count]]
        if not all(loss is not None and math.isfinite(loss) for loss in losses):
            raise CaseFailed(f"a loss is not finite: {losses}")
        timed_end_times = end_times[self.untimed_step_count - 1 : step_count]
        result["step_seconds"] = [stop - start for start, stop in itertools.pairwise(timed_end_times)]
        result["first_step_s"] = end_times[0] - start_time
        result["losses"] = losses
        return result

    def start_phase(self, phase):
        if self.process is None or self.process.poll() is not None:
            script = Path(__file__).with_name("gpu_worker.py")
            command = [sys.executable, "-u", script, self.directory, self.device, *self.name.split()]
            environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "HF_HUB_OFFLINE": "1"} | os.environ
            with self.log_path.open("ab") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                self.process = subprocess.Popen(command, bufsize=0, env=environment, **streams)
        self.process.stdin.write(f"{phase}\n".encode())

    def wait_for_steps(self, phase, step_count, deadline, poll_interval_s=POLL_INTERVAL_S):
        """Returns the time at which each line of metrics.jsonl was first seen."""
        end_times = []
        while len(end_times) < step_count:
            time.sleep(poll_interval_s)
            with suppress(FileNotFoundError):
                line_count = (self.directory / phase / "metrics.jsonl").read_bytes().count(b"\n")
                end_times += [time.monotonic()] * (line_count - len(end_times))
            self.read_result(phase, deadline)
        return end_times

    def end_phase(self, phase, deadline):
        next_signal_time = 0
        while (result := self.read_result(phase, deadline)) is None:
            if time.monotonic() > next_signal_time:
                self.process.send_signal(signal.SIGUSR1)
                next_signal_time = time.monotonic() + 10
            time.sleep(0.05)
        return result

    def read_result(self, phase, deadline):
        """None while the phase is running."""
        path = self.directory / f"{phase}.json"
        if path.exists():
            result = json.loads(path.read_text())
            if "error" in result:
                raise CaseFailed(" ".join(result["error"].split())[:300])
            return result
        if self.process.poll() is not None:
            raise CaseFailed(f"exit status {self.process.returncode}: {self.log_path.read_text()[-300:]!r}")
        if time.monotonic() > deadline:
            raise CaseFailed("timed out")
        return None

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def get_warnings(self):
        """Such as a kernel that failed its check, or graphs that were turned off."""
        return sorted(set(re.findall(r"RuntimeWarning: (.*)", self.log_path.read_text(errors="replace"))))


def format_row(case, result):
    step_seconds = result["step_seconds"]
    median_s = statistics.median(step_seconds)
    sampled_rate = ""
    if len(step_seconds) >= MONITOR_INTERVAL:
        sampled_rate = f"{case.workload.token_count / statistics.mean(step_seconds[-MONITOR_INTERVAL:]):,.0f}"
    cells = [
        case.name,
        f"{case.workload.token_count / max(median_s, POLL_INTERVAL_S):,.0f}",
        f"{1e3 * median_s:,.1f}",
        sampled_rate,
        f"{result['peak_gib']:.1f}" if "peak_gib" in result else "",
        f"{result['first_step_s']:.0f}",
        f"{result['losses'][case.untimed_step_count]:.3f}",
    ]
    return f"| {' | '.join(cells)} |"


def print_kernels(name, kernels, kernel_count):
    total_ms = sum(milliseconds for _, milliseconds, _ in kernels)
    print(f"\n{name}: {sum(count for _, _, count in kernels):,} kernels take {total_ms:,.1f} ms of a step")
    for kernel, milliseconds, count in kernels[:kernel_count]:
        print(f"{milliseconds:9.2f} ms {count:6d} {kernel[:100]}")


def select_cases(names, filters):
    selected = []
    for name in names:
        package = REQUIRED_PACKAGES.get(name.split()[1])
        if filters and not any(text in name for text in filters):
            continue
        if package and not find_spec(package):
            print(f"{name}: skipped, since {package} is not installed", file=sys.stderr)
        else:
            selected.append(name)
    return selected


def run_cases(cases, arguments):
    """Returns each case's result. One that failed has only an `error`."""
    start_time = time.monotonic()
    deadline = start_time + arguments.deadline
    latest_start = start_time + WARM_UP_START_SHARE * arguments.deadline
    warm_up_deadline = start_time + WARM_UP_END_SHARE * arguments.deadline
    if arguments.workers:
        with ThreadPoolExecutor(arguments.workers) as pool:
            list(pool.map(lambda case: case.warm_up(latest_start, warm_up_deadline), cases))
    while arguments.after and psutil.pid_exists(arguments.after) and time.monotonic() < deadline:
        time.sleep(0.2)
    print(f"Timing starts after {time.monotonic() - start_time:.0f} s.\n")
    print("| Case | Tokens/s | Step, ms | Tokens/s, last 20 steps | Peak, GiB | First step, s | Loss |")
    print("|---" * 7 + "|", flush=True)
    results = {}
    for case in cases:
        try:
            results[case.name] = case.measure(min(deadline, time.monotonic() + CASE_TIMEOUT_S), arguments.profile > 0)
            print(format_row(case, results[case.name]), flush=True)
        except CaseFailed as error:
            results[case.name] = {"error": str(error)}
            print(f"| {case.name} | failed: {error} |", flush=True)
        case.stop()
        if arguments.output:
            shutil.copy(case.log_path, arguments.output / f"{case.directory.name}.log")
            (arguments.output / "results.json").write_text(json.dumps(results))
    return results


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="CASE", help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the cases whose names contain one of these")
    parser.add_argument("--deadline", type=float, default=520, metavar="SECONDS", help="stop after this long")
    parser.add_argument("--workers", type=int, default=5, help="warm-ups that run at once; 0 for no warm-up")
    parser.add_argument("--profile", type=int, default=0, metavar="COUNT", help="list this many kernels of each case")
    parser.add_argument("--output", type=Path, metavar="DIRECTORY", help="keep the logs and results.json here")
    parser.add_argument("--after", type=int, metavar="PID", help="time nothing until this process has ended")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for testing this script")
    arguments = parser.parse_args()
    for name in arguments.cases:
        if len(name.split()) < 2 or name.split()[0] not in WORKLOADS:
            parser.error(f'"{name}" is not "WORKLOAD TRAINER"; the workloads are {", ".join(WORKLOADS)}')
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        cases = [
            Case(name, Path(directory, re.sub(r"[^\w.]+", "-", f"{index} {name}")), arguments.device)
            for index, name in enumerate(select_cases(arguments.cases, arguments.only))
        ]
        try:
            results = run_cases(cases, arguments)
        finally:
            for case in cases:
                case.stop()
        for case in cases:
            for warning in case.get_warnings():
                print(f"{case.name}: {warning}")
            if "kernels" in results[case.name]:
                print_kernels(case.name, results[case.name]["kernels"], arguments.profile)
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
