"""Host time of one layer's forward and backward pass, compared with a compiled transformers layer.

    python benchmarks/host_time.py [--device cuda] [--profile]

The model is too small for its arithmetic to cost anything, and is timed at two depths: the difference over the added
layers is what Python, autograd and dispatch cost. CUDA graphs are off. The timings are interleaved.
"""

import argparse
import cProfile
import json
import pstats
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from fivefold.backends import state_io
from fivefold.config import load_config
from fivefold.distributed.process_group import DistributedContext
from fivefold.distributed.rank_info import RankInfo
from fivefold.models.common.inputs import Batch
from fivefold.training.hardware import choose_precision
from fivefold.training.job import Job
from fivefold.training.worker import Worker

DEPTHS = (2, 18)
ROUND_COUNT = 50
MODEL = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
TOKENS = np.random.default_rng(0).integers(64, size=(2, 8))


def make_fivefold_step(depth, device):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": depth}))
        config = {"model": {"source": directory, "init": "random"}, "data": {"seq_len": 8}, "device": device.type}
        job = Job.from_config(load_config(config | {"compile": True, "cuda_graphs": False}))
    engine = Worker(job, DistributedContext(RankInfo(), device)).backend
    state_io.load_weights(engine, None)
    sequences, positions = np.indices(TOKENS.shape)
    return partial(engine.compute_gradients, [Batch(TOKENS, TOKENS, positions, sequences, positions)] * 4)


def make_transformers_step(depth, device):
    config = transformers.AutoConfig.for_model(**MODEL, num_hidden_layers=depth, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    for layer in model.model.layers:
        layer.compile()
    tokens = torch.from_numpy(TOKENS).to(device)
    has_bf16 = choose_precision("auto", device) == "bf16"

    def run_step():
        model.zero_grad()
        for _ in range(4):
            with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        loss.item()

    return run_step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--profile", action="store_true", help="print a profile of fivefold's step")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device("cuda", 0) if arguments.device == "cuda" else torch.device("cpu")
    builders = {"fivefold": make_fivefold_step, "compiled transformers": make_transformers_step}
    steps = {(name, depth): make_step(depth, device) for name, make_step in builders.items() for depth in DEPTHS}
    best_seconds = dict.fromkeys(steps, float("inf"))
    for _ in range(ROUND_COUNT):
        for key, run_step in steps.items():
            start = time.perf_counter()
            run_step()
            best_seconds[key] = min(best_seconds[key], (time.perf_counter() - start) / 4)
    for name in builders:
        seconds = (best_seconds[name, DEPTHS[1]] - best_seconds[name, DEPTHS[0]]) / (DEPTHS[1] - DEPTHS[0])
        print(f"{name}: {seconds * 1e3:.2f} ms for each layer and micro-batch")
    if arguments.profile:
        with cProfile.Profile() as profile:
            for _ in range(10):
                steps["fivefold", DEPTHS[1]]()
        pstats.Stats(profile).sort_stats("tottime").print_stats(45)


if __name__ == "__main__":
    main()
