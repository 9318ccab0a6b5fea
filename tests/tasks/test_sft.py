"""Fine-tuning on chats, against transformers."""

import json
import random
import re
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import fivefold
from fivefold.checkpoint import convert
from fivefold.training.job import Job

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["What", "is", "it?", "assistant", "user", "\n", "é", "日本語", "🙂", "12", "  ", "yes."]


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(INSTRUCT)
    except OSError:
        pytest.skip(f"needs {INSTRUCT} from the hub")


def generate_random_chats(chat_count):
    rng = random.Random(0)
    for _ in range(chat_count):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 3)
        yield [{"role": role, "content": " ".join(["So", *rng.choices(WORDS, k=rng.randint(0, 6))])} for role in roles]


def build_reference_labels(tokenizer, messages):
    """Return (ids, labels), labeling the tokens after each assistant header through the next <|im_end|>."""
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    header, labels, in_assistant_turn = tokenizer.encode("<|im_start|>assistant\n"), [], False
    for n, token in enumerate(ids):
        in_assistant_turn |= ids[max(0, n - len(header)) : n] == header
        labels.append(token if in_assistant_turn else -100)
        in_assistant_turn &= token != tokenizer.eos_token_id
    return ids, labels


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return str(path)


def compute_mean_loss(model, rows):
    """Return (mean loss per label, label count), with one forward pass per chat."""
    label_counts = [sum(label >= 0 for label in labels) for _, labels in rows]
    losses = [model(torch.tensor([ids]), labels=torch.tensor([labels])).loss for ids, labels in rows]
    return sum(loss * label_count for loss, label_count in zip(losses, label_counts, strict=True)) / sum(
        label_counts
    ), sum(label_counts)


def test_masks_loss_and_update_equal_transformers(tmp_path, tokenizer):
    chats, model_directory = list(generate_random_chats(12)), tmp_path / "model"
    torch.manual_seed(0)
    model_settings = tiny.MODELS["llama"] | {"vocab_size": len(tokenizer), "pad_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**model_settings))
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    path, expected = (
        write_chats(tmp_path / "chats.jsonl", chats),
        [build_reference_labels(tokenizer, messages) for messages in chats],
    )
    data = {"train": path, "validation": path, "seq_len": 400, "shuffle": False, "tokenizer": None}
    config = tiny.make_run_config(
        tmp_path, task="sft", model={"source": str(model_directory), "init": "pretrained"}, data=data, steps=1
    )
    config |= {"optimizer": {"name": "sgd", "lr": 0.5, "weight_decay": 0, "clip_norm": 1e9}, "compile": False}

    unpacked = Job.from_config(fivefold.load_config(config, ["data.packing=false"])).open_validation_data()
    rows = unpacked.read_rows(range(len(chats)))
    for tokens, targets, length, (ids, labels) in zip(
        rows.input_ids, rows.targets, rows.lengths, expected, strict=True
    ):
        assert (tokens[:length].tolist(), targets[: length - 1].tolist()) == (ids, labels[1:])

    pack_count = len(Job.from_config(fivefold.load_config(config)).open_validation_data())
    loss, label_count = compute_mean_loss(model, expected)
    result = fivefold.evaluate(config)
    assert pack_count < len(chats) / 3 and (result.loss, result.tokens) == (
        pytest.approx(loss.item(), rel=1e-6),
        label_count,
    )
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    run = fivefold.train(config | {"batch": {"global_size": pack_count}, "schedule": {"name": "constant"}})
    assert run.validation_loss == pytest.approx(compute_mean_loss(model, expected)[0].item(), rel=1e-5)


def test_a_base_model_learns_to_answer_and_keeps_its_template(tmp_path, capfd):
    rows = "question;answer\r\nyes?;no\r\nup?;down\r\n" + "x" * 80 + ";lost\r\n"
    (tmp_path / "pairs.csv").write_text(rows)
    settings = {"data": {"train": str(tmp_path / "pairs.csv"), "seq_len": 64}, "batch": {"global_size": 1}}
    config = tiny.make_run_config(tmp_path, task="sft", steps=60, optimizer={"lr": 0.02}, compile=False, **settings)
    fivefold.train(config)
    assert re.search(r"1 of 3 rows were dropped.*line 4\.\n.*has no chat template", "".join(capfd.readouterr()))
    assert [event["kind"] for event in tiny.read_jsonl(Path(config["output"], "events.jsonl"))][:2] == ["data"] * 2
    assert [fivefold.generate(config["output"], prompt, 20, 0, chat=True) for prompt in ("yes?", "up?")] == [
        "no",
        "down",
    ]
    convert(config["output"], tmp_path / "hf", "hf")
    exported, messages = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"),
        [{"role": "user", "content": "up?"}],
    )
    assert (
        exported.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) == "User: up?\n\nAssistant:"
    )


@pytest.mark.slow
def test_smollm2_instruct_has_transformers_loss_on_squad_chats(tmp_path, tokenizer, shared):
    paragraphs = [a["paragraphs"][0] for a in json.loads((shared / "data/squad_dev-v1.1.json").read_text())["data"][:6]]
    chats = []
    for paragraph in paragraphs:
        turn_texts = [text for qa in paragraph["qas"][:3] for text in (qa["question"], qa["answers"][0]["text"])]
        turn_texts[0] = f"{paragraph['context']}\n\n{turn_texts[0]}"
        chats.append([{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turn_texts)])
    model = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    for component in (model, tokenizer):
        component.save_pretrained(tmp_path / "model")
    with torch.no_grad():
        loss, label_count = compute_mean_loss(
            model, [build_reference_labels(tokenizer, messages) for messages in chats]
        )
    config = {"task": "sft", "model": {"source": tmp_path / "model"}, "precision": "fp32", "compile": False}
    result = fivefold.evaluate(config | {"data": {"validation": write_chats(tmp_path / "chats.jsonl", chats)}})
    assert (result.loss, result.tokens) == (pytest.approx(loss.item(), rel=1e-5), label_count)
