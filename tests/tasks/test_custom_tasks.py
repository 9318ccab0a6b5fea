"""`register_task`: gradients under each layout, metrics, the distillation example, and rejected tasks."""

import itertools
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from layout_comparison import LayoutResults, make_case, make_rows_with_few_labels
from tasks import custom_tasks

import fivefold
from fivefold.checkpoint import convert, open_checkpoint
from fivefold.config.registries import BUILTIN_TASKS, TASKS
from fivefold.tools.verification import compute_relative_errors
from fivefold.training.job import Job
from fivefold.utils.errors import UserError

FEW_LABELS = partial(make_rows_with_few_labels, [1, 0, 0, 3, 0])
MICRO_BATCHES = {"global_size": 5, "micro_size": 1}
LAYOUTS = {
    "tp-cp": ("llama", "test_mixed", {"tp": 2, "cp": 2}, {}),
    "tp-zero3": ("gpt2", "test_mixed", {"dp": 2, "tp": 2, "zero": 3, "sequence_parallel": False}, {}),
    "encoder": ("bert", "test_mixed_encoder", {"tp": 2, "cp": 2, "context": "ulysses"}, {}),
    "document-cp-pp": ("llama", "test_document", {"cp": 2, "pp": 2}, {"batch": MICRO_BATCHES}),
    "document-ep": ("mixtral", "test_document", {"dp": 4, "ep": 2, "zero": 2}, {"data": {"packing": False}}),
    "few-labels": ("llama", "test_mixed", {"dp": 2, "cp": 2, "zero": 3}, {"read_rows": FEW_LABELS}),
}
SLOW_LAYOUTS = {
    "lora": ("llama", "test_mixed", {"tp": 2, "pp": 2}, {"model": {"lora": {"rank": 3}}}),
    "zero-bubble": ("llama", "test_mixed", {"dp": 2, "pp": 2, "schedule": "zero_bubble"}, {"batch": MICRO_BATCHES}),
    "dualpipev": ("gpt2", "test_document", {"dp": 2, "pp": 2, "schedule": "dualpipev", "zero": 3}, {}),
    "uneven-vocabulary": ("qwen3", "test_mixed", {"tp": 4}, {"recompute": "full"}),
    "hybrid-offload": ("llama", "test_document", {"dp": 4, "zero": 3, "shard_size": 2, "offload": "parameters"}, {}),
}


@pytest.fixture(scope="module", autouse=True)
def registered_tasks():
    for name, task in custom_tasks.TASKS.items():
        fivefold.register_task(name, task)
    yield
    for name in set(TASKS) - set(BUILTIN_TASKS):
        TASKS.unregister(name)


def build_layout_results(layouts, step_count):
    cases = {}
    for name, (family, task, parallel, settings) in layouts.items():
        cases[name] = make_case(family, parallel, task=task, steps=step_count, **settings)
    return LayoutResults(cases)


@pytest.fixture(scope="module")
def layout_results(registered_tasks):
    return build_layout_results(LAYOUTS, step_count=1)


@pytest.fixture(scope="module")
def slow_layout_results(registered_tasks):
    return build_layout_results(SLOW_LAYOUTS, step_count=3)


