"""Writes runs with the installed fivefold, and the losses that the same version gives when it resumes them.

To add fixtures for a release, run this with that release's source first on the path:

    PYTHONPATH=RELEASE/src python tests/compatibility/write_fixtures.py tests/compatibility/v0.1.0

Paths are relative to the fixture directory. Only a LoRA run stores an absolute one, that of its base, under
SCRATCH_DIRECTORY.
"""

import contextlib
import importlib
import json
import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers

import fivefold

SCRATCH_DIRECTORY = Path("/tmp/fivefold-fixtures")
RESUMED_STEP_COUNT = 4
DIVERGING_UPDATE = 40
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
SPECIAL_TOKENS = ["<unk>", "<end>", "<user>", "<assistant>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON_SETTINGS = {
    "model": {"source": "model"},
    "data": {"train": "text.jsonl", "seq_len": 16},
    "batch": {"global_size": 4},
    "optimizer": {"lr": 0.01},
    "schedule": {"name": "constant", "warmup_steps": 0},
    "steps": 3,
    "compile": False,
    "precision": "fp32",
    "device": "cpu",
}
RUN_SETTINGS = {
    "rollback": {
        "steps": 56,
        "checkpoint": {"every": 28, "keep": 1},
        "monitor": {"max_attention_logit": 1e-6},
    },
    "lora": {"model": {"source": "model", "lora": {"rank": 2}}},
    "chat": {"task": "sft", "data": {"train": "chats.jsonl", "seq_len": 32}},
}


def write_model():
    vocabulary = {token: index for index, token in enumerate(SPECIAL_TOKENS + WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="<unk>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained("model")
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=vocabulary["<end>"],
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained("model")


def write_data():
    generator = random.Random(0)

    def make_sentence():
        start = generator.randrange(len(WORDS))
        return " ".join((WORDS * 2)[start : start + generator.randint(3, 8)])

    def make_chat():
        return [{"role": role, "content": make_sentence()} for role in ("user", "assistant")]

    Path("text.jsonl").write_text("".join(json.dumps({"text": make_sentence()}) + "\n" for _ in range(80)))
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": make_chat()}) + "\n" for _ in range(20)))


def inject_divergence():
    """Multiplies the learning rate of one update, so that the run rolls back."""
    trainer = importlib.import_module(".trainer", "fivefold")  # its location in 0.1.0
    original = trainer.learning_rate
    pending_steps = {DIVERGING_UPDATE}

    def get_learning_rate(config, step):
        multiplier = 1000 if step in pending_steps else 1
        pending_steps.discard(step)
        return multiplier * original(config, step)

    return mock.patch.object(trainer, "learning_rate", get_learning_rate)


def resume_run(name):
    """Returns the losses of the next RESUMED_STEP_COUNT steps of the run in the working directory."""
    run_file = f"{name}.json"
    stored_step_count = fivefold.load_config(run_file).steps
    fivefold.train(fivefold.load_config(run_file, [f"steps={stored_step_count + RESUMED_STEP_COUNT}"]))
    records = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if record["step"] > stored_step_count]


def build_engine(hidden_size=4):
    layers = [torch.nn.Linear(4, hidden_size), torch.nn.BatchNorm1d(hidden_size), torch.nn.Linear(hidden_size, 1)]
    config = {key: COMMON_SETTINGS[key] for key in ("optimizer", "schedule", "compile", "precision", "device")}
    return fivefold.Engine(torch.nn.Sequential(*layers), config)


def train_engine(engine, step_count):
    inputs = torch.arange(32.0).reshape(8, 4).square().sin()
    losses = []
    for _ in range(step_count):
        loss = (engine(inputs) - inputs[:, :1]).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def write_runs():
    for name, settings in RUN_SETTINGS.items():
        run_file = Path(f"{name}.json")
        run_file.write_text(json.dumps(COMMON_SETTINGS | settings | {"output": name}, indent=2) + "\n")
        with inject_divergence():
            fivefold.train(fivefold.load_config(run_file))
        shutil.rmtree(Path(name, "tensorboard"))
    engine = build_engine()
    train_engine(engine, 3)
    engine.save("engine", extra={"epoch": 1})


def compute_resumed_losses():
    losses = {name: resume_run(name) for name in RUN_SETTINGS}
    engine = build_engine()
    engine.load("engine")
    return losses | {"engine": train_engine(engine, RESUMED_STEP_COUNT)}


def main():
    output_directory = Path(sys.argv[1]).resolve()
    SCRATCH_DIRECTORY.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, SCRATCH_DIRECTORY)
        stack.enter_context(contextlib.chdir(SCRATCH_DIRECTORY))
        os.environ["FIVEFOLD_CACHE"] = os.path.abspath(".cache")
        write_model()
        write_data()
        write_runs()
        shutil.copytree(".", output_directory, ignore=shutil.ignore_patterns(".*"))
        losses = compute_resumed_losses()
    (output_directory / "expected_losses.json").write_text(json.dumps(losses, indent=2) + "\n")


if __name__ == "__main__":
    main()
