"""Times `fivefold ckpt convert` against DeepSpeed's converters on a ZeRO-3 checkpoint, as interleaved processes.

    python benchmarks/convert.py [--gigabytes 1.5] [--world-size 4] [--repeats 3] [--no-peers] [--json]

Each pair has the same output: the fp32 weights as safetensors, or a universal checkpoint. The source is in the page
cache if it fits. Memory is the peak of anonymous memory, summed over a command's processes and sampled every 20 ms.
"""

import argparse
import importlib.util
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from fivefold.checkpoint.formats.deepspeed import write_deepspeed
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, Region, TensorInfo

TENSOR_KINDS = ("param", "exp_avg", "exp_avg_sq")
HIDDEN_SIZE, INTERMEDIATE_SIZE, VOCAB_SIZE = 768, 2048, 16384
PEER_BY_COMMAND = {"fivefold --to hf": "zero_to_fp32.py", "fivefold --to deepspeed-universal": "ds_to_universal"}


class RandomLlama(Checkpoint):
    """Random Llama weights and moments, generated on read. `gigabytes` determines the layer count."""

    format = path = "random"

    def __init__(self, gigabytes: float) -> None:
        layer_shapes = {f"self_attn.{name}_proj": (HIDDEN_SIZE, HIDDEN_SIZE) for name in "qkvo"}
        layer_shapes |= {
            "mlp.gate_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
            "mlp.up_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
            "mlp.down_proj": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
        }
        layer_shapes |= {"input_layernorm": (HIDDEN_SIZE,), "post_attention_layernorm": (HIDDEN_SIZE,)}
        layer_count = max(
            1, round((gigabytes * 1e9 / 12 - 2 * VOCAB_SIZE * HIDDEN_SIZE) / sum(map(math.prod, layer_shapes.values())))
        )
        shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, HIDDEN_SIZE)}
        shapes |= {
            f"model.layers.{i}.{name}.weight": shape for i in range(layer_count) for name, shape in layer_shapes.items()
        }
        shapes |= {"model.norm.weight": (HIDDEN_SIZE,), "lm_head.weight": (VOCAB_SIZE, HIDDEN_SIZE)}
        fp32 = np.dtype("float32")
        self.tensors = {
            f"{kind}/{name}": TensorInfo(shape, fp32) for kind in TENSOR_KINDS for name, shape in shapes.items()
        }
        config = {
            "model_type": "llama",
            "hidden_size": HIDDEN_SIZE,
            "intermediate_size": INTERMEDIATE_SIZE,
            "num_attention_heads": 12,
        }
        config |= {"vocab_size": VOCAB_SIZE, "num_hidden_layers": layer_count, "tie_word_embeddings": False}
        self.metadata = CheckpointMetadata(
            step=10, update_count=10, parameter_order=list(shapes), optimizer="adamw", model_config=config
        )
        self.notes = []
        self.rng = np.random.default_rng(0)

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        return self.rng.random(self.tensors[key].shape, np.float32)


def build_commands(source: Path, output_directory: Path, includes_peers: bool) -> dict[str, list[str | Path]]:
    convert = [Path(sys.executable).with_name("fivefold"), "ckpt", "convert", source, output_directory, "--to"]
    commands: dict[str, list[str | Path]] = {
        "fivefold --to hf": [*convert, "hf", "--dtype", "fp32"],
        "fivefold --to deepspeed-universal": [*convert, "deepspeed-universal"],
        "fivefold --to safetensors": [*convert, "safetensors"],
        "fivefold --to deepspeed": [*convert, "deepspeed", "--world-size", "3"],
    }
    if includes_peers:
        spec = importlib.util.find_spec("deepspeed")
        if spec is None or spec.origin is None:
            sys.exit("DeepSpeed is not installed. Run `make setup`, or pass --no-peers.")
        # Copied into the checkpoint, as DeepSpeed does: in its package directory, sibling files shadow other modules.
        script = shutil.copy(Path(spec.origin).parent / "utils/zero_to_fp32.py", source)
        commands["zero_to_fp32.py"] = [sys.executable, script, source, output_directory, "--safe_serialization"]
        module = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
        commands["ds_to_universal"] = [
            *module,
            "--input_folder",
            source / "global_step10",
            "--output_folder",
            output_directory,
        ]
    return commands


def get_anonymous_bytes(process: psutil.Process) -> int:
    total_bytes = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_info()
            total_bytes += memory.rss - getattr(memory, "shared", 0)
    return total_bytes


def measure_command(command: list[str | Path]) -> dict[str, float]:
    usage_before, peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | {"DS_ACCELERATOR": "cpu"})
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_anonymous_bytes(process))
            time.sleep(0.02)
        wall_seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{subprocess.list2cmdline(command)} failed:\n{log.read().decode()[-3000:]}")
    usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage_after.ru_utime + usage_after.ru_stime - usage_before.ru_utime - usage_before.ru_stime
    return {"wall_s": wall_seconds, "cpu_s": cpu_seconds, "anonymous_mb": peak_bytes / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=1.5)
    parser.add_argument("--world-size", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", help="working directory; needs just over twice the checkpoint's size")
    parser.add_argument("--no-peers", action="store_true", help="skip DeepSpeed, which may not fit in memory")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    runs: dict[str, list[dict[str, float]]] = {}
    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        source, scratch_directory = Path(directory, "source"), Path(directory, "scratch")
        source.mkdir()
        config = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}}}
        model = RandomLlama(args.gigabytes)
        options = {"world_size": args.world_size, "stage": 3, "ds_config": config, "groups": "decay-first"}
        write_deepspeed(model, source, **options, report_progress=lambda _: None)
        checkpoint_bytes = sum(file.stat().st_size for file in source.rglob("*.pt"))
        for _ in range(args.repeats):
            for name, command in build_commands(
                source, scratch_directory / "out", includes_peers=not args.no_peers
            ).items():
                scratch_directory.mkdir()
                os.sync()  # excludes the previous command's pending writes from this timing
                runs.setdefault(name, []).append(measure_command(command))
                shutil.rmtree(scratch_directory)

    results = {
        name: {key: statistics.median(run[key] for run in measurements) for key in measurements[0]}
        for name, measurements in runs.items()
    }
    for fivefold_name, peer in PEER_BY_COMMAND.items():
        if peer in results:
            results[fivefold_name]["speedup"] = results[peer]["wall_s"] / results[fivefold_name]["wall_s"]
    largest_mb = 4 * VOCAB_SIZE * HIDDEN_SIZE / 1e6
    if args.json:
        print(json.dumps({"bytes": checkpoint_bytes, "largest_tensor_mb": largest_mb, "results": results}, indent=2))
        return
    print(
        f"{checkpoint_bytes / 1e9:.2f} GB, {args.world_size} ranks, "
        f"largest tensor {largest_mb:.0f} MB, median of {args.repeats}"
    )
    print(f"{'':36}{'wall s':>8}{'CPU s':>8}{'anon MB':>9}")
    for name, result in results.items():
        row = f"{name:36}{result['wall_s']:8.2f}{result['cpu_s']:8.2f}{result['anonymous_mb']:9.0f}"
        print(row + (f"   {result['speedup']:.1f}x {PEER_BY_COMMAND[name]}" if "speedup" in result else ""))


if __name__ == "__main__":
    main()
