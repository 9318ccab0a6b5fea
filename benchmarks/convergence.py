"""The validation loss of a byte-level Llama on real text under several settings, each with several seeds.

    python benchmarks/convergence.py TRAIN.txt VALIDATION.txt "" optimizer.state_dtype=bf16
    python benchmarks/convergence.py TRAIN.txt VALIDATION.txt precision=bf16 precision=fp8 --common device=cuda

A variant is a space-separated list of run file overrides. Each is compared with the first.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from workloads import make_llama_config

import fivefold
from fivefold.backends import eight_bit


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_path")
    parser.add_argument("validation_path")
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--common", default="", help="overrides for every variant")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--width", type=int, default=128, help="a multiple of 64")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--emulate-fp8", action="store_true", help="allow precision=fp8 on a CPU")
    return parser.parse_args()


def measure_validation_loss(arguments, variant, seed):
    with tempfile.TemporaryDirectory() as directory:
        model_config = make_llama_config(257, arguments.width, arguments.width * 11 // 4, arguments.layers, 8, 4)
        Path(directory, "config.json").write_text(json.dumps(model_config))
        data = {"train": arguments.train_path, "validation": arguments.validation_path}
        settings = {
            "model": {"source": directory, "init": "random"},
            "data": data | {"tokenizer": "bytes", "seq_len": 128},
            "batch": {"global_size": 4},
            "optimizer": {"lr": 6e-4},
            "schedule": {"warmup_steps": 40},
            "steps": 500,
            "seed": seed,
            "device": "cpu",
            "eval": {"every": 0},
            "checkpoint": {"every": 0},
            "output": f"{directory}/output",
        }
        config = fivefold.load_config(settings, [*arguments.common.split(), *variant.split()])
        return fivefold.train(config).validation_loss


def main():
    arguments = parse_arguments()
    if arguments.emulate_fp8:
        eight_bit.check_precision_supported = lambda *_: None
    baseline_loss = None
    for variant in arguments.variants:
        losses = [measure_validation_loss(arguments, variant, seed) for seed in arguments.seeds]
        mean_loss = statistics.mean(losses)
        baseline_loss = baseline_loss or mean_loss
        formatted_losses = ", ".join(f"{loss:.4f}" for loss in losses)
        difference = mean_loss / baseline_loss - 1
        print(f"{variant or 'default'}: {formatted_losses}; mean {mean_loss:.4f} ({difference:+.3%})", flush=True)


if __name__ == "__main__":
    main()
