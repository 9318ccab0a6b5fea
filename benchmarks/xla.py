"""A step's time under `device: xla`, compared with the PyTorch backend and the same model written in plain, jitted JAX.

    python benchmarks/xla.py [--precision fp32|bf16] [--steps N]

All three start from the same weights and read the same rows, so their losses must agree. The reported time is the
median step time after the warm-up; the first step includes compilation.
"""

import argparse
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from train import WARMUP_STEPS, write_rows
from workloads import LLAMA_40M, BenchmarkCase, make_run_config

import fivefold
from fivefold.models.transformer import Transformer
from fivefold.tools.verification import load_initial_tensors
from fivefold.training.job import Job
from fivefold.utils.allocator import retain_freed_memory


def compute_jax_loss(model, dtype, weights, ids):
    def apply_linear(x, name):
        return x.astype(dtype) @ weights[f"model.{name}.weight"].astype(dtype).T

    def apply_rms_norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + model.norm_eps) * weights[f"model.{name}.weight"]

    def apply_rotary(x):
        angles = jnp.arange(ids.shape[1])[:, None, None] * jnp.array(model.rotary.frequencies)
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(dtype)

    x = weights["model.embed_tokens.weight"][ids]
    for layer in (f"layers.{index}" for index in range(model.num_layers)):
        y = apply_rms_norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            apply_linear(y, f"{layer}.self_attn.{n}_proj").reshape(*ids.shape, -1, model.head_dim) for n in "qkv"
        )
        y = jax.nn.dot_product_attention(apply_rotary(q), apply_rotary(k), v, is_causal=True)
        x += apply_linear(y.reshape(*ids.shape, -1), f"{layer}.self_attn.o_proj")
        y = apply_rms_norm(x, f"{layer}.post_attention_layernorm")
        y = jax.nn.silu(apply_linear(y, f"{layer}.mlp.gate_proj")) * apply_linear(y, f"{layer}.mlp.up_proj")
        x += apply_linear(y, f"{layer}.mlp.down_proj")
    logits = apply_linear(apply_rms_norm(x, "norm"), "embed_tokens")[:, :-1].astype(jnp.float32)
    return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0]).mean()


def run_jax_step(compute_loss, optimizer, state, ids, step_number):
    loss, gradients = jax.value_and_grad(compute_loss)({name: values[0] for name, values in state.items()}, ids)
    grad_norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
    clip, (beta1, beta2), new_state = jnp.minimum(1, optimizer.clip_norm / (grad_norm + 1e-6)), optimizer.betas, {}
    for name, (weight, exp_avg, exp_avg_sq) in state.items():
        exp_avg = beta1 * exp_avg + (1 - beta1) * clip * gradients[name]
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * (clip * gradients[name]) ** 2
        direction = (
            exp_avg / (1 - beta1**step_number) / (jnp.sqrt(exp_avg_sq / (1 - beta2**step_number)) + optimizer.eps)
        )
        new_state[name] = (
            weight - optimizer.lr * (direction + optimizer.weight_decay * (weight.ndim > 1) * weight),
            exp_avg,
            exp_avg_sq,
        )
    return new_state, loss


def train_with_jax(config):
    job = Job.from_config(fivefold.load_config(config))
    compute_loss = partial(
        compute_jax_loss, job.architecture, {"fp32": jnp.float32, "bf16": jnp.bfloat16}[config["precision"]]
    )
    step = jax.jit(partial(run_jax_step, compute_loss, job.config.optimizer), donate_argnums=0)
    tensors = load_initial_tensors(job, Transformer(job.architecture), torch.device("cpu"))
    state = {name: (jnp.array(x.numpy()), jnp.zeros(x.shape), jnp.zeros(x.shape)) for name, x in tensors.items()}
    rows = np.array([json.loads(line)["input_ids"] for line in Path(config["data"]["train"]).read_text().splitlines()])
    with retain_freed_memory():  # the allocator setting of fivefold.train
        for step_number, ids in enumerate(np.split(rows, config["steps"]), 1):
            start_time = time.perf_counter()
            state, loss = jax.block_until_ready(step(state, ids, step_number))
            yield {"loss": float(loss), "step_s": time.perf_counter() - start_time}


def train_with_fivefold(device, config):
    output = Path(config["model"]["source"], device)
    fivefold.train(config | {"device": device, "output": str(output)})
    return map(json.loads, (output / "metrics.jsonl").read_text().splitlines())


IMPLEMENTATIONS = {
    "device: xla": partial(train_with_fivefold, "xla"),
    "plain JAX": train_with_jax,
    "device: cpu": partial(train_with_fivefold, "cpu"),
}


def compare(case):
    """Prints a table, and returns each implementation's step records."""
    with tempfile.TemporaryDirectory() as directory:
        token_count = write_rows(Path(directory, "rows.jsonl"), case)
        Path(directory, "config.json").write_text(json.dumps(case.run_config["model"]["source"]))
        data = {"train": f"{directory}/rows.jsonl", "packing": False, "shuffle": False, "cache_dir": directory}
        config = case.run_config | {
            "model": {"source": directory, "init": "random"},
            "data": case.run_config["data"] | data,
        }
        config |= {"steps": WARMUP_STEPS + case.steps, "schedule": {"name": "constant"}}
        results = {name: list(run_training(config)) for name, run_training in IMPLEMENTATIONS.items()}
    times = {
        name: statistics.median(step["step_s"] for step in steps[WARMUP_STEPS:]) for name, steps in results.items()
    }
    print(f"\n{case.title}\n\n| | step, s | tokens/s | of XLA's time | first step, s | last loss |\n|-|-|-|-|-|-|")
    for name, steps in results.items():
        print(
            f"| {name} | {times[name]:.3g} | {token_count / times[name]:,.0f} "
            f"| {times[name] / times['device: xla']:.2f}x "
            f"| {steps[0]['step_s']:.1f} | {steps[-1]['loss']:.4f} |"
        )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    title = f"llama-40m, 4 x 512, {arguments.precision}"
    compare(
        BenchmarkCase(title, make_run_config(LLAMA_40M, 4, 512, precision=arguments.precision), [], arguments.steps)
    )
