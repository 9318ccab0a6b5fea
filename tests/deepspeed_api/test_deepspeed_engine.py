"""fivefold.deepspeed, `train --deepspeed` and other transformers models, without DeepSpeed itself."""

import copy
import json

import pytest
import tiny
import torch
import torch.distributed as dist
import transformers
from deepspeed_api import training_script
from safetensors.torch import load_file
from training.process_helpers import read_metrics, run_training

import fivefold
import fivefold.deepspeed as deepspeed
from fivefold import UserError
from fivefold.checkpoint import convert
from fivefold.config.deepspeed_config import DeepSpeedConfig
from fivefold.training.deepspeed_translation import apply_deepspeed_config


@pytest.fixture(autouse=True)
def isolate_process_group(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def make_batch(start=0):
    return torch.utils.data.default_collate(training_script.make_rows(24)[start : start + 4])


def initialize_engine(model, config):
    return deepspeed.initialize(model=model, config=config)[0]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "bert", "recurrent"])
def test_step_averages_micro_batch_gradients(family):
    torch.manual_seed(0)
    reference = training_script.build_model(family)
    # With offload_param, parameters are gathered per block even at world size 1.
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": 1.0}}}
    config |= {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}
    engine = initialize_engine(copy.deepcopy(reference), config)
    for start in (0, 4):
        assert engine.is_gradient_accumulation_boundary() == (start > 0)
        expected, actual = reference(**make_batch(start)), engine(**make_batch(start))
        assert family == "recurrent" or "_make_logits" in vars(actual)
        (expected[0] / 2).backward()
        engine.backward(actual[0])
        engine.step()
        torch.testing.assert_close(actual[1][:, :3], expected[1][:, :3])  # logits computed before the update
    updated_state = engine.inner_engine.state_dict()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(updated_state[name], parameter - parameter.grad, atol=1e-5, rtol=1e-4)


def test_checkpoint_preserves_tag_client_state_and_scheduler(tmp_path):
    def run_steps(engine, step_count):
        for start in range(step_count):
            engine.backward(loss := engine(**make_batch(start))[0])
            engine.step()
        return loss.item(), engine.get_lr(), engine.global_steps

    config = training_script.make_deepspeed_config(2, bf16={"enabled": True})
    saving_engine, loading_engine = (initialize_engine(training_script.build_model("llama"), config) for _ in range(2))
    assert loading_engine.load_checkpoint(tmp_path) == (None, None)
    for note in ("replaced", "kept"):
        run_steps(saving_engine, 3)
        saving_engine.save_checkpoint(tmp_path, "best", {"note": note, "random": torch.get_rng_state()})
    assert loading_engine.load_checkpoint(tmp_path)[1]["note"] == "kept" and run_steps(saving_engine, 6) == run_steps(
        loading_engine, 6
    )
    assert loading_engine.save_16bit_model(tmp_path)
    torch.testing.assert_close(
        torch.load(tmp_path / "pytorch_model.bin"), saving_engine.module.state_dict(), rtol=0, atol=0
    )


def test_fp16_checkpoint_restores_the_loss_scaler(tmp_path):
    config = {"train_batch_size": 1, "fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 3}}
    saving_engine, loading_engine = (initialize_engine(torch.nn.Linear(2, 1), config) for _ in range(2))
    for input_value in (1e4, 1e4, 1e4, 1.0):  # 1e4 overflows the scaled fp16 gradient
        saving_engine.backward(saving_engine(torch.full((1, 2), input_value, dtype=torch.float16)).sum())
        saving_engine.step()
    saving_engine.save_checkpoint(tmp_path)
    loading_engine.load_checkpoint(tmp_path)
    scaler = loading_engine.inner_engine.loss_scaler
    assert (scaler.scale, scaler.steps_since_overflow, scaler.remaining_hysteresis) == (128, 1, 1)


def test_deepspeed_checkpoint_loads_at_a_different_world_size(shared, tmp_path):
    case = shared / "deepspeed/checkpoints/z1_ws3_fp32_gpt2"
    config = transformers.AutoConfig.from_pretrained(next(case.rglob("config.json")).parent)
    engine = initialize_engine(
        transformers.AutoModelForCausalLM.from_config(config), training_script.make_deepspeed_config(3)
    )
    engine.load_checkpoint(next(case.rglob("latest")).parent, load_lr_scheduler_states=False)
    engine.save_checkpoint(tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "whole.safetensors", "safetensors")
    actual, expected = load_file(tmp_path / "whole.safetensors"), load_file(case / "expected.safetensors")
    assert engine.global_steps == 3 and all(torch.equal(actual[key], expected[key]) for key in expected)


def test_zero_init_matches_default_initialization():
    torch.manual_seed(0)
    reference = torch.nn.Linear(1024, 1024)
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=training_script.make_deepspeed_config(3)):
        model = torch.nn.Linear(1024, 1024)
    assert not model.weight.untyped_storage().resizable()  # the storage is file-backed
    initialize_engine(model, training_script.make_deepspeed_config(3))
    with deepspeed.zero.GatheredParameters(model.weight):
        assert torch.equal(model.weight, reference.weight) and model.weight.ds_numel == 2**20


