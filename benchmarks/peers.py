"""Runs one rank of a peer implementation, following the peer's documentation. Launched by benchmarks/train.py.

The argument is a JSON file: the peer's name, the equivalent fivefold run config, and the path of the per-step log.
"""

import importlib
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

import fivefold
from fivefold.utils.allocator import retain_freed_memory

ADAMW = {"lr": 3e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}


def build_model(run_config):
    config = transformers.AutoConfig.from_pretrained(
        run_config["model"]["source"], **run_config["model"].get("overrides", {})
    )
    config.use_cache = False
    is_masked_lm = run_config.get("task") == "masked_lm"
    return (transformers.AutoModelForMaskedLM if is_masked_lm else transformers.AutoModelForCausalLM).from_config(
        config
    )


def iterate_batches(run_config, dp_size, dp_rank, device):
    """Yields the shard of each global batch for `dp_rank`, padded to its longest row."""
    rows = [json.loads(line) for line in Path(run_config["data"]["train"]).read_text().splitlines()]
    batch_size = run_config["batch"]["global_size"]
    for start in range(0, len(rows), batch_size):
        local_rows = rows[start : start + batch_size][dp_rank::dp_size]

        def pad_rows(values, pad_value):
            return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, values)), True, pad_value).to(device)

        batch = {"input_ids": pad_rows([row["input_ids"] for row in local_rows], 0)}
        batch["labels"] = pad_rows([row.get("labels", row["input_ids"]) for row in local_rows], -100)
        if len({len(row["input_ids"]) for row in local_rows}) > 1:
            batch["attention_mask"] = pad_rows([[1] * len(row["input_ids"]) for row in local_rows], 0)
        yield batch


def build_transformers_step(run_config, compiled):
    device = run_config["device"]
    with torch.device(device):
        model = build_model(run_config).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    forward = torch.compile(model) if compiled else model

    def run_step(batch):
        micro_size = run_config["batch"].get("micro_size", len(batch["labels"]))
        for start in range(0, len(batch["labels"]), micro_size):
            with torch.autocast(device, torch.bfloat16, enabled=run_config["precision"] == "bf16"):
                loss = forward(**{key: value[start : start + micro_size] for key, value in batch.items()}).loss
            (loss * micro_size / len(batch["labels"])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return run_step, iterate_batches(run_config, 1, 0, device)


def run_hf_trainer(run_config, fused, output_directory, log_step):
    model = build_model(run_config)

    class StepLoggerCallback(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            log_step()

    settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no", "report_to": []}
    transformers.Trainer(
        fivefold.fuse(model) if fused else model,
        transformers.TrainingArguments(
            output_directory, bf16=run_config["precision"] == "bf16", use_cpu=run_config["device"] == "cpu", **settings
        ),
        train_dataset=list(iterate_batches(run_config, 1, 0, "cpu")),
        data_collator=lambda collated_batches: collated_batches[0],
        callbacks=[StepLoggerCallback],
    ).train()


def build_deepspeed_step(run_config, store_path, library):
    """`library` is the module to import, "deepspeed" or "fivefold.deepspeed". The rest of the script is identical."""
    deepspeed = importlib.import_module(library)
    rank, world_size, parallel = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), run_config.get("parallel", {})
    torch.distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=world_size)
    deepspeed.init_distributed("gloo")
    dp, model = parallel.get("dp", 1), build_model(run_config).train()
    config = {
        "gradient_accumulation_steps": run_config["batch"]["global_size"] if "pp" in parallel else 1,
        "train_micro_batch_size_per_gpu": 1 if "pp" in parallel else run_config["batch"]["global_size"] // dp,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_clipping": 1.0,
        "bf16": {"enabled": run_config["precision"] == "bf16"},
        "zero_optimization": {"stage": parallel.get("zero", 0)},
        "steps_per_print": 10**9,
    }
    if "tp" in parallel:
        config["tensor_parallel"] = {"autotp_size": parallel["tp"]}
    if "pp" in parallel:
        model = build_pipeline_module(model, parallel["pp"])
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def run_step(batch):
        if "pp" in parallel:
            engine.train_batch(zip(batch["input_ids"].split(1), batch["labels"].split(1), strict=True))
        else:
            engine.backward(engine(**batch).loss)
            engine.step()

    return run_step, iterate_batches(run_config, dp, rank % dp, "cpu")


def build_pipeline_module(model, stage_count):
    """DeepSpeed's pipeline engine takes a list of modules. It partitions them by parameter count."""
    from deepspeed.pipe import PipelineModule

    decoder = model.model

    class Layer(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return self.layer(x, position_embeddings=decoder.rotary_emb(x, torch.arange(x.shape[1])[None]))

    layers = [decoder.embed_tokens, *map(Layer, decoder.layers), decoder.norm, model.lm_head]
    return PipelineModule(layers, stage_count, loss_fn=lambda y, labels: model.loss_function(y, labels, y.shape[-1]))


def main():
    job_spec = json.loads(Path(sys.argv[1]).read_text())
    peer, run_config, metrics_path = job_spec["peer"], job_spec["run"], Path(job_spec["out"])

    def log_step():
        if os.environ.get("RANK", "0") == "0":
            with metrics_path.open("a") as file:
                file.write("{}\n")

    with retain_freed_memory() if "allocator" in peer else nullcontext():
        if "Trainer" in peer:
            return run_hf_trainer(run_config, "fused" in peer, metrics_path.parent, log_step)
        if "deepspeed" in peer.lower():
            run_step, data = build_deepspeed_step(
                run_config, metrics_path.with_name("store"), peer if "fivefold" in peer else "deepspeed"
            )
        else:
            run_step, data = build_transformers_step(run_config, "compiled" in peer)
        for batch in data:
            run_step(batch)
            log_step()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # DeepSpeed's threads can abort during interpreter shutdown
    return None


if __name__ == "__main__":
    main()
