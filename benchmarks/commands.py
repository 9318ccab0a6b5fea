"""End-to-end wall time of CLI commands: start-up, and `eval` and `benchmark_generate` compared with transformers.

python benchmarks/commands.py start|eval|generate [--scale 10]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import LLAMA_40M, make_run_config

MODEL = "HuggingFaceTB/SmolLM2-135M"
FIVEFOLD = [sys.executable, "-m", "fivefold"]
LOAD_MODEL_SCRIPT = f"""
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.float32).eval()
"""
PEER_EVAL_SCRIPT = f"""{LOAD_MODEL_SCRIPT}
ids = torch.tensor([json.loads(line)["input_ids"] for line in open(sys.argv[1])])
with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
    print(sum(model(part, labels=part, use_cache=False).loss * len(part) for part in ids.split(4)) / len(ids))
"""
PEER_GENERATE_SCRIPT = f"""{LOAD_MODEL_SCRIPT}
tokenizer = transformers.AutoTokenizer.from_pretrained("{MODEL}")
found = model.generate(**tokenizer(sys.argv[1], return_tensors="pt"), max_new_tokens=int(sys.argv[2]), do_sample=False)
print(tokenizer.decode(found[0]))
"""


def time_command(command, env=None):
    start_time = time.perf_counter()
    process = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    return time.perf_counter() - start_time


def write_run_file(directory, settings, row_count):
    rng, seq_len = random.Random(0), settings["data"]["seq_len"]
    lines = [json.dumps({"input_ids": rng.choices(range(1000, 8000), k=seq_len)}) for _ in range(row_count)]
    (directory / "rows.jsonl").write_text("\n".join(lines))
    settings["data"] |= {"packing": False, "cache_dir": str(directory)}
    (directory / "run.yaml").write_text(json.dumps(settings))
    return directory / "run.yaml"


def compare_commands(title, fivefold_command, peer_command, round_count=2):
    fivefold_seconds, peer_seconds = map(
        min,
        zip(*((time_command(fivefold_command), time_command(peer_command)) for _ in range(round_count)), strict=True),
    )
    print(
        f"{title}: {fivefold_seconds:.1f} s; transformers {peer_seconds:.1f} s; {peer_seconds / fivefold_seconds:.2f}x"
    )


def benchmark_startup(directory, _):
    """Times `--help` and a one-step run, which includes the step, one monitor sample and the final checkpoint."""
    print(f"--help: {min(time_command([*FIVEFOLD, '--help']) for _ in range(5)):.2f} s")
    (directory / "config.json").write_text(json.dumps(LLAMA_40M))
    run_file_path = write_run_file(directory, make_run_config(str(directory), 4, 512, steps=1), 4)
    for name in ("first", "second"):
        command = [
            *FIVEFOLD,
            "train",
            run_file_path,
            f"data.train={directory}/rows.jsonl",
            f"output={directory}/{name}",
        ]
        start_time, _ = time.time(), time_command(command, {"TORCHINDUCTOR_CACHE_DIR": str(directory / "kernels")})
        print(
            f"{name} run, to the end of step 1: "
            f"{(directory / name / 'metrics.jsonl').stat().st_mtime - start_time:.1f} s"
        )


def benchmark_eval(directory, scale):
    run_file_path, rows_path = (
        write_run_file(directory, make_run_config(MODEL, 4, 512) | {"model": {"source": MODEL}}, 8 * scale),
        directory / "rows.jsonl",
    )
    fivefold_command, peer_command = (
        [*FIVEFOLD, "eval", run_file_path, f"data.validation={rows_path}"],
        [sys.executable, "-c", PEER_EVAL_SCRIPT, rows_path],
    )
    compare_commands(f"eval of SmolLM2-135M on {8 * scale} x 512 tokens", fivefold_command, peer_command)


def benchmark_generate(_, scale):
    prompt, token_count = "The history of the alphabet", str(20 * scale)
    fivefold_command = [
        *FIVEFOLD,
        "generate",
        MODEL,
        "--prompt",
        prompt,
        "--max-tokens",
        token_count,
        "--temperature",
        "0",
    ]
    compare_commands(
        f"generate {token_count} tokens with SmolLM2-135M",
        fivefold_command,
        [sys.executable, "-c", PEER_GENERATE_SCRIPT, prompt, token_count],
    )


if __name__ == "__main__":
    benchmarks = {"start": benchmark_startup, "eval": benchmark_eval, "generate": benchmark_generate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--scale", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmarks[arguments.what](Path(temporary_directory), arguments.scale)