def test_without_zero_a_script_may_change_the_gradients():
    model = torch.nn.Linear(2, 1, bias=False)
    initial_weight, config = model.weight.detach().clone(), {"train_batch_size": 1, "gradient_clipping": 0}
    engine = initialize_engine(model, config | {"optimizer": {"type": "SGD", "params": {"lr": 1.0}}})
    for _ in range(2):
        engine.backward(engine(torch.tensor([3.0, 4.0])).sum())
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0) == 10
    engine.step()
    torch.testing.assert_close(initial_weight - model.weight, torch.tensor([[3.0, 4.0]]))


def test_public_configs_train_or_report_the_unsupported_feature(shared, tmp_path):
    errors_by_entry_point = {"script": [], "run file": []}
    for index, file in enumerate(sorted((shared / "deepspeed/configs").glob("*.json"))):
        try:
            model = torch.nn.Linear(4, 1)
            engine = initialize_engine(model, str(file))
            engine.set_gradient_accumulation_boundary(True)
            for _ in range(8):
                engine.backward(engine(torch.ones(4, dtype=model.weight.dtype)).float().square().mean() / 100)
                engine.step()
            assert engine.inner_engine.optimizer.update_count > 3, file
        except UserError as error:
            errors_by_entry_point["script"].append(str(error))
        try:
            run_config = fivefold.load_config(
                tiny.make_run_config(tmp_path, steps=1, output=str(tmp_path / str(index)))
            )
            config = fivefold.load_config(
                apply_deepspeed_config(run_config, file)[0], ["batch.global_size=2", "parallel.tp=1"]
            )
            assert 0 < fivefold.train(config).loss < 10
        except UserError as error:
            errors_by_entry_point["run file"].append(str(error))
    features = ["1-bit Adam", "sparse attention", "tensor parallelism"]
    for messages, expected_count in ((errors_by_entry_point["script"], 3), (errors_by_entry_point["run file"], 2)):
        assert len(messages) == expected_count and all(
            name in text for name, text in zip(features, messages, strict=False)
        ), messages


def test_deepspeed_config_sets_batch_size_and_schedule(tmp_path):
    text = (
        "\ufeff// saved by hand\r\n"
        + json.dumps(training_script.make_deepspeed_config(2, wall_clock_breakdown=True))[:-1]
        + ",}"
    )
    (tmp_path / "ds.json").write_text(text)
    run_config = tiny.make_run_config(tmp_path, steps=4)
    config, notes = apply_deepspeed_config(fivefold.load_config(run_config), tmp_path / "ds.json")
    assert (config.batch.global_size, config.batch.micro_size, config.parallel.zero) == (12, 4, 2)
    assert len(notes) == 1 and "wall_clock_breakdown" in notes[0]
    fivefold.train(config)
    assert read_metrics(run_config, "lr") == pytest.approx(
        [0, 0, 3e-3 * 0.4306766, 3e-3 * 0.6826062]
    )  # log 2 and 3 to base 5
    for changes, message in (
        ({"train_batch_size": 10}, "must be train_micro"),
        ({"gradient_cliping": 1}, "nearest known one is 'gradient_clipping'"),
        ({"progressive_layer_drop": {"enabled": True}}, "progressive layer dropping"),
    ):
        with pytest.raises(UserError, match=message):
            DeepSpeedConfig(training_script.make_deepspeed_config(0, **changes)).resolve_batch_sizes(1)


def make_gpt_neox_run(tmp_path, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "gpt_neox", **training_script.MODEL_SIZES | {"vocab_size": 257, "eos_token_id": 256}
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "neox")
    return model, tiny.make_run_config(
        tmp_path, model={"source": str(tmp_path / "neox"), "init": "pretrained"}, **settings
    )


def test_train_runs_another_transformers_model(tmp_path):
    rows = [{"input_ids": row["input_ids"][: 4 + n].tolist()} for n, row in enumerate(training_script.make_rows(6))]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"train": str(tmp_path / "rows.jsonl"), "packing": False}
    model, run_config = make_gpt_neox_run(
        tmp_path, steps=1, data=data, optimizer={"name": "sgd", "lr": 1, "weight_decay": 0}
    )
    fivefold.train(run_config)
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
    (loss := model(labels.clamp(min=0), labels=labels).loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    convert(run_config["output"], tmp_path / "hf", "hf")
    trained_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert read_metrics(run_config) == pytest.approx([loss.item()], rel=1e-5)
    for initial_parameter, updated_parameter in zip(model.parameters(), trained_model.parameters(), strict=True):
        torch.testing.assert_close(updated_parameter, initial_parameter - initial_parameter.grad)
    assert fivefold.train(run_config | {"steps": 2}).loss < loss
    with pytest.raises(UserError, match=r"parallel.tp does not work with gpt_neox"):
        fivefold.train(run_config | {"parallel": {"tp": 2}})


@pytest.mark.slow
def test_transformers_model_with_dropout_matches_across_layouts(tmp_path):
    run_config = make_gpt_neox_run(tmp_path, steps=3)[1]
    run_config["model"] |= {"init": "random", "overrides": {"hidden_dropout": 0.1}}
    fivefold.train(run_config)
    run_training(sharded_config := run_config | {"output": str(tmp_path / "sharded"), "parallel": {"dp": 2, "zero": 3}})
    assert read_metrics(sharded_config) == pytest.approx(read_metrics(run_config), rel=1e-5)
