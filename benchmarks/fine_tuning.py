"""Fine-tuning on chats, in full and with LoRA, compared with the Hugging Face Trainer and the Trainer with PEFT.

    python benchmarks/fine_tuning.py SQUAD.json [--only full|lora] [--rounds N] [--steps N] [--model NAME]

A chat is one of SQuAD's paragraphs and up to five of its questions, each with its answer. Both trainers get the same
chats in the same steps, in bf16, and score only the answers. Speed is real tokens, without padding, over the time of
all steps after the warm-up, in the best round. The first losses show that the workloads are identical.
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

from fivefold.models.model_source import resolve_pretrained_directory

WARMUP_STEPS, BATCH_SIZE, SEQ_LEN, LR, LORA_RANK = 2, 8, 1024, 2e-5, 16  # BATCH_SIZE is the Trainer's default


def sample_chats(squad_path, chat_count):
    paragraphs = [
        paragraph for article in json.loads(squad_path.read_bytes())["data"] for paragraph in article["paragraphs"]
    ]
    rng = random.Random(0)
    for paragraph in rng.sample(paragraphs, chat_count):
        questions = paragraph["qas"][: rng.randint(1, 5)]
        turn_texts = [text for qa in questions for text in (qa["question"], qa["answers"][0]["text"])]
        turn_texts[0] = f"{paragraph['context']}\n\n{turn_texts[0]}"
        yield [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turn_texts)]


def encode_chat(tokenizer, messages):
    def encode_prefix(message_count, **options):
        return tokenizer.apply_chat_template(messages[:message_count], **options)["input_ids"]

    input_ids = encode_prefix(len(messages))
    labels = [-100] * len(input_ids)
    for turn in range(1, len(messages), 2):
        start = len(encode_prefix(turn, add_generation_prompt=True))
        stop = input_ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:stop] = input_ids[start:stop]
    return {"input_ids": input_ids, "attention_mask": [1] * len(input_ids), "labels": labels}


def run_hf_trainer(directory, lora):
    """Trains with transformers.Trainer. Returns one record per step, with the keys of fivefold's metrics.jsonl."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(directory / "model")
    rows = [encode_chat(tokenizer, json.loads(line)["messages"]) for line in (directory / "chats.jsonl").open()]
    # Under PEFT the frozen weights may be bf16, which is faster. Full fine-tuning needs them in fp32.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory / "model", dtype="bfloat16" if lora else "float32"
    )
    if lora:
        import peft

        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, settings)
    steps = []

    class StepTimerCallback(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start_time = time.perf_counter()

        def on_step_end(self, *_, **__):
            tokens = sum(len(row["labels"]) for row in rows[len(steps) * BATCH_SIZE :][:BATCH_SIZE])
            steps.append({"step_s": time.perf_counter() - self.start_time, "tokens": tokens})

        def on_log(self, *_, logs, **__):
            steps[-1].setdefault("loss", logs.get("loss"))

    settings = {
        "per_device_train_batch_size": BATCH_SIZE,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
    }
    settings |= {"learning_rate": LR, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
    transformers.Trainer(
        model,
        transformers.TrainingArguments(directory, bf16=True, use_cpu=not torch.cuda.is_available(), **settings),
        train_dataset=rows,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        callbacks=[StepTimerCallback],
    ).train()
    return steps


def make_run_config(directory, lora, step_count):
    return {
        "task": "sft",
        "model": {"source": str(directory / "model"), "lora": {"rank": LORA_RANK} if lora else None},
        "data": {"train": str(directory / "chats.jsonl"), "seq_len": SEQ_LEN, "cache_dir": str(directory)}
        | {"packing": False, "shuffle": False},
        "batch": {"global_size": BATCH_SIZE},
        "optimizer": {"lr": LR, "betas": [0.9, 0.999], "weight_decay": 0},
        "schedule": {"name": "constant"},
        "precision": "bf16",
        "steps": step_count,
    }


def measure_training(implementation, directory, lora, step_count):
    """Returns tokens per second, the peak RSS in bytes, and the first four losses as text."""
    with tempfile.TemporaryDirectory(dir=directory) as output_directory:
        metrics_path, run_file_path = Path(output_directory, "metrics.jsonl"), Path(output_directory, "run.json")
        run_file_path.write_text(
            json.dumps(make_run_config(directory, lora, step_count) | {"output": output_directory})
        )
        arguments = (
            ["-m", "fivefold", "train", run_file_path]
            if "fivefold" in implementation
            else [__file__, run_file_path, "--peer"]
        )
        with Path(output_directory, "log").open("w") as log:
            _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log).pid, 0)
        if status:
            sys.exit(f"{implementation} failed:\n{Path(output_directory, 'log').read_text()[-3000:]}")
        steps = [json.loads(line) for line in metrics_path.read_text().splitlines()]
    print(f"{implementation}: steps of", *(f"{step['step_s']:.1f}" for step in steps), "s", file=sys.stderr)
    tokens, seconds = (sum(step[key] for step in steps[WARMUP_STEPS:]) for key in ("tokens", "step_s"))
    return tokens / seconds, 1024 * usage.ru_maxrss, " ".join(f"{step['loss']:.3f}" for step in steps[:4])


def compare_trainers(directory, lora, step_count, round_count):
    names = ["Trainer with PEFT" if lora else "Trainer", "fivefold"]
    round_results = [
        [measure_training(name, directory, lora, step_count) for name in names] for _ in range(round_count)
    ]
    results = [max(measurements) for measurements in zip(*round_results, strict=True)]
    print(
        f"\n| {f'LoRA, rank {LORA_RANK}' if lora else 'Full'} "
        f"| tokens/s | ratio | peak MB | first losses |\n|-|-|-|-|-|"
    )
    for name, (tokens_per_s, peak_bytes, losses) in zip(names, results, strict=True):
        print(
            f"| {name} | {tokens_per_s:,.0f} | {tokens_per_s / results[0][0]:.2f}x "
            f"| {peak_bytes / 1e6:,.0f} | {losses} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("squad", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["full", "lora"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=8, help="after the warm-up")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        run = json.loads(arguments.squad.read_text())
        steps = run_hf_trainer(Path(run["data"]["train"]).parent, bool(run["model"]["lora"]))
        Path(run["output"], "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
        return
    with tempfile.TemporaryDirectory() as name:
        directory, steps = Path(name), WARMUP_STEPS + arguments.steps
        rows = (
            json.dumps({"messages": messages}) + "\n" for messages in sample_chats(arguments.squad, steps * BATCH_SIZE)
        )
        (directory / "chats.jsonl").write_text("".join(rows))
        (directory / "model").symlink_to(resolve_pretrained_directory(arguments.model).resolve())
        for kind in [arguments.only] if arguments.only else ["full", "lora"]:
            compare_trainers(directory, kind == "lora", steps, arguments.rounds)


if __name__ == "__main__":
    main()
