"""One case of `gpu.py`: `gpu_worker.py DIRECTORY DEVICE WORKLOAD TRAINER [KEY=VALUE...]`.

Each line of standard input names a phase: `warm-up` trains one layer to fill the compile caches, and `timed` trains the
whole model. A phase appends a line to DIRECTORY/PHASE/metrics.jsonl for each step until SIGUSR1 ends it, and then
writes DIRECTORY/PHASE.json. SIGUSR2 starts the profiler.
"""

import gc
import json
import os
import signal
import sys
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import torch
from gpu_workloads import WORKLOADS

DATA_STEP_COUNT = 16


class PhaseEnded(BaseException):
    pass


def summarize_kernels(profiler, device):
    """[name, milliseconds, count] for one step: the span between the last two runs of the least frequent kernel."""
    device_type = getattr(torch.autograd.DeviceType, device.upper())
    events = [event for event in profiler.events() if event.device_type == device_type]
    events.sort(key=lambda event: event.time_range.start)
    counts = Counter(event.name for event in events)
    marker = min((name for name, count in counts.items() if count >= 2), key=counts.get)
    *_, start, stop = (index for index, event in enumerate(events) if event.name == marker)
    durations = defaultdict(list)
    for event in events[start:stop]:
        durations[event.name].append(event.time_range.elapsed_us() / 1e3)
    kernels = [[name, sum(values), len(values)] for name, values in durations.items()]
    return sorted(kernels, key=lambda kernel: -kernel[1])


class Worker:
    def __init__(self, directory, device, workload_name, trainer, *overrides):
        self.directory = Path(directory)
        self.device = device
        self.workload = WORKLOADS[workload_name]
        self.trainer = trainer
        self.overrides = list(overrides)
        self.profiler = None

    def run_phase(self, phase):
        result = {}
        signal.signal(signal.SIGUSR1, self.end_phase)
        signal.signal(signal.SIGUSR2, self.start_profiler)
        try:
            self.train(phase)
        except PhaseEnded:
            pass
        except Exception as error:
            traceback.print_exc()
            result["error"] = f"{type(error).__name__}: {error}"
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if self.profiler and "error" not in result:
            result["kernels"] = summarize_kernels(self.profiler, self.device)
        if phase == "warm-up":
            torch.compiler.reset()  # or a different micro-batch size would switch the kernels to dynamic shapes
            gc.collect()
        if torch.cuda.is_initialized():
            result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        partial_path = self.directory / "partial.json"
        partial_path.write_text(json.dumps(result))
        partial_path.replace(self.directory / f"{phase}.json")

    def train(self, phase):
        workload = self.workload
        overrides = self.overrides
        if phase == "warm-up":
            workload = workload.replace_layer_count(1)
            overrides = [f"batch.micro_size={workload.micro_size}", *overrides]
        model_directory = self.directory / f"{phase}-model"
        workload.write_model(model_directory)
        output_directory = self.directory / phase
        if self.trainer == "fivefold":
            self.train_fivefold(workload, model_directory, output_directory, overrides)
        else:
            self.train_peer(workload, model_directory, output_directory)

    def train_fivefold(self, workload, model_directory, output_directory, overrides):
        import fivefold

        rows_path = self.directory / "rows.jsonl"
        if not rows_path.exists():
            workload.write_rows(rows_path, DATA_STEP_COUNT + workload.timed_step_count)
        config = workload.make_run_config(model_directory, rows_path, self.device)
        fivefold.train(fivefold.load_config(config | {"output": str(output_directory)}, overrides))

    def train_peer(self, workload, model_directory, output_directory):
        from gpu_peers import BUILDERS

        run_step = BUILDERS[self.trainer](model_directory, workload, self.device)
        output_directory.mkdir()
        with open(output_directory / "metrics.jsonl", "w", buffering=1) as metrics:
            while True:
                metrics.write(json.dumps({"loss": run_step()}) + "\n")

    def start_profiler(self, *_):
        self.profiler = torch.profiler.profile(
            activities=[getattr(torch.profiler.ProfilerActivity, self.device.upper())]
        )
        self.profiler.start()

    def end_phase(self, *_):
        """Python ignores an exception that is raised within a destructor, so the signal may have to be sent again."""
        if self.profiler and torch.autograd.profiler._is_profiler_enabled:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            self.profiler.stop()
            signal.signal(signal.SIGUSR1, self.end_phase)
        raise PhaseEnded


if __name__ == "__main__":
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        worker.run_phase(line.strip())
    os._exit(0)  # skips the teardown of compile workers and process groups
