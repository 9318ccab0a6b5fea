"""How long training pauses for a checkpoint, compared with DeepSpeed: llama-40m, 4 x 512, bf16, one process each.

    python benchmarks/save.py [--saves 5] [--directory DIR]

"Paused" is the time for which the training thread is blocked. fivefold then writes in the background on the same
cores, so "lost" is also reported: the duration of the steps after a save, minus that of as many steps without one.
fivefold syncs to disk before committing, and DeepSpeed does not.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from train import write_rows
from workloads import LLAMA_40M, BenchmarkCase, make_run_config

WINDOW_STEPS = 2  # every other window begins with a save


def measure_fivefold(settings, save_count):
    import fivefold
    from fivefold.training.callbacks.checkpoint_saving import CheckpointCallback
    from fivefold.training.trainer import _Trainer

    step_end_times, pauses = [], []

    def instrument_method(owner, name, record_times):
        method = getattr(owner, name)

        def wrapper(*arguments):
            start, result = time.perf_counter(), method(*arguments)
            record_times(start, time.perf_counter())
            return result

        setattr(owner, name, wrapper)

    instrument_method(_Trainer, "_run_step", lambda start, end: step_end_times.append(end))
    for name in ("on_step_finalize", "release_snapshot"):
        instrument_method(
            CheckpointCallback,
            name,
            lambda start, end: pauses.append((len(step_end_times) // (2 * WINDOW_STEPS), end - start)),
        )
    fivefold.train(settings | {"checkpoint": {"every": 2 * WINDOW_STEPS}, "monitor": {"enabled": False}})
    lost_seconds = []
    for save in range(1, save_count + 1):
        begin, middle, end = step_end_times[2 * WINDOW_STEPS * save - 1 :: WINDOW_STEPS][:3]
        lost_seconds.append((middle - begin) - (end - middle))
    return median(sum(s for index, s in pauses if index == save) for save in range(1, save_count + 1)), median(
        lost_seconds
    )


def measure_deepspeed(settings, save_count):
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import inspect

    from peers import build_deepspeed_step

    store_path = f"{settings['output']}-store"
    run_step, batches = build_deepspeed_step(settings | {"parallel": {"zero": 1}}, store_path, "deepspeed")
    engine, pauses = inspect.getclosurevars(run_step).nonlocals["engine"], []
    for _ in range(save_count):
        run_step(next(batches))
        os.sync()  # excludes the previous save's pending writes from this timing
        start = time.perf_counter()
        engine.save_checkpoint(settings["output"])
        pauses.append(time.perf_counter() - start)
    return median(pauses), median(pauses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--layers", type=int, default=LLAMA_40M["num_hidden_layers"])
    parser.add_argument("--directory", help="output directory; needs 0.6 GB for each save")
    arguments, results = parser.parse_args(), {}
    for name, measure_saves in {"fivefold": measure_fivefold, "DeepSpeed": measure_deepspeed}.items():
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            Path(directory, "config.json").write_text(json.dumps(LLAMA_40M | {"num_hidden_layers": arguments.layers}))
            settings = make_run_config(
                directory, 4, 512, steps=2 * WINDOW_STEPS * (arguments.saves + 1), output=f"{directory}/run"
            )
            write_rows(Path(directory, "rows.jsonl"), BenchmarkCase("", settings, [], settings["steps"]))
            settings["data"] |= {"train": f"{directory}/rows.jsonl", "packing": False, "cache_dir": directory}
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[name] = pool.submit(measure_saves, settings, arguments.saves).result()
    print(f"\nMedian of {arguments.saves} saves\n\n| | paused, ms | lost, ms |\n|-|-|-|")
    for name, (paused_seconds, lost_seconds) in results.items():
        print(f"| {name} | {1e3 * paused_seconds:,.0f} | {1e3 * lost_seconds:,.0f} |")


if __name__ == "__main__":
    main()
