"""A tiny Llama trained by an engine and by plain PyTorch. Child processes import these functions."""

import copy
import itertools

import torch
import torch.distributed as dist
import transformers
from engine import edge_case_model
from torch import nn

import fivefold
from fivefold.tools.verification import compute_relative_errors

FP32 = {"precision": "fp32", "device": "cpu", "compile": False}
OPTIMIZERS = edge_case_model.OPTIMIZERS | {None: edge_case_model.build_default_optimizer}


def build_language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, initializer_range=0.2, **sizes))


def make_batch(seed, row_count):
    """Each row has a different number of labels."""
    input_ids = torch.randint(3, 31, (row_count, 12), generator=torch.Generator().manual_seed(seed))
    label_counts = 2 * torch.arange(row_count)[:, None] + 1
    return {"input_ids": input_ids, "labels": input_ids.where(torch.arange(12) <= label_counts, -100)}


def run_forward_passes(engine, batch):
    rows = range(engine.rank, len(batch["labels"]), engine.world_size)
    return [engine(**{key: values[[row]] for key, values in batch.items()}) for row in rows]


def get_update_error(engine, reference, initial):
    actual, expected = (
        {name: state[name] - initial[name] for name in initial}
        for state in (engine.state_dict(), reference.state_dict())
    )
    return max(compute_relative_errors(actual, expected).values())


def compare_backward_orders(config, fuse=True):
    """Returns the largest relative error after one SGD step for each order of three backward passes."""
    reference, model = build_language_model(), build_language_model()
    initial = copy.deepcopy(reference.state_dict())
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (reference, model)]
    engine = fivefold.Engine(model, FP32 | config, optimizer=optimizers[1], fuse=fuse)
    for seed, order in enumerate(itertools.permutations(range(3))):
        batch = make_batch(seed, 5 if dist.is_initialized() else 3)  # two ranks make three and two passes
        optimizers[0].zero_grad()
        reference(**batch).loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizers[0].step()
        outputs = run_forward_passes(engine, batch)
        for index in (index for index in order if index < len(outputs)):
            engine.backward(outputs[index].loss)
        engine.step()
    return get_update_error(engine, reference, initial)


def freeze_for_step(model, step):
    """Freezes entire matrices, one slice of the fused QKV matrix, and a vector."""
    frozen_patterns = {1: ("k_proj", "lm_head"), 2: ("k_proj", "layers.0", "embed"), 4: ("model.norm",)}.get(step, ())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(pattern in name for pattern in frozen_patterns))


def compare_freezing(config, optimizer_name, directory):
    """Returns the largest relative error after six steps, with a save and a load into a new engine after four."""

    def build_engine():
        model = build_language_model()
        optimizer = optimizer_name and OPTIMIZERS[optimizer_name](model)
        return fivefold.Engine(model, FP32 | {"optimizer": {"lr": 3e-3}} | config, optimizer=optimizer)

    reference, engine = build_language_model(), build_engine()
    initial = copy.deepcopy(reference.state_dict())
    reference_optimizer = OPTIMIZERS[optimizer_name](reference)
    for step in range(6):
        if step == 4:
            engine.save(directory)
            engine = build_engine()
            engine.load(directory)
        batch = make_batch(step, 3)
        freeze_for_step(reference, step)
        reference_optimizer.zero_grad()
        reference(**batch).loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        reference_optimizer.step()
        freeze_for_step(engine.module, step)
        for output in run_forward_passes(engine, batch):
            engine.backward(output.loss)
        engine.step()
    return get_update_error(engine, reference, initial)
