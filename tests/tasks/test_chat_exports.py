"""Chat templates, stop tokens and pre-rendered text in the export and resumption of an SFT run."""

import json

import pytest
import tiny
import transformers

import fivefold
from fivefold.checkpoint import convert
from fivefold.config import DataConfig
from fivefold.data import VocabularySpec, cache, open_validation_dataset
from fivefold.training import experiment

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")


def test_an_export_has_the_named_templates_and_stops_at_the_end_of_a_turn(tokenizer, tmp_path):
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": "Functions: {{ tools | tojson }}" + CHAT_TEMPLATE}
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    row = {"messages": MESSAGES, "tools": [{"name": "get_time"}]}
    (tmp_path / "chats.jsonl").write_text(json.dumps(row))
    data = {"train": str(tmp_path / "chats.jsonl"), "tokenizer": str(tmp_path / "tokenizer"), "seq_len": 64}
    overrides = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "eos_token_id": 0}
    run = tiny.make_run_config(
        tmp_path, task="sft", steps=1, data=data, model={"overrides": overrides}, batch={"global_size": 1}
    )
    fivefold.train(run)
    convert(run["output"], tmp_path / "export", "hf")

    expected = tokenizer.apply_chat_template(MESSAGES, tools=row["tools"], tokenize=False)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(MESSAGES, tools=row["tools"], tokenize=False) == expected
    assert tiny.read_jsonl(tmp_path / "out/metrics.jsonl")[0]["tokens"] >= len(tokenizer.encode(expected))
    eos_ids = transformers.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id
    assert eos_ids == tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])


@pytest.mark.parametrize("task", ["causal_lm", "sft"])
def test_rendered_text_gets_each_special_token_once(tokenizer, tmp_path, task):
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.add_bos_token = "<|im_start|>", "<|im_end|>", True
    tokenizer.update_post_processor()
    tokenizer.save_pretrained(tmp_path)
    texts = ["Hi", "<|im_start|>Hi<|im_end|>", "<|im_start|>Hi<|im_end|>\n"]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    config = DataConfig(validation=str(tmp_path / "rows.jsonl"), seq_len=64, shuffle=False)
    rows = open_validation_dataset(config, VocabularySpec(len(tokenizer), 2, str(tmp_path), task)).read_rows([0])
    assert tokenizer.decode(rows.input_ids[0, : rows.lengths[0]]) == "<|im_start|>Hi<|im_end|>" * 3 + "\n"


def test_resume_error_explains_data_format_version_change(tmp_path, monkeypatch):
    run = tiny.make_run_config(tmp_path, steps=1, schedule={"name": "constant"})
    describe = experiment.describe_experiment
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(cache, "VERSION", 3)
        earlier_version.setattr(
            experiment, "describe_experiment", lambda job, _, precision: describe(job, "other", precision)
        )
        checkpoint = fivefold.train(run).checkpoint
    with pytest.raises(fivefold.UserError, match=r"(?s)An earlier version.*checkpoint\.init_from="):
        fivefold.train(run | {"steps": 2})
    assert (
        fivefold.train(run | {"steps": 2, "output": tmp_path / "new", "checkpoint": {"init_from": checkpoint}}).step
        == 2
    )