def train_and_read_metrics(run_config):
    fivefold.train(run_config)
    return tiny.read_jsonl(Path(run_config["output"], "metrics.jsonl"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_match_one_process_in_fp64(layout, layout_results):
    errors = layout_results[layout]
    assert all(error < 2e-5 for error in errors.values()), errors


@pytest.mark.slow
@pytest.mark.parametrize("layout", SLOW_LAYOUTS)
def test_three_steps_match_one_process_in_fp64(layout, slow_layout_results):
    errors = slow_layout_results[layout]
    assert all(error < 2e-5 for error in errors.values()), errors


@pytest.mark.slow
def test_plugin_task_in_verify_and_eval(tmp_path):
    plugin_path = tmp_path / "plugin.py"
    registration = 'fivefold.register_task("plugin_task", DocumentTask())'
    plugin_path.write_text(
        f"{Path(custom_tasks.__file__).read_text()}\n{registration}\n".replace("parents[2]", "parent")
    )
    data = {"validation": str(tmp_path / "text.txt"), "seq_len": 256}
    run_config = tiny.make_run_config(tmp_path, task="plugin_task", data=data, compile=False, parallel={"cp": 2})
    (tmp_path / "run.yaml").write_text(json.dumps(run_config))
    command = [sys.executable, "-m", "fivefold", "--plugin", plugin_path]
    subprocess.run([*command, "verify", tmp_path / "run.yaml"], check=True)
    scores = json.loads(subprocess.check_output([*command, "eval", tmp_path / "run.yaml", "--json"]))
    expected = fivefold.evaluate(run_config | {"task": "test_document", "parallel": {}})
    assert scores["loss"] == pytest.approx(expected.loss, rel=1e-5)
    assert scores["label_count"] == pytest.approx(expected.metrics["label_count"])


def test_task_supplies_its_own_rows(tmp_path):
    class FirstLabelTask(fivefold.Task):
        def open_validation_dataset(self, config, vocabulary, progress):
            dataset = super().open_validation_dataset(config, vocabulary, progress)
            read_all_labels = dataset.read_rows

            def read_first_label(indices):
                rows = read_all_labels(indices)
                rows.targets[:, 1:] = -100
                return rows

            dataset.read_rows = read_first_label
            return dataset

    fivefold.register_task("first_label", FirstLabelTask())
    data_path = tmp_path / "rows.jsonl"
    data_path.write_text('{"input_ids": [1, 2, 3, 4]}\n' * 5)
    data = {"validation": str(data_path), "packing": False}
    assert fivefold.evaluate(tiny.make_run_config(tmp_path, task="first_label", data=data, compile=False)).tokens == 5


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2), ("fp16", 1e-2)])
def test_plain_cross_entropy_matches_the_fused_loss(tmp_path, precision, tolerance):
    run_config = tiny.make_run_config(tmp_path, steps=3, compile=False, precision=precision)
    expected = train_and_read_metrics(run_config)
    actual = train_and_read_metrics(run_config | {"task": "test_cross_entropy", "output": str(tmp_path / "custom")})
    for key in ("loss", "grad_norm", "log_z"):
        assert [row[key] for row in actual] == pytest.approx([row[key] for row in expected], rel=tolerance)


def test_metrics_are_means_over_the_loss_terms(tmp_path):
    data_path = tmp_path / "rows.jsonl"
    data_path.write_text("".join(f'{{"input_ids": {list(range(length))}}}\n' for length in (3, 9, 15)))
    data = {"train": str(data_path), "validation": str(data_path), "packing": False}
    batch = {"global_size": 3, "micro_size": 2}
    run_config = tiny.make_run_config(tmp_path, task="test_document", data=data, batch=batch, steps=1, compile=False)
    (metrics,) = train_and_read_metrics(run_config)
    assert metrics["label_count"] == metrics["validation_label_count"] == (2 + 8 + 14) / 3
    result = fivefold.evaluate(run_config)
    assert (result.metrics, result.tokens) == ({"label_count": 8.0}, 3)


def export_random_model(directory, family, seed):
    directory.mkdir()
    result = fivefold.train(tiny.make_run_config(directory, family, steps=1, seed=seed, compile=False))
    convert(result.checkpoint, directory / "export", "hf")
    return str(directory / "export")


def compute_distillation_loss(student, teacher, rows):
    """The mean over the labeled tokens, with one forward pass per document."""
    total = 0.0
    for input_ids, targets, positions in zip(rows.input_ids, rows.targets, rows.positions, strict=True):
        boundaries = [*np.flatnonzero(positions == 0), len(positions)]
        for start, stop in itertools.pairwise(boundaries):
            document = torch.from_numpy(input_ids[None, start:stop])
            labels = torch.from_numpy(targets[start:stop])
            logits = student(document).logits[0][labels >= 0]
            teacher_probs = (teacher(document).logits[0][labels >= 0].detach() / 2).softmax(1)
            kl_divergence = (teacher_probs * (teacher_probs.log() - (logits / 2).log_softmax(1))).sum()
            cross_entropy = -logits.log_softmax(1).gather(1, labels[labels >= 0, None]).sum()
            total = total + 0.5 * 4 * kl_divergence + 0.5 * cross_entropy
    return total / (rows.targets >= 0).sum()


