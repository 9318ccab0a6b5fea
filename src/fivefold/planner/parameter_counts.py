"""A rank's parameters, bucket by bucket, as `distributed/zero.py` groups them."""

import functools
from typing import NamedTuple

from fivefold.planner.pipeline_model import StageContents
from fivefold.planner.workload import LayerKind, LayerPartition, LocalLayerShape, ParameterCount, Workload


class RankParameters(NamedTuple):
    dense: ParameterCount
    experts: ParameterCount
    muon_flops: float
    """Muon's FLOPs for the unsharded matrices of this rank's layers."""


def count_embedding_parameters(workload: Workload, tp: int) -> int:
    """Return the size of one rank's shard of the token embedding, which is also that of the head's weight."""
    return -(-workload.architecture.vocab_size // tp) * workload.architecture.hidden_size


@functools.lru_cache(1024)
def count_layer_parameters(
    workload: Workload, tp: int, ep: int, kind: LayerKind
) -> tuple[ParameterCount, ParameterCount]:
    """Return one rank's dense and expert parameter counts for one layer."""
    shape = LocalLayerShape(workload, LayerPartition(1, tp, 1, ep, False, False, "none", False), kind)
    trains_other_parameters = not kind.skips_backward and not workload.architecture.lora
    dense = ParameterCount(
        total=shape.other_parameter_count,
        trainable=shape.other_parameter_count * trains_other_parameters,
        bucket_count=1 + any(shape.lora_parameter_counts),
    )
    experts = ParameterCount(bucket_count=bool(shape.moe))
    projections = zip(
        shape.matrix_parameter_counts, kind.trainable_projections, shape.lora_parameter_counts, strict=True
    )
    for projection_index, (matrix_count, is_trainable, lora_count) in enumerate(projections):
        counts = ParameterCount(matrix_count + lora_count, matrix_count * is_trainable + lora_count)
        if shape.moe and projection_index >= 2:
            experts = experts.add_counts(counts)
        else:
            dense = dense.add_counts(counts)
    return dense, experts


@functools.lru_cache(4096)
def count_rank_parameters(workload: Workload, tp: int, ep: int, stages: tuple[StageContents, ...]) -> RankParameters:
    model = workload.architecture
    dense = ParameterCount()
    experts = ParameterCount()
    muon_flops = 0.0
    embedding_count = count_embedding_parameters(workload, tp)
    has_embedding = any(stage.has_embedding for stage in stages)
    if has_embedding:
        dense = dense.add_counts(ParameterCount(embedding_count, embedding_count * workload.trains_embedding, 1))
        dense = dense.add_counts(workload.extra_embedding_parameters)
    if any(stage.has_head for stage in stages):
        dense = dense.add_counts(workload.extra_head_parameters)
        if workload.label_fraction and not (has_embedding and model.tie_word_embeddings):
            dense = dense.add_counts(ParameterCount(embedding_count, embedding_count * workload.trains_head, 1))
    for stage in stages:
        for kind, layer_count in stage.layers:
            layer_dense, layer_experts = count_layer_parameters(workload, tp, ep, kind)
            dense = dense.add_counts(layer_dense, layer_count)
            experts = experts.add_counts(layer_experts, layer_count)
            # Five Newton-Schulz iterations of three matmuls; each iteration is about 5 x hidden_size FLOPs per element.
            unsharded_count = (layer_dense.trainable + layer_experts.trainable * ep) * tp
            muon_flops += layer_count * unsharded_count * 25 * model.hidden_size
    return RankParameters(dense, experts, muon_flops)
