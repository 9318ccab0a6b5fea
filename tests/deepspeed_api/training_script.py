"""A DeepSpeed script for either library: training_script.py LIBRARY WORLD_SIZE PLAN.json OUTPUT_DIRECTORY.

The plan maps names to the arguments of `train`. Results are written to OUTPUT_DIRECTORY/LIBRARY-NAME.json.
Imports take far longer than training, so ranks are forked after importing. They rendezvous through a file store.
"""

import argparse
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCAB_SIZE, SEQ_LEN = 61, 12
MODEL_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
MODEL_SIZES |= {"num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
}


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(VOCAB_SIZE, 15), nn.Conv1d(15, 17, 3, padding=1)
        self.gru, self.norm = nn.GRU(17, 19, batch_first=True), nn.LayerNorm(19)
        self.mlp = nn.Sequential(nn.Linear(19, 33), nn.GELU(), nn.Linear(33, VOCAB_SIZE))

    def forward(self, input_ids, labels, attention_mask):
        logits = self.mlp(self.norm(self.gru(self.conv(self.embed(input_ids).mT).mT)[0]))
        return F.cross_entropy(logits.float().mT, labels), logits


def build_model(family):
    if family == "recurrent":
        return RecurrentModel()
    import transformers

    model_class = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return model_class.from_config(transformers.AutoConfig.for_model(family, **MODEL_SIZES, **FAMILIES[family]))


def make_rows(row_count):
    generator = torch.Generator().manual_seed(1)
    ids = (torch.rand(row_count, SEQ_LEN, generator=generator) ** 3 * VOCAB_SIZE).long()
    token_mask = torch.arange(SEQ_LEN) < torch.randint(3, SEQ_LEN + 1, (row_count, 1), generator=generator)
    columns = {"input_ids": ids, "labels": ids.masked_fill(~token_mask, -100), "attention_mask": token_mask.long()}
    return [{key: values[row_index] for key, values in columns.items()} for row_index in range(row_count)]


def make_deepspeed_config(stage, **changes):
    warmup = {"warmup_max_lr": 3e-3, "warmup_num_steps": 5, "total_num_steps": 25}
    return {
        "train_batch_size": 12,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000},
    } | changes


def train(deepspeed, family, config, steps=20, client=False, load=None, save=None):
    args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed"])
    deepspeed.init_distributed(dist_backend="gloo")
    torch.manual_seed(dist.get_rank())
    model, client_arguments = build_model(family), {}
    if client:
        groups = [[p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)]
        client_arguments["optimizer"] = torch.optim.AdamW(
            [{"params": groups[0]}, {"params": groups[1], "lr": 1e-2, "weight_decay": 0}]
        )
        client_arguments["lr_scheduler"] = torch.optim.lr_scheduler.StepLR(client_arguments["optimizer"], 4, 0.5)
    engine, optimizer, loader, _ = deepspeed.initialize(
        args=args,
        model=model,
        model_parameters=model.parameters(),
        training_data=make_rows(96),
        config=config,
        **client_arguments,
    )
    batches, results = deepspeed.utils.RepeatingLoader(loader), {"losses": [], "rates": [], "norms": [], "logits": []}
    if load:
        state = engine.load_checkpoint(load)[1]
        if "tensor" in state:  # conversion preserves only JSON-serializable client state
            results["client"] = state["note"], state["tensor"].tolist(), state["args"].deepspeed
        for _ in range(engine.global_samples // engine.train_micro_batch_size_per_gpu() // engine.world_size):
            next(batches)
    engine.train()
    while engine.global_steps < steps:
        outputs = engine(**{key: values.to(engine.device) for key, values in next(batches).items()})
        engine.backward(outputs[0])
        is_boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        dist.all_reduce(loss := outputs[0].detach().float().clone())
        if is_boundary:
            results["losses"].append(loss.item() / engine.world_size)
            results["rates"].append([group["lr"] for group in optimizer.param_groups])
            results["norms"].append(float(engine.get_global_grad_norm()))
            results["logits"].append(outputs[1][:, :3].detach().float().abs().mean().item())
    if save:
        engine.save_checkpoint(save, client_state={"note": "kept", "tensor": torch.arange(3), "args": args})
    results["random"] = torch.rand(()).item()
    engine.destroy()
    return results


def run_rank(rank):
    # Nothing listens on the port: DeepSpeed only names its shared memory after it.
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(os.getppid() % 2**16)
    )
    dist.init_process_group("gloo", f"file://{output_directory}/store-{os.getppid()}", rank=rank, world_size=world_size)
    for name, arguments in plan.items():
        print("TASK", name, flush=True)
        results = train(deepspeed, **arguments)
        if rank == 0:
            (output_directory / f"{library}-{name}.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    library, world_size, output_directory = sys.argv[1], int(sys.argv[2]), Path(sys.argv[4]).resolve()
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # with few cores, gloo's thread otherwise busy-waits
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    deepspeed, plan = importlib.import_module(library), json.loads(Path(sys.argv[3]).read_text())
    for family in {arguments["family"] for arguments in plan.values()}:
        build_model(family)
    children = [
        multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)) for rank in range(world_size)
    ]
    for child in children:
        child.start()
    while (running_children := [child for child in children if child.is_alive()]) and not any(
        c.exitcode for c in children
    ):
        if not multiprocessing.connection.wait([child.sentinel for child in running_children], timeout=600):
            break
    exit_codes = [child.exitcode for child in children]
    for child in children:
        child.kill()
    sys.exit(exit_codes != [0] * world_size)