def test_distillation_example_under_zero3_matches_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    student_source = export_random_model(tmp_path / "student", "llama", seed=1)
    teacher_source = export_random_model(tmp_path / "teacher", "qwen3", seed=2)
    task_type = custom_tasks.load_distillation_task()
    fivefold.register_task("distillation", task_type(teacher_source))
    data_path = tmp_path / "rows.jsonl"
    data_path.write_text("".join(f'{{"text": "{line[: 5 + len(line) % 9]}"}}\n' for line in tiny.TEXT.splitlines()))
    run_config = tiny.make_run_config(
        tmp_path,
        task="distillation",
        model={"source": student_source, "init": "pretrained"},
        data={"train": str(data_path)},
        batch={"global_size": 5, "micro_size": 2},
        optimizer={"name": "sgd", "lr": 0.5, "weight_decay": 0, "clip_norm": 0},
        schedule={"name": "constant"},
        parallel={"dp": 2, "zero": 3},
        steps=3,
        compile=False,
    )
    losses = [row["loss"] for row in train_and_read_metrics(run_config)]

    student = transformers.AutoModelForCausalLM.from_pretrained(student_source, dtype=torch.float64)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(teacher_source, dtype=torch.float64)
    initial_weights = {name: weight.detach().clone() for name, weight in student.named_parameters()}
    optimizer = torch.optim.SGD(student.parameters(), lr=0.5)
    dataset = Job.from_config(fivefold.load_config(run_config)).open_training_data()
    expected_losses = []
    for step in range(3):
        loss = compute_distillation_loss(student, teacher, dataset.read_rows(range(5 * step, 5 * step + 5)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected_losses.append(loss.item())
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    checkpoint = open_checkpoint(run_config["output"])
    actual = {name: torch.tensor(checkpoint.read(f"param/{name}")) - initial_weights[name] for name in initial_weights}
    expected = {name: weight.detach() - initial_weights[name] for name, weight in student.named_parameters()}
    assert all(error < 1e-4 for error in compute_relative_errors(actual, expected).values())

    fivefold.register_task("distillation", task_type(teacher_source, temperature=3.0), replace=True)
    with pytest.raises(UserError, match=r"task's temperature: was 2\.0, is 3\.0"):
        fivefold.train(run_config | {"steps": 4, "parallel": {}})


@pytest.mark.slow
def test_distillation_example_runs_as_a_script(tmp_path):
    overrides = ["parallel.dp=2", "parallel.zero=3", "steps=20", "compile=false", "device=cpu"]
    subprocess.run([sys.executable, custom_tasks.EXAMPLE_PATH, tmp_path, *overrides], check=True)
    metrics = tiny.read_jsonl(tmp_path / "student/run/metrics.jsonl")
    assert metrics[-1]["kl_divergence"] < 0.7 * metrics[0]["kl_divergence"]


def test_unknown_task_is_rejected_with_the_registered_names(tmp_path):
    with pytest.raises(UserError, match=r"'test_mixd' is not registered \(did you mean 'test_mixed'.*causal_lm"):
        fivefold.load_config(tiny.make_run_config(tmp_path, task="test_mixd"))


@pytest.mark.parametrize(
    ("compute_loss", "message"),
    [
        (lambda context: context.compute_log_probs().mean(), r"has shape \[\], expected"),
        (lambda context: context.compute_log_probs().detach(), "no gradient to the model"),
        (lambda context: context.compute_log_probs() * torch.rand(()), "draws random numbers"),
        (lambda context: context.compute_log_probs() * torch.ones((), requires_grad=True), "not a model parameter"),
        (lambda context: context.add_metric("margin", context.targets), r"added the metrics \['margin'\]"),
    ],
)
def test_invalid_loss_is_rejected(tmp_path, compute_loss, message):
    task_type = type("InvalidTask", (fivefold.Task,), {"compute_loss": staticmethod(compute_loss)})
    fivefold.register_task("invalid", task_type(), replace=True)
    with pytest.raises(UserError, match=f"task 'invalid'.*{message}"):
        fivefold.train(tiny.make_run_config(tmp_path, task="invalid", steps=1, compile=False))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"device": "xla"}, "device: xla"),
        ("llama", {"precision": "fp8"}, "precision: fp8"),
        ("llama", {"z_loss": 1e-4}, "z_loss"),
        ("llama", {"model": {"overrides": {"model_type": "gemma"}}}, "transformers' own code"),
        ("bert", {}, "is an encoder"),
    ],
)
def test_unsupported_setting_is_rejected_before_launch(tmp_path, family, settings, message):
    with pytest.raises(UserError, match=f"test_mixed.*{message}"):
        fivefold.train(tiny.make_run_config(tmp_path, family, task="test_mixed", **settings))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (custom_tasks.MixedTask, "must be an instance"),
        (type("Task", (fivefold.Task,), {"row_format": "pairs"})(), "row_format must be one of"),
        (type("Task", (fivefold.Task,), {"metric_names": ("margin",)})(), "must define compute_loss"),
        (type("Task", (custom_tasks.MixedTask,), {"metric_names": ("loss",)})(), "'loss' is built in"),
    ],
)
def test_invalid_registration_is_rejected(task, message):
    with pytest.raises(UserError, match=message):
        fivefold.register_task("rejected", task)
