"""The planner's description of a run, and of one rank's shard of a layer under a candidate."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from fivefold.config import OptimizerConfig, RunConfig
from fivefold.config.registries import OPTIMIZERS
from fivefold.distributed.layout import ParallelLayout, get_padded_token_count
from fivefold.kernels.tile_sizes import EXPERT_ROW_ALIGNMENT, MIN_COMPILE_ELEMENTS
from fivefold.models import cost
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.layer_declaration import count_local_elements, declare_layer, estimate_custom_block_cost
from fivefold.models.common.lora import iterate_linear_shapes
from fivefold.planner.cluster import ClusterSpec
from fivefold.utils.errors import UserError


def should_compile_model(config: RunConfig, model: Architecture, micro_size: int) -> bool:
    is_large = micro_size * config.data.seq_len * model.hidden_size >= MIN_COMPILE_ELEMENTS
    return is_large if config.compile == "auto" else config.compile


class Candidate(NamedTuple):
    """The settings that the planner may change. None of them changes the training result."""

    layout: ParallelLayout
    micro_size: int
    recompute: str

    def __str__(self) -> str:
        layout = self.layout
        words = [str(layout)]
        if layout.shard_size and layout.zero:
            words.append(f"shard_size={layout.shard_size}")
        if layout.pp > 1:
            chunk_suffix = f"x{layout.stages_per_rank}" if layout.schedule == "interleaved" else ""
            words.append(layout.schedule + chunk_suffix)
        if layout.cp > 1:
            words.append(layout.context)
        if layout.offload != "none":
            words.append(f"offload={layout.offload}")
        words.append(f"micro={self.micro_size}")
        if self.recompute != "none":
            words.append(f"recompute={self.recompute}")
        return " ".join(filter(None, words))


class LayerKind(NamedTuple):
    """A class of layers with equal memory and time costs."""

    layer_index: int
    """The index of a representative layer."""
    trainable_projections: tuple[bool, ...]
    """By projection: QKV, out, up, down."""
    skips_backward: bool
    """This layer and all earlier units are frozen, so it has no backward pass."""
    lora_shapes: tuple[tuple[int, int], ...]
    """By projection, for one expert: the sum of its adapters' LoRA ranks, and the sum of their output features."""

    def saves_input(self, projection_index: int) -> bool:
        return self.trainable_projections[projection_index] or self.lora_shapes[projection_index][0] > 0


class ParameterCount(NamedTuple):
    """Parameters that ZeRO shards over the same ranks."""

    total: int = 0
    trainable: int = 0
    bucket_count: int = 0

    def add_counts(self, other: "ParameterCount", multiplier: int = 1) -> "ParameterCount":
        return ParameterCount(
            *(count + multiplier * other_count for count, other_count in zip(self, other, strict=True))
        )


