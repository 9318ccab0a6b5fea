"""The block extension point: a module of a layer in plain PyTorch, with its parameters and costs declared as data.

Sharding, initialization, checkpoints, LoRA, the planner and XLA read the declarations. This does not import torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

BlockSplit = Literal["rows", "columns", "kv_heads"]
"""How tensor parallelism shards a tensor: along dimension 0, along dimension 1, or by key-value head."""


@dataclass(frozen=True)
class ParameterDeclaration:
    """A vector or matrix that the block reads with `BlockContext.get_parameter`."""

    name: str
    """The tensor's name in checkpoints, relative to the layer."""
    shape: tuple[int, ...]
    init_mean: float = 0.0
    init_std: float = 0.0
    tp_split: BlockSplit | None = None
    tp_granularity: int = 1
    """Each shard's size must be a multiple of this, such as a head's size."""


@dataclass(frozen=True)
class LinearDeclaration:
    """A linear layer that the block runs with `BlockContext.apply_linear`. LoRA, Muon, fp8 and int8 apply to it."""

    name: str
    """The module's name in checkpoints, relative to the layer, without ".weight"."""
    in_features: int
    out_features: int
    tp_split: BlockSplit | None = None
    has_bias: bool = False
    init_std: float | None = None
    """None selects the model's `initializer_range`."""
    tp_granularity: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features


Declaration = ParameterDeclaration | LinearDeclaration


@dataclass(frozen=True)
class BlockCost:
    """Per token and before tensor parallelism, in addition to the declared linear layers."""

    forward_flops: float = 0.0
    saved_element_count: int = 0
    """Activation elements that autograd keeps for the backward pass."""


class BlockContext(Protocol):
    """This rank's shards of a block's parameters, and the current micro-batch."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """(batch, seq), whose product is the number of tokens."""

    @property
    def positions(self) -> "Tensor":
        """[tokens]: each token's index in its document. A 0 marks a document boundary inside a packed sequence."""

    def get_parameter(self, name: str) -> "Tensor":
        """Return the local shard of a `ParameterDeclaration`."""

    def apply_linear(self, name: str, x: "Tensor") -> "Tensor":
        """Run a `LinearDeclaration` on [tokens, in_features]. With tp_split="columns" the result is a partial sum."""

    def apply_rotary(self, x: "Tensor") -> "Tensor":
        """Apply the model's rotary embedding to [tokens, heads, head_dim]."""

    def compute_attention(self, query: "Tensor", key: "Tensor", value: "Tensor") -> "Tensor":
        """Attend within documents, with the layer's window and scale. All shapes are [tokens, heads, head_dim]."""

    def gather_tokens(self, x: "Tensor") -> "Tensor":
        """For a whole-layer block: cast to the weights' dtype, and all-gather the tokens under sequence parallelism."""

    def reduce_tokens(self, x: "Tensor") -> "Tensor":
        """For a whole-layer block: sum the tensor-parallel ranks' partial sums into the residual stream's layout."""


class Block(ABC):
    """Subclasses are frozen dataclasses of sizes and options, which are compared on resume. They hold no tensors."""

    is_tokenwise: ClassVar[bool] = False
    """Whether tokens interact only in `compute_attention`. Context parallelism and the key-value cache require it."""

    @abstractmethod
    def declare_parameters(self) -> Iterable[Declaration]:
        """Return the block's parameters, with their full shapes."""

    @abstractmethod
    def forward(self, x: "Tensor", context: BlockContext) -> "Tensor":
        """Map [tokens, hidden_size] to the same shape. Must be deterministic, because recomputation repeats it."""

    def estimate_cost(self, seq_len: float) -> BlockCost:
        """Return the cost for a token in a document of `seq_len` tokens."""
        return BlockCost()


@dataclass(frozen=True)
class LayerBlocks:
    """The blocks of one pre-norm layer. None selects the built-in block, or no norm for the two output norms."""

    attention_norm: Block | None = None
    attention: Block | None = None
    attention_output_norm: Block | None = None
    mlp_norm: Block | None = None
    mlp: Block | None = None
    mlp_output_norm: Block | None = None
    layer: Block | None = None
    """Replaces the whole layer, including its residual connections."""

    def get_blocks(self) -> dict[str, Block]:
        """Return the blocks that are set, by field name."""
        return {field.name: block for field in fields(self) if (block := getattr(self, field.name)) is not None}


BUILTIN_LAYER = LayerBlocks()


def serialize_block(block: Any) -> dict[str, Any]:
    """Return the record that identifies a block on resume. Its module is omitted: a script may become a plugin."""
    return {
        "class": type(block).__name__,
        "fields": {field.name: getattr(block, field.name) for field in fields(block)},
    }
