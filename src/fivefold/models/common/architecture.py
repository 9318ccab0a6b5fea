"""A model's sizes and options, independent of its family."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fivefold.models.common.block_declaration import BUILTIN_LAYER, LayerBlocks
from fivefold.utils.record_schema import RecordSchema


@dataclass(frozen=True)
class ModuleNames:
    """Module names as `save_pretrained` writes them. The names of a layer's submodules are relative to `layer`."""

    base_prefix: str = "model"
    token_embedding: str = "model.embed_tokens"
    position_embedding: str = ""
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three names, or one for a tensor that is stored merged."""
    out: str = "self_attn.o_proj"
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The names of the gate and up projections, or one name for an MLP without a gate."""
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    expert_up: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_down: str = "mlp.experts.{}.down_proj"
    is_transposed: bool = False
    """The layers' matrices are stored [in, out]."""
    token_type_embedding: str = ""
    embedding_norm: str = ""
    transform: str = ""
    """The dense layer that, with `transform_norm`, precedes a masked language model's head."""
    transform_norm: str = ""
    head_bias: str = ""
    """The full name of the bias tensor, not a module name."""
    span_head: str = "qa_outputs"
    parameter_order: str = (
        "token_embedding position_embedding token_type_embedding embedding_norm "
        "layer final_norm head_bias transform transform_norm"
    )
    """The order of `named_parameters()`, as field names of this class. Unlisted modules come last."""
    layer_order: str = "attention mlp attention_norm mlp_norm"
    class_prefix: str = ""
    """The prefix of an encoder's transformers class names."""


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...]
    attention_factor: float = 1.0


ROTARY_SCHEMA = RecordSchema(RotarySpec, {"frequencies": "frequencies", "attention_factor": "magnitude"})


@dataclass(frozen=True)
class MoeSpec:
    num_experts: int
    num_experts_per_token: int
    intermediate_size: int
    normalizes_gates: bool
    aux_loss_coefficient: float
    layer_indices: frozenset[int]


MOE_SCHEMA = RecordSchema(
    MoeSpec,
    {
        "num_experts": "count",
        "num_experts_per_token": "per_token",
        "intermediate_size": "inner",
        "normalizes_gates": "normalise_gates",
        "aux_loss_coefficient": "balance_weight",
        "layer_indices": "layers",
    },
)


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    b_init_std: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


LORA_SCHEMA = RecordSchema(
    LoraSpec, {"rank": "rank", "alpha": "alpha", "dropout": "dropout", "targets": "targets", "b_init_std": "b_std"}
)


@dataclass(frozen=True)
class Architecture:
    module_names: ModuleNames
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    activation: str
    norm_eps: float
    tie_word_embeddings: bool
    init_std: float
    sliding_windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    attention_scales: tuple[float, ...]
    hf_config: dict[str, Any] = field(compare=False, repr=False)
    """The source config.json, with the overrides applied."""
    rotary: RotarySpec | None = None
    num_learned_positions: int = 0
    uses_layer_norm: bool = False
    """LayerNorm, which subtracts the mean and has a bias, instead of RMSNorm."""
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    scale_init_by_depth: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    attention_output_dropout: float = 0.0
    """The dropout rate after attention. `residual_dropout` is the rate after the MLP."""
    span_dropout: float = 0.0
    head_type: Literal["next_token", "masked_token", "span"] = "next_token"
    is_causal: bool = True
    post_norm: bool = False
    type_vocab_size: int = 0
    positions_after_padding: bool = False
    """RoBERTa's position ids start at `pad_token_id` + 1, and padding has position id `pad_token_id`."""
    moe: MoeSpec | None = None
    lora: LoraSpec | None = None
    pad_token_id: int | None = None
    eos_token_id: int | None = field(default=None, compare=False)
    layer_blocks: tuple[LayerBlocks, ...] = ()
    """The custom blocks of each layer. Empty if every layer is built in."""

    @property
    def has_gated_mlp(self) -> bool:
        return len(self.module_names.up) == 2

    @property
    def aliases(self) -> dict[str, str]:
        """Maps the second name of each tied weight to the name that it is stored under."""
        if not self.tie_word_embeddings:
            return {}
        aliases = {f"{self.module_names.head}.weight": f"{self.module_names.token_embedding}.weight"}
        if self.module_names.head_bias not in ("", f"{self.module_names.head}.bias"):
            aliases[f"{self.module_names.head}.bias"] = self.module_names.head_bias
        return aliases

    @property
    def max_sequence_length(self) -> int | None:
        reserved_count = (self.pad_token_id or 0) + 1 if self.positions_after_padding else 0
        return self.num_learned_positions - reserved_count if self.num_learned_positions else None

    def get_layer_blocks(self, layer_index: int) -> LayerBlocks:
        return self.layer_blocks[layer_index] if self.layer_blocks else BUILTIN_LAYER

    def has_builtin_attention(self, layer_index: int) -> bool:
        blocks = self.get_layer_blocks(layer_index)
        return blocks.attention is None and blocks.layer is None

    def get_layer_moe(self, layer: int) -> MoeSpec | None:
        return self.moe if self.moe and layer in self.moe.layer_indices else None


ARCHITECTURE_SCHEMA = RecordSchema(
    Architecture,
    {
        "vocab_size": "vocab",
        "hidden_size": "width",
        "num_layers": "layers",
        "num_heads": "heads",
        "num_kv_heads": "kv_heads",
        "head_dim": "head_dim",
        "intermediate_size": "inner",
        "activation": "activation",
        "norm_eps": "norm_eps",
        "tie_word_embeddings": "tied",
        "init_std": "init_std",
        "sliding_windows": "windows",
        "attention_scales": "attention_scales",
        "rotary": "rotary",
        "num_learned_positions": "learned_positions",
        "uses_layer_norm": "layer_norm",
        "qk_norm": "head_norm",
        "qkv_bias": "qkv_bias",
        "out_bias": "out_bias",
        "mlp_bias": "mlp_bias",
        "scale_init_by_depth": "scale_init_by_depth",
        "embedding_dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "residual_dropout": "residual_dropout",
        "attention_output_dropout": "attention_output_dropout",
        "span_dropout": "span_dropout",
        "head_type": "head",
        "is_causal": "causal",
        "post_norm": "post_norm",
        "type_vocab_size": "token_types",
        "positions_after_padding": "positions_after_padding",
        "moe": "experts",
        "lora": "lora",
        "pad_token_id": "padding_id",
        "layer_blocks": "layer_blocks",
    },
    excluded=["module_names", "hf_config", "eos_token_id"],
)
"""The keys under which a checkpoint records the model, for comparison on resume."""
