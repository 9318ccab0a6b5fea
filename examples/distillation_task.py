"""Knowledge distillation as a custom task: a student learns a teacher's next-token distribution.

    python examples/distillation_task.py OUTPUT_DIRECTORY [KEY=VALUE ...]
    python examples/distillation_task.py runs/distillation parallel.dp=2 parallel.zero=3

The script trains a small teacher on its own source code, exports it, and distills it into a smaller student.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import fivefold
from fivefold.checkpoint import convert


@dataclass
class DistillationTask(fivefold.Task):
    """The teacher must share the student's vocabulary. A run resumes only if these fields are unchanged."""

    teacher_source: str
    temperature: float = 2.0
    distillation_weight: float = 0.5

    metric_names = ("kl_divergence",)

    def prepare_loss(self, device):
        self.teacher = AutoModelForCausalLM.from_pretrained(self.teacher_source).to(device).eval()

    def compute_loss(self, context):
        with torch.no_grad():
            # Without a cache or an attention mask, transformers separates packed documents by their position IDs.
            output = self.teacher(input_ids=context.input_ids, position_ids=context.positions, use_cache=False)
            teacher_logits = output.logits[context.label_mask].float()  # [labels, vocab_size]
        student_logits = context.compute_logits()
        teacher_log_probs = F.log_softmax(teacher_logits / self.temperature, dim=1)
        student_log_probs = F.log_softmax(student_logits / self.temperature, dim=1)
        kl_divergence = F.kl_div(student_log_probs, teacher_log_probs, reduction="none", log_target=True).sum(1)
        cross_entropy = F.cross_entropy(student_logits, context.targets, reduction="none")
        context.add_metric("kl_divergence", kl_divergence)
        distillation_loss = self.temperature**2 * kl_divergence
        return self.distillation_weight * distillation_loss + (1 - self.distillation_weight) * cross_entropy


def make_run_config(directory, text_path, hidden_size):
    model_directory = directory / "model"
    model_directory.mkdir(parents=True, exist_ok=True)
    model_config = {
        "model_type": "llama",
        "vocab_size": 257,
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    (model_directory / "config.json").write_text(json.dumps(model_config))
    return {
        "model": {"source": str(model_directory), "init": "random"},
        "data": {"train": str(text_path), "tokenizer": "bytes", "seq_len": 64},
        "batch": {"global_size": 8},
        "optimizer": {"lr": 3e-3},
        "steps": 50,
        "output": str(directory / "run"),
    }


def main(output_directory, *overrides):
    output_directory = Path(output_directory)
    text_path = output_directory / "text.txt"
    teacher_config = make_run_config(output_directory / "teacher", text_path, hidden_size=64)
    student_config = make_run_config(output_directory / "student", text_path, hidden_size=32)
    text_path.write_text(Path(__file__).read_text())

    teacher_directory = output_directory / "teacher" / "export"
    if not teacher_directory.exists():
        teacher_result = fivefold.train(fivefold.load_config(teacher_config))
        convert(teacher_result.checkpoint, teacher_directory, "hf")

    fivefold.register_task("distillation", DistillationTask(str(teacher_directory)))
    fivefold.train(fivefold.load_config(student_config | {"task": "distillation"}, overrides))


if __name__ == "__main__":
    main(*sys.argv[1:])
