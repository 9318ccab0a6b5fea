"""The trainers of `gpu.py` that run a transformers model in a loop: bf16 compute, fp32 AdamW and clipping.

Each builder takes a model's directory, a workload and a device, and returns a function that runs one optimizer step.
"""

import functools
import importlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from gpu_workloads import LORA_RANK, MASK_RATE

LEARNING_RATE = 3e-4


def build_model(model_directory, workload, device):
    config = transformers.AutoConfig.from_pretrained(model_directory, use_cache=False)
    model_class = transformers.AutoModelForMaskedLM if workload.is_masked else transformers.AutoModelForCausalLM
    with torch.device(device):
        model = model_class.from_config(config, dtype=torch.bfloat16 if workload.uses_lora else torch.float32).train()
    if not workload.uses_lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))


def iterate_batches(workload, device):
    shape = (workload.peer_micro_size, workload.seq_len)
    for _ in range(workload.global_size // workload.peer_micro_size):
        token_ids = torch.randint(workload.token_range.start, workload.token_range.stop, shape, device=device)
        labels = token_ids
        if workload.is_masked:
            labels = torch.where(torch.rand(shape, device=device) < MASK_RATE, token_ids, -100)
        yield token_ids, labels


def make_step(model, workload, device, compute_loss=None):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)

    def run_step():
        for token_ids, labels in iterate_batches(workload, device):
            with torch.autocast(device, torch.bfloat16):
                loss = compute_loss(token_ids, labels) if compute_loss else model(token_ids, labels=labels).loss
            (loss * workload.peer_micro_size / workload.global_size).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_step


def build_liger(model_directory, workload, device):
    from liger_kernel import transformers as liger

    getattr(liger, f"apply_liger_kernel_to_{workload.model['model_type']}")()
    return make_step(build_model(model_directory, workload, device), workload, device)


def build_compiled(model_directory, workload, device):
    """Each layer and the loss are compiled: the regional form that PyTorch recommends."""
    model = build_model(model_directory, workload, device)
    for layer in next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        layer.compile()
    base_model = model.get_base_model() if workload.uses_lora else model
    head = base_model.cls if workload.is_masked else base_model.lm_head

    @torch.compile
    def compute_head_loss(hidden_states, labels):
        return F.cross_entropy(head(hidden_states).flatten(0, 1).float(), labels.flatten())

    def compute_loss(token_ids, labels):
        hidden_states = base_model.base_model(input_ids=token_ids)[0]
        return compute_head_loss(hidden_states, labels if workload.is_masked else labels.roll(-1, 1))

    return make_step(model, workload, device, compute_loss)


def build_fused(model_directory, workload, device):
    import fivefold

    return make_step(fivefold.fuse(build_model(model_directory, workload, device)), workload, device)


def build_deepspeed(module_name, model_directory, workload, device):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if not dist.is_initialized():
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{model_directory}/store", rank=0, world_size=1)
    model = build_model(model_directory, workload, device)
    config = {
        "train_micro_batch_size_per_gpu": workload.peer_micro_size,
        "train_batch_size": workload.global_size,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 1},
    }
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    engine, *_ = importlib.import_module(module_name).initialize(model=model, optimizer=optimizer, config=config)

    def run_step():
        for token_ids, labels in iterate_batches(workload, device):
            loss = engine(input_ids=token_ids, labels=labels).loss
            engine.backward(loss)
            engine.step()
        return loss.item()

    return run_step


BUILDERS = {
    "compiled": build_compiled,
    "liger": build_liger,
    "deepspeed": functools.partial(build_deepspeed, "deepspeed"),
    "fuse": build_fused,
    "script": functools.partial(build_deepspeed, "fivefold.deepspeed"),
}
