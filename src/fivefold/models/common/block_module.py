"""Runs a plain PyTorch `Block`: the module that owns its weights, and the context that its `forward` receives."""

import torch
from torch import Tensor, nn

from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.block_declaration import Block, BlockContext, LinearDeclaration
from fivefold.models.common.blocks import Projection, build_parameter, build_projection
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.parallel_hooks import ParallelHooks
from fivefold.models.common.stacked_weight import StackedWeight, collect_weights
from fivefold.utils.errors import UserError


class BlockModule(nn.Module):
    def __init__(self, block: Block, model: Architecture, layer_index: int, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.block = block
        self.architecture = model
        self.layer_index = layer_index
        self.parallel_hooks = parallel_hooks
        self.output_bias = None
        prefix = model.module_names.layer.format(layer_index)
        declarations = list(block.declare_parameters())
        self.is_sharded = any(declaration.tp_split for declaration in declarations)
        # Declared names contain dots, which nn.ModuleDict rejects.
        self._members_by_name: dict[str, nn.Module] = {}
        for declaration in declarations:
            if isinstance(declaration, LinearDeclaration):
                self._members_by_name[declaration.name] = build_projection(model, prefix, [declaration])
            else:
                self._members_by_name[declaration.name] = build_parameter(prefix, declaration)
        self.members = nn.ModuleList(self._members_by_name.values())

    def get_member[Member: nn.Module](self, name: str, member_type: type[Member]) -> Member:
        member = self._members_by_name.get(name)
        if not isinstance(member, member_type):
            kind = "LinearDeclaration" if member_type is Projection else "ParameterDeclaration"
            raise UserError(f"block {type(self.block).__name__} declares no {kind} named '{name}'")
        return member

    def run_block(self, x: Tensor, context: BlockContext) -> Tensor:
        block_name = type(self.block).__name__
        generator_state = _get_generator_state(x.device)
        output = self.block.forward(x, context)
        if _get_generator_state(x.device) != generator_state:
            raise UserError(
                f"block {block_name} draws random numbers, which would differ between layouts and on recompute"
            )
        if output.shape != x.shape:
            raise UserError(f"block {block_name} returned shape {list(output.shape)}, expected {list(x.shape)}")
        return output

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        return self.run_block(x, ShardedBlockContext(self, inputs))


class BranchBlockModule(BlockModule):
    """A block in place of attention or the MLP, whose outputs are summed over the tensor-parallel ranks."""

    def forward(self, x: Tensor, inputs: ModelInputs, dropout_site: int | None = None) -> Tensor:
        output = super().forward(x, inputs)
        replica_count = self.parallel_hooks.replica_count
        return output if self.is_sharded or replica_count == 1 else output / replica_count


def cast_to_weight_dtype(x: Tensor, module: nn.Module) -> Tensor:
    """Return `x`, contiguous and in the dtype of the module's weights, if it has any."""
    module_weights = collect_weights(module)
    return x.to(module_weights[0].value.dtype if module_weights else x.dtype).contiguous()


def _get_generator_state(device: torch.device) -> bytes | None:
    """Return the default generator's state, or None where it cannot be read: in a CUDA graph or a traced function."""
    if torch.is_inference_mode_enabled():
        return None
    if device.type == "cuda":
        is_capturing = torch.cuda.is_current_stream_capturing()
        return None if is_capturing else torch.cuda.get_rng_state(device).numpy().tobytes()
    return torch.get_rng_state().numpy().tobytes()


class ShardedBlockContext:
    """The `BlockContext` for training under any layout, on the fused kernels."""

    def __init__(self, module: BlockModule, inputs: ModelInputs) -> None:
        self._module = module
        self._inputs = inputs

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._inputs.shape

    @property
    def positions(self) -> Tensor:
        return self._inputs.positions

    def get_parameter(self, name: str) -> Tensor:
        return self._module.get_member(name, StackedWeight).value

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        projection = self._module.get_member(name, Projection)
        x = x.to(projection.weight.value.dtype).contiguous()
        output = projection(x, self._inputs)
        if projection.bias is None:
            return output
        is_partial_sum = projection.weight.specs[0].tp_split == "columns"
        term_count = self._module.parallel_hooks.replica_count if is_partial_sum else 1
        return output + projection.bias.value / term_count

    def apply_rotary(self, x: Tensor) -> Tensor:
        model = self._module.architecture
        if model.rotary is None or x.shape[2] != model.head_dim:
            raise UserError(f"apply_rotary needs a model with a rotary embedding and heads of size {model.head_dim}")
        cos, signed_sin = self._get_rotary_factors(x.dtype)
        half_dim = model.head_dim // 2
        swapped = torch.cat([x[..., half_dim:], x[..., :half_dim]], 2)
        return (x * cos + swapped * signed_sin).to(x.dtype)

    def _get_rotary_factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return cos and sin, each [tokens, 1, head_dim]. The first half of sin is negated."""
        rotary = self._module.architecture.rotary
        assert rotary is not None
        table = self._inputs.get_rotary_table(rotary).flatten(2)
        return table[:, :1], table[:, 1:]

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._module.architecture.attention_dropout:
            block_name = type(self._module.block).__name__
            raise UserError(f"attention dropout is not implemented for block {block_name}; set it to 0")
        query, key, value = (x.contiguous().unflatten(0, self.batch_shape) for x in (query, key, value))
        return self._attend(query, key, value).flatten(0, 1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All shapes are [batch, seq, heads, head_dim]."""
        model = self._module.architecture
        layer_index = self._module.layer_index
        mask = self._inputs.get_attention_mask(model.sliding_windows[layer_index], model.is_causal)
        options = AttentionOptions(mask, model.attention_scales[layer_index], None)
        return self._module.parallel_hooks.compute_attention(query, key, value, options, self._inputs)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return self._module.parallel_hooks.gather_tokens(cast_to_weight_dtype(x, self._module))

    def reduce_tokens(self, x: Tensor) -> Tensor:
        hooks = self._module.parallel_hooks
        return hooks.reduce_tokens(x if self._module.is_sharded else x / hooks.replica_count)
