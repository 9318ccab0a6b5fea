"""`fivefold.TransformerLayer`: the trainer's layer as an ordinary PyTorch module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fivefold.fusion import parameter_binding
from fivefold.fusion.unpadding import TokenUnpadder
from fivefold.models.common.architecture import ModuleNames
from fivefold.models.common.inputs import RecomputePolicy
from fivefold.models.common.parallel_hooks import ParallelHooks
from fivefold.models.common.stacked_weight import StackedWeight
from fivefold.models.families import parse_architecture
from fivefold.models.transformer import TransformerBlock
from fivefold.utils.errors import UserError

_MODULE_NAMES = ModuleNames(
    layer="", attention_norm="attention_norm", mlp_norm="mlp_norm", qkv=("qkv",), out="out", up=("up",), down="down"
)
_DEEPSPEED_PREFIXES = {"qkv": "attn_qkv", "out": "attn_o", "up": "inter_", "down": "output_"}


class TransformerLayer(nn.Module):
    """Self-attention and an MLP, each with a residual connection and a LayerNorm.

    `depth` is the model's number of layers: the init_std of the two projections that write to the residual stream is
    divided by sqrt(2 x depth). Three options trade a little time for memory: `invert_norm` computes each norm's
    backward pass from its output, `recompute_activation` saves only the activation's input, and `recompute_attention`
    saves no attention weights.
    """

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        intermediate_size: int | None = None,
        *,
        pre_norm: bool = False,
        causal: bool = False,
        attention_dropout: float = 0.1,
        hidden_dropout: float = 0.1,
        activation: str = "gelu",
        eps: float = 1e-12,
        init_std: float = 0.02,
        depth: int | None = None,
        invert_norm: bool = False,
        recompute_activation: bool = False,
        recompute_attention: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if depth is not None and depth < 1:
            raise UserError(f"depth is the model's number of layers, and cannot be {depth}")
        config = {
            "model_type": "bert",
            "num_hidden_layers": 1,
            "hidden_size": hidden_size,
            "num_attention_heads": heads,
            "intermediate_size": 4 * hidden_size if intermediate_size is None else intermediate_size,
            "attention_probs_dropout_prob": attention_dropout,
            "hidden_dropout_prob": hidden_dropout,
            "hidden_act": activation,
            "layer_norm_eps": eps,
        }
        self.architecture = replace(
            parse_architecture(config), module_names=_MODULE_NAMES, is_causal=causal, post_norm=not pre_norm
        )
        self.recompute_policy = RecomputePolicy(
            "output" if invert_norm else "both", recompute_activation, recompute_attention
        )
        self.init_std = init_std
        self.depth = depth
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size, **factory_kwargs)
        self.out = nn.Linear(hidden_size, hidden_size, **factory_kwargs)
        self.up = nn.Linear(hidden_size, self.architecture.intermediate_size, **factory_kwargs)
        self.down = nn.Linear(self.architecture.intermediate_size, hidden_size, **factory_kwargs)
        self.attention_norm = nn.LayerNorm(hidden_size, eps, **factory_kwargs)
        self.mlp_norm = nn.LayerNorm(hidden_size, eps, **factory_kwargs)
        # The tuple prevents its registration as a submodule.
        self._fused_layer = (TransformerBlock(self.architecture, 0, ParallelHooks()),)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in (self.qkv, self.out, self.up, self.down):
            std = self.init_std
            if self.depth and linear in (self.out, self.down):
                std = std / (2 * self.depth) ** 0.5
            nn.init.normal_(linear.weight, std=std)
            nn.init.zeros_(linear.bias)
        self.attention_norm.reset_parameters()
        self.mlp_norm.reset_parameters()

    @torch.compiler.disable
    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Map [batch, seq, hidden_size] to the same shape. The output is 0 where `attention_mask` [batch, seq] is 0."""
        if x.ndim != 3 or x.shape[2] != self.architecture.hidden_size:
            raise UserError(f"the input must be [batch, seq, {self.architecture.hidden_size}], not {list(x.shape)}")
        dtype = parameter_binding.get_compute_dtype(self.qkv.weight)
        if dtype == torch.float64:
            raise UserError("TransformerLayer computes in fp32, bf16 or fp16, not in fp64")
        if not x.numel():
            return x
        unpadder = TokenUnpadder(_get_token_mask(attention_mask, x.shape[:2]))
        inputs = unpadder.build_inputs(self.architecture, x.device, self.training, self.recompute_policy)
        y = parameter_binding.call_with_parameters(
            self._fused_layer[0], self._get_source_parameters, dtype, unpadder.unpad_tensor(x).float(), inputs
        )
        return unpadder.pad_tensor(y.to(x.dtype))

    def _get_source_parameters(self, weight: StackedWeight) -> list[Tensor]:
        module_name, parameter_name = weight.specs[0].name.split(".")[1:]
        return [getattr(getattr(self, module_name), parameter_name)]

    def load_weights(self, source: nn.Module | Mapping[str, Tensor]) -> Self:
        """Copy the weights of a transformers BERT layer or a DeepSpeedTransformerLayer, or of its state dict."""
        source_state = source.state_dict() if isinstance(source, nn.Module) else source
        source_keys_by_name = self._map_deepspeed_keys() if "attn_qkvw" in source_state else self._map_bert_keys()
        state = {}
        for name, source_keys in source_keys_by_name.items():
            if missing_keys := [key for key in source_keys if key not in source_state]:
                norm_placement = "post-norm" if self.architecture.post_norm else "pre-norm"
                raise UserError(
                    f"the source has no {missing_keys[0]}: "
                    f"it is neither DeepSpeed's layer nor a {norm_placement} BERT's"
                )
            tensor = torch.cat([source_state[key] for key in source_keys])
            expected_shape = self.get_parameter(name).shape
            if tensor.shape != expected_shape:
                raise UserError(
                    f"{' + '.join(source_keys)} has shape {list(tensor.shape)}; {name} needs {list(expected_shape)}"
                )
            state[name] = tensor
        self.load_state_dict(state)
        return self

    def _map_deepspeed_keys(self) -> dict[str, list[str]]:
        """Map each parameter name to its key in a DeepSpeedTransformerLayer's state dict."""
        if self.architecture.activation != "gelu_tanh":
            raise UserError("DeepSpeed's layer uses the tanh form of GELU: pass activation='gelu_new'")
        # DeepSpeed's attn_n is the norm between attention and the MLP, and norm_ is the layer's other norm.
        if self.architecture.post_norm:
            norm_prefixes = {"attention_norm": "attn_n", "mlp_norm": "norm_"}
        else:
            norm_prefixes = {"attention_norm": "norm_", "mlp_norm": "attn_n"}
        keys = {}
        for module_name, prefix in (_DEEPSPEED_PREFIXES | norm_prefixes).items():
            keys[f"{module_name}.weight"] = [f"{prefix}w"]
            keys[f"{module_name}.bias"] = [f"{prefix}b"]
        return keys

    def _map_bert_keys(self) -> dict[str, list[str]]:
        """Map each parameter name to the keys of a transformers BERT layer that are concatenated into it."""
        model_type = "bert" if self.architecture.post_norm else "megatron-bert"
        bert_names = parse_architecture({"model_type": model_type}).module_names
        keys = {}
        for module_name, _ in self.named_children():
            prefixes = np.atleast_1d(getattr(bert_names, module_name))
            for suffix in ("weight", "bias"):
                keys[f"{module_name}.{suffix}"] = [f"{prefix}.{suffix}" for prefix in prefixes]
        return keys


def _get_token_mask(mask: Tensor | None, shape: torch.Size) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    if mask.shape != shape or not ((mask == 0) | (mask == 1)).all():
        raise UserError(
            f"attention_mask must be {list(shape)}, with 1 for a token and 0 for padding. "
            f"It is {list(mask.shape)}; for an additive [batch, 1, 1, seq] mask, pass mask[:, 0, 0] == 0"
        )
    return mask.bool().cpu().numpy()
