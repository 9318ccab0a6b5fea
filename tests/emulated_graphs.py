"""CUDA graphs on a CPU. Capture records each operator with its tensors and runs none; replay runs them in order.

So, as on a GPU, a replay runs no Python of the model, and sees only what is written to the captured tensors.
"""

import math
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fivefold.distributed import context_parallel, graph_cache, step_graphs
from fivefold.distributed.bucket import Bucket
from fivefold.kernels import attention
from fivefold.kernels.dropout import apply_dropout as apply_keyed_dropout

aten = torch.ops.aten
METADATA_OPERATORS = {aten.set_, aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view}


class EmulatedPool(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.calls = None

    def use_stream(self):
        return self

    def begin_segment(self):
        self.calls = []

    def end_segment(self):
        calls, self.calls = self.calls, None
        return partial(replay_calls, calls) if calls else None

    abort_segment = end_segment

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator.is_view or operator.overloadpacket in METADATA_OPERATORS:
            return operator(*arguments, **keywords)
        if operator is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator._schema.is_mutable:
            self.calls.append((operator, arguments, keywords, None))
            return keywords.get("out", arguments[0]) if operator._schema.returns else None
        # Run on zeros, which are valid indices, only to infer the result shapes.
        results = operator(*tree_map_only(torch.Tensor, torch.zeros_like, arguments), **keywords)
        self.calls.append((operator, arguments, keywords, results))
        return results


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def replay_calls(calls):
    for operator, arguments, keywords, results in calls:
        values = operator(*arguments, **keywords)
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
            if result is not None:
                result.copy_(value)


def get_attention_weights(q, k, options, lse=None):
    key_start, key_stop = options.mask.get_key_ranges(q.device)[:, :, None, :, None]
    columns = torch.arange(k.shape[1])
    keys = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q, keys) * options.scale
    logits = logits.masked_fill((columns < key_start) | (columns >= key_stop), -math.inf)
    lse = logits.logsumexp(3).clamp(min=-1e30) if lse is None else lse.mT
    return (logits - lse[..., None]).exp(), keys, lse.mT


def apply_dropout(weights, dropout):
    return (
        apply_keyed_dropout(weights, dropout.rate, dropout.row_keys.mT[..., None], dropout.column_keys)
        if dropout
        else weights
    )


def run_attention_forward(q, k, v, options):
    weights, _, lse = get_attention_weights(q, k, options)
    values = v.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return torch.einsum("bhqk,bkhd->bqhd", apply_dropout(weights, options.dropout), values), lse


def run_attention_backward(d_out, q, k, v, out, lse, options):
    weights, keys, _ = get_attention_weights(q, k, options, lse)
    values = v.repeat_interleave(q.shape[2] // k.shape[2], 2)
    d_weights = apply_dropout(torch.einsum("bqhd,bkhd->bhqk", d_out, values), options.dropout)
    d_logits = weights * (d_weights - (d_out * out).sum(3).mT[..., None]) * options.scale
    dk = torch.einsum("bhqk,bqhd->bkhd", d_logits, q)
    dv = torch.einsum("bhqk,bqhd->bkhd", apply_dropout(weights, options.dropout), d_out)
    dk, dv = (gradient.unflatten(2, (k.shape[2], -1)).sum(3) for gradient in (dk, dv))
    return torch.einsum("bhqk,bkhd->bqhd", d_logits, keys), dk, dv


def poison_instead_of_freeing(bucket):
    if bucket.zero_stage == 3:
        bucket.full_parameters.untyped_storage().resize_(
            bucket.full_parameters.nbytes
        ) if not bucket.full_parameters.data_ptr() else None
        bucket.full_parameters.fill_(math.nan)
        bucket._is_gathered = False


def keep_storage_and_prefetch(prefetch, bucket):
    """Resizing to the same size would move a CPU storage."""
    stage, bucket.zero_stage = bucket.zero_stage, 0
    prefetch(bucket)
    bucket.zero_stage = stage


def emulate_graphs(set_attribute):
    """Attention takes its mask from the device, like the flash kernel."""
    kernel = SimpleNamespace(forward=run_attention_forward, backward=run_attention_backward)
    set_attribute(attention, "MAX_SAVED_KEYS_PER_HEAD_DIM", 0)
    set_attribute(attention, "select_attention_kernel", lambda _: kernel)
    set_attribute(context_parallel, "select_attention_kernel", lambda _: kernel)
    set_attribute(graph_cache, "CudaGraphPool", EmulatedPool)
    set_attribute(graph_cache.GraphCache, "_has_memory_for", lambda *_: True)
    set_attribute(torch.cuda, "memory_reserved", lambda _: 0)


def enable_graphs(backend, set_attribute=setattr, prefetch=Bucket.prefetch_parameters):
    """Pass `monkeypatch.setattr` as `set_attribute` to restore the patched attributes after the test."""
    emulate_graphs(set_attribute)
    set_attribute(Bucket, "release_parameters", poison_instead_of_freeing)
    set_attribute(Bucket, "prefetch_parameters", lambda bucket: keep_storage_and_prefetch(prefetch, bucket))
    for bucket in backend.state.buckets:
        bucket.release_parameters()
    backend.graphs = step_graphs.StepGraphs(backend._compute_sums, backend.state, backend.model.architecture, 1e-5)


# Callbacks for the `prepare` argument of layout cases. Ranks import these by name.


def replay_graphs(worker, capturing_ranks=None):
    """Fails at the end unless a verified graph has been replayed."""
    backend = worker.backend
    enable_graphs(backend)
    if capturing_ranks is not None and worker.mesh.rank not in capturing_ranks:
        backend.graphs = None
        return
    update = backend.apply_update

    def update_and_check(lr, grad_norm):
        update(lr, grad_norm)
        assert backend.optimizer.update_count < backend.config.steps or backend.graphs.replay_count > 0

    backend.apply_update = update_and_check