@dataclass(frozen=True, eq=False)
class Workload:
    config: RunConfig
    architecture: Architecture
    cluster: ClusterSpec
    world_size: int
    precision: str

    @classmethod
    def from_config(cls, config: RunConfig, model: Architecture, cluster: ClusterSpec, world_size: int) -> "Workload":
        precision: str = config.precision
        if precision == "auto":
            precision = "bf16" if "bf16" in cluster.device.tflops else "fp32"
        if precision not in cluster.device.tflops and not (cluster.is_cpu and "fp32" in cluster.device.tflops):
            raise UserError(f"precision is {precision}, which the devices of cluster {cluster.name} lack")
        node = cluster.node
        if node.count and not cluster.is_cpu and world_size > node.count * node.devices:
            raise UserError(f"cluster {cluster.name} has {node.count * node.devices} devices, not {world_size}")
        return cls(config, model, cluster, world_size, precision)

    @functools.cached_property
    def local_world_size(self) -> int:
        """The number of ranks on one node. A CPU can run more ranks than it has cores."""
        node = self.cluster.node
        min_ranks_per_node = -(-self.world_size // node.count) if node.count else 1
        return max(min(self.world_size, node.devices), min_ranks_per_node)

    @functools.cached_property
    def cores_per_rank(self) -> float:
        """The factor that converts the cluster file's rates to those of one rank."""
        return self.cluster.node.devices / self.local_world_size if self.cluster.is_cpu else 1

    @functools.cached_property
    def peak_flops(self) -> float:
        """One rank's peak FLOP/s. A CPU computes in fp32 if it has no instructions for the precision.

        int8 counts as bf16, because quantizing the operands cancels much of its speedup.
        """
        tflops: dict[Any, float] = self.cluster.device.tflops
        precision = "bf16" if self.precision == "int8" else self.precision
        return (tflops.get(precision) or tflops["fp32"]) * 1e12 * self.cores_per_rank

    def split_micro_batches(self, candidate: Candidate) -> tuple[int, "LayerPartition"]:
        """Return a rank's micro-batch count per step and the largest one's partition. The trainer splits evenly."""
        layout = candidate.layout
        local_batch_size = -(-self.config.batch.global_size // layout.dp)
        micro_batch_count = -(-local_batch_size // candidate.micro_size)
        return micro_batch_count, LayerPartition(
            micro_size=-(-local_batch_size // micro_batch_count),
            tp=layout.tp,
            cp=layout.cp,
            ep=layout.ep,
            uses_ring_attention=layout.context == "ring",
            sequence_parallel=layout.sequence_parallel,
            recompute=candidate.recompute,
            is_compiled=should_compile_model(self.config, self.architecture, candidate.micro_size),
        )

    @functools.cached_property
    def itemsize(self) -> int:
        """Bytes per weight or activation element. Under fp8 and int8, only matmul operands have 8 bits."""
        return 4 if self.precision == "fp32" else 2

    @functools.cached_property
    def matmul_itemsize(self) -> int:
        """Bytes per attention score or logit. A CPU without instructions for a 16-bit dtype computes them in fp32."""
        dtype_name = "fp16" if self.precision == "fp16" else "bf16"
        is_emulated = self.cluster.is_cpu and dtype_name not in self.cluster.device.tflops
        return 4 if is_emulated else self.itemsize

    @functools.cached_property
    def moment_count(self) -> int:
        return get_moment_count(self.config.optimizer)

    @property
    def moment_bytes(self) -> int:
        """Per trainable parameter."""
        return self.moment_count * (2 if self.config.optimizer.state_dtype == "bf16" else 4)

    @functools.cached_property
    def flops_per_token(self) -> float:
        """Counted as in the trainer's MFU, assuming one document per sequence."""
        model = self.architecture
        freeze_patterns = self.config.model.freeze
        mean_context_length = (self.config.data.seq_len - 1) / 2
        layer_flops = sum(
            cost.get_layer_flops(model, index, mean_context_length, freeze_patterns)
            for index in range(model.num_layers)
        )
        return layer_flops + cost.get_head_flops(model, freeze_patterns) * self.label_fraction

    def _is_any_trainable(self, *module_names: str) -> bool:
        return cost.is_any_trainable(self.architecture, self.config.model.freeze, *module_names)

    @functools.cached_property
    def trains_embedding(self) -> bool:
        model = self.architecture
        return cost.is_embedding_trainable(model, self.config.model.freeze, model.module_names.token_embedding)

    @functools.cached_property
    def trains_head(self) -> bool:
        """Whether the head has a vocabulary projection, and that weight is trainable."""
        if not self.label_fraction:
            return False
        return cost.is_embedding_trainable(
            self.architecture, self.config.model.freeze, self.architecture.module_names.head
        )

    @functools.cached_property
    def extra_embedding_parameters(self) -> ParameterCount:
        """The position and token type embeddings."""
        model = self.architecture
        count = (model.num_learned_positions + model.type_vocab_size) * model.hidden_size
        return ParameterCount(count, count * self._is_any_trainable(model.module_names.position_embedding), count > 0)

    @functools.cached_property
    def extra_head_parameters(self) -> ParameterCount:
        """The final norm, and a masked-token head's transform and bias."""
        model = self.architecture
        count = model.hidden_size * (1 + model.uses_layer_norm)
        if model.head_type == "masked_token":
            count += model.hidden_size**2 + model.vocab_size
        return ParameterCount(count, count * (not model.lora), 1)

    @functools.cached_property
    def label_fraction(self) -> float:
        """The fraction of tokens for which the head computes logits."""
        return cost.get_label_fraction(self.architecture, self.config.data.mask_rate)

    @functools.cached_property
    def layer_kinds(self) -> list[LayerKind]:
        """Indexed by layer. Layers of equal cost share one `LayerKind`."""
        model = self.architecture
        kinds = []
        kinds_by_signature: dict[object, LayerKind] = {}
        for index in range(model.num_layers):
            kind = self._build_layer_kind(index)
            structure = (bool(model.get_layer_moe(index)), model.sliding_windows[index], model.get_layer_blocks(index))
            kinds.append(kinds_by_signature.setdefault(structure + kind[1:], kind))
        return kinds

    def _build_layer_kind(self, layer_index: int) -> LayerKind:
        model = self.architecture
        freeze_patterns = tuple(self.config.model.freeze)
        lora_rank = model.lora.rank if model.lora else 0
        layer_linears = list(iterate_linear_shapes(model, layer_index))
        trainable_projections = []
        lora_shapes = []
        for projection_index in range(4):
            linears = [linear for linear in layer_linears if linear.projection == projection_index]
            trainable_projections.append(self._is_any_trainable(*(linear.module for linear in linears)))
            adapted_linears = [
                linear
                for linear in linears
                if not linear.expert and cost.is_adapter_trainable(model, freeze_patterns, linear)
            ]
            out_features = sum(linear.out_features for linear in adapted_linears)
            lora_shapes.append((lora_rank * len(adapted_linears), out_features))
        skips_backward = layer_index < cost.count_frozen_prefix_layers(model, freeze_patterns)
        return LayerKind(layer_index, tuple(trainable_projections), skips_backward, tuple(lora_shapes))

    def group_layers(self, layer_indices: range) -> tuple[tuple[LayerKind, int], ...]:
        """Run-length encode the kinds of consecutive layers as (kind, layer count) pairs."""
        kinds = (self.layer_kinds[index] for index in layer_indices)
        return tuple((kind, len(list(group))) for kind, group in itertools.groupby(kinds))


class LayerPartition(NamedTuple):
    """The fields of a candidate that determine one layer's cost."""

    micro_size: int
    tp: int
    cp: int
    ep: int
    uses_ring_attention: bool
    sequence_parallel: bool
    recompute: str
    is_compiled: bool


@functools.lru_cache(1024)
def _count_local_parameters(workload: Workload, layer_index: int, tp: int) -> tuple[tuple[int, ...], int]:
    """Return one rank's weight counts by projection index, with one expert; and its count of other parameters."""
    weight_counts = [0, 0, 0, 0]
    other_count = 0
    for entry in declare_layer(workload.architecture, layer_index):
        if not entry.expert_index:
            weight_count, remaining_count = count_local_elements(workload.architecture, entry.declaration, tp)
            weight_counts[entry.projection_index] += weight_count
            other_count += remaining_count
    return tuple(weight_counts), other_count


class LocalLayerShape:
    """The dimensions of one rank's shard of a layer, for one micro-batch."""

    def __init__(self, workload: Workload, partition: LayerPartition, kind: LayerKind) -> None:
        model = workload.architecture
        seq_len = workload.config.data.seq_len
        tp = partition.tp
        layer_index = kind.layer_index
        self.moe = model.get_layer_moe(layer_index)
        self.token_count = get_padded_token_count(partition.micro_size, seq_len, tp, partition.cp) // partition.cp
        self.residual_token_count = self.token_count // tp if partition.sequence_parallel else self.token_count
        """The tokens whose residual stream this rank stores."""
        self.num_heads = model.num_heads // tp
        self.num_kv_heads = max(1, model.num_kv_heads // tp)
        self.kv_size = self.num_kv_heads * model.head_dim
        weight_counts, other_count = _count_local_parameters(workload, layer_index, tp)
        # A custom block's linear layers are costed as built-in projections with the same number of weights.
        self.qkv_size, self.q_size, self.up_size, self.intermediate_size = (
            max(1, count // model.hidden_size) for count in weight_counts
        )
        self.mlp_row_count = self.token_count
        """The MLP's input rows, assuming uniform routing across experts."""
        self.num_local_experts = 1
        if self.moe:
            padding_row_count = self.moe.num_experts * EXPERT_ROW_ALIGNMENT // 2
            self.mlp_row_count = self.token_count * self.moe.num_experts_per_token + padding_row_count
            self.num_local_experts = self.moe.num_experts // partition.ep
        self.mean_key_count = cost.get_mean_key_count(model, layer_index, seq_len)
        self.mean_key_count *= model.has_builtin_attention(layer_index)
        block_cost = estimate_custom_block_cost(model, layer_index, seq_len)
        self.custom_block_flops = self.token_count * block_cost.forward_flops / tp
        self.custom_block_saved_bytes = workload.itemsize * self.token_count * block_cost.saved_element_count // tp
        self.other_parameter_count = other_count
        """Parameters in norms, biases and the router."""

        self.matrix_parameter_counts: list[int] = []
        """By projection: QKV, out, up, down."""
        self.lora_parameter_counts: list[int] = []
        """By projection."""
        lora_rank = model.lora.rank if model.lora else 0
        in_features = (model.hidden_size, self.q_size, model.hidden_size, self.intermediate_size)
        for projection_index, (lora_rank_sum, out_features) in enumerate(kind.lora_shapes):
            matrix_count = self.num_local_experts if projection_index >= 2 else 1
            is_row_parallel = projection_index % 2 == 1
            lora_a_count = lora_rank_sum * in_features[projection_index]
            lora_b_count = lora_rank * out_features // (1 if is_row_parallel else tp)
            self.matrix_parameter_counts.append(weight_counts[projection_index] * matrix_count)
            self.lora_parameter_counts.append((lora_a_count + lora_b_count) * matrix_count)


get_local_layer_shape = functools.lru_cache(2**14)(LocalLayerShape)


def get_moment_count(config: OptimizerConfig) -> int:
    """Return the state tensors per parameter. Looking up a built-in rule would import torch, so those are listed."""
    builtin_counts = {"adamw": 2, "lamb": 2, "muon": 2, "sgd": 1 if config.momentum else 0}
    if config.name in builtin_counts:
        return builtin_counts[config.name]
    rule = OPTIMIZERS.get_entry(config.name)(config)
    return len(rule.get_state_keys(None))
