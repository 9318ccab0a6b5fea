"""Model families with custom blocks, and an fp64 implementation of the example's that shares no code with it."""

import runpy
from dataclasses import dataclass, replace
from pathlib import Path

import layout_comparison
import numpy as np
import tiny
import torch
import torch.nn.functional as F

import fivefold
from fivefold import LayerBlocks, LinearDeclaration, ParameterDeclaration
from fivefold.distributed.process_group import init_distributed_context
from fivefold.tools.verification import compute_reference_gradients

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "custom_model_family.py"
CONV_LLAMA = {"model_type": "conv_llama", "conv_channels": 20, "rope_scaling": None, "pad_token_id": None}
PLAIN_LLAMA = {"model_type": "plain_llama"}
MIXED_LLAMA = {"model_type": "mixed_llama"}
LLAMA = fivefold.get_model_family("llama")
HIDDEN_SIZE = tiny.SHAPE["hidden_size"]
HEAD_DIM = tiny.SHAPE["head_dim"]


@dataclass(frozen=True)
class PlainNorm(fivefold.Block):
    name: str
    is_tokenwise = True

    def declare_parameters(self):
        return [ParameterDeclaration(f"{self.name}.weight", (HIDDEN_SIZE,), init_mean=1.0)]

    def forward(self, x, context):
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * context.get_parameter(f"{self.name}.weight")


@dataclass(frozen=True)
class PlainAttention(fivefold.Block):
    is_tokenwise = True

    def declare_parameters(self):
        return [
            LinearDeclaration("self_attn.q_proj", HIDDEN_SIZE, 4 * HEAD_DIM, "rows", tp_granularity=HEAD_DIM),
            LinearDeclaration("self_attn.k_proj", HIDDEN_SIZE, 2 * HEAD_DIM, "kv_heads"),
            LinearDeclaration("self_attn.v_proj", HIDDEN_SIZE, 2 * HEAD_DIM, "kv_heads"),
            LinearDeclaration("self_attn.o_proj", 4 * HEAD_DIM, HIDDEN_SIZE, "columns"),
        ]

    def forward(self, x, context):
        query, key, value = (
            context.apply_linear(f"self_attn.{letter}_proj", x).unflatten(1, (-1, HEAD_DIM)) for letter in "qkv"
        )
        attended = context.compute_attention(context.apply_rotary(query), context.apply_rotary(key), value)
        return context.apply_linear("self_attn.o_proj", attended.flatten(1))


@dataclass(frozen=True)
class PlainMlp(fivefold.Block):
    """Uses no fused kernel, so every gradient comes from autograd."""

    is_sharded: bool
    is_tokenwise = True

    def declare_parameters(self):
        up_split, down_split = ("rows", "columns") if self.is_sharded else (None, None)
        return [
            ParameterDeclaration("mlp.gate_proj.weight", (40, HIDDEN_SIZE), init_std=0.1, tp_split=up_split),
            ParameterDeclaration("mlp.up_proj.weight", (40, HIDDEN_SIZE), init_std=0.1, tp_split=up_split),
            ParameterDeclaration("mlp.down_proj.weight", (HIDDEN_SIZE, 40), init_std=0.1, tp_split=down_split),
        ]

    def forward(self, x, context):
        gate, up, down = (context.get_parameter(f"mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@dataclass(frozen=True)
class PlainLayer(fivefold.Block):
    is_tokenwise = True
    branches = (
        (PlainNorm("input_layernorm"), PlainAttention()),
        (PlainNorm("post_attention_layernorm"), PlainMlp(is_sharded=True)),
    )

    def declare_parameters(self):
        return [parameter for branch in self.branches for block in branch for parameter in block.declare_parameters()]

    def forward(self, x, context):
        for norm, block in self.branches:
            x = x + context.reduce_tokens(block.forward(context.gather_tokens(norm.forward(x, context)), context))
        return x


def make_family(*layer_blocks):
    def build_architecture(reader, config):
        return replace(LLAMA.build_architecture(reader, config), layer_blocks=layer_blocks)

    return fivefold.ModelFamily(LLAMA.defaults, build_architecture)


def register_families():
    """plain_llama computes exactly Llama. mixed_llama adds output norms to built-in blocks."""
    runpy.run_path(str(EXAMPLE_PATH))
    plain_family = make_family(
        LayerBlocks(attention_norm=PlainNorm("input_layernorm"), attention=PlainAttention()),
        LayerBlocks(layer=PlainLayer()),
        LayerBlocks(mlp_norm=PlainNorm("post_attention_layernorm"), mlp=PlainMlp(is_sharded=False)),
    )
    fivefold.register_model_family("plain_llama", plain_family)
    output_norms = LayerBlocks(attention_output_norm=PlainNorm("norm_1"), mlp_output_norm=PlainNorm("norm_2"))
    fivefold.register_model_family("mixed_llama", make_family(output_norms, LayerBlocks(), output_norms))


def compute_conv_llama_logits(tensors, token_ids):
    """Return the logits for `token_ids`, which must be a single document."""

    def apply_linear(x, name):
        return F.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def normalize(x, name):
        return F.rms_norm(x, [HIDDEN_SIZE], tensors[f"{name}.weight"], 1e-6)

    def project_heads(x, name):
        return apply_linear(x, name).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)

    def rotate(x):
        frequencies = 500.0 ** (-torch.arange(0, HEAD_DIM, 2, dtype=torch.float64) / HEAD_DIM)
        rotated = torch.complex(*x.chunk(2, 2)) * torch.exp(1j * torch.arange(len(token_ids))[:, None] * frequencies)
        return torch.cat([rotated.real, rotated.imag], 2)

    x = tensors["model.embed_tokens.weight"][token_ids]
    for layer_index in range(3):
        prefix = f"model.layers.{layer_index}"
        normed = normalize(x, f"{prefix}.input_layernorm")
        if layer_index == 1:
            query, key, value = (project_heads(normed, f"{prefix}.self_attn.{letter}_proj") for letter in "qkv")
            attended = F.scaled_dot_product_attention(
                rotate(query), rotate(key), value, is_causal=True, enable_gqa=True
            )
            x = x + apply_linear(attended.transpose(0, 1).flatten(1), f"{prefix}.self_attn.o_proj")
        else:
            kernel = tensors[f"{prefix}.conv.kernel"].flip(1)[:, None]
            padded = F.pad(apply_linear(normed, f"{prefix}.conv.in_proj").T, (2, 0))
            convolved = F.conv1d(padded, kernel, groups=len(kernel)).T
            gate = F.silu(apply_linear(normed, f"{prefix}.conv.gate_proj"))
            x = x + apply_linear(gate * convolved, f"{prefix}.conv.out_proj")
        normed = normalize(x, f"{prefix}.post_attention_layernorm")
        gate = F.silu(apply_linear(normed, f"{prefix}.mlp.gate_proj"))
        x = x + apply_linear(gate * apply_linear(normed, f"{prefix}.mlp.up_proj"), f"{prefix}.mlp.down_proj")
    return apply_linear(normalize(x, "model.norm"), "model.embed_tokens")


def compute_conv_llama_gradients(job, model, tensors, read_rows, sequence_indices):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    rows = read_rows(np.array(sequence_indices))
    logits = []
    targets = []
    for row_index, length in enumerate(rows.lengths):
        document_starts = np.flatnonzero(rows.positions[row_index, 1:length] == 0) + 1
        for token_ids in np.split(rows.input_ids[row_index, :length], document_starts):
            logits.append(compute_conv_llama_logits(leaves, torch.tensor(token_ids)))
        targets.append(torch.tensor(rows.targets[row_index, :length]))
    loss = F.cross_entropy(torch.cat(logits), torch.cat(targets))
    return loss.item(), dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def compute_builtin_llama_gradients(job, model, *arguments):
    builtin_job = replace(job, architecture=replace(job.architecture, layer_blocks=()))
    return compute_reference_gradients(builtin_job, type(model)(builtin_job.architecture), *arguments)


def compare_cases(cases, rank_info):
    """Return the errors of each case against the most independent reference that its family has."""
    references = {"conv_llama": compute_conv_llama_gradients, "plain_llama": compute_builtin_llama_gradients}
    errors = {}
    with init_distributed_context(rank_info, rank_info.world_size, "cpu", 120) as context:
        for name, case in cases.items():
            model_type = None if case[0].architecture.lora else case[0].architecture.hf_config["model_type"]
            layout_comparison.compute_reference_gradients = references.get(model_type, compute_reference_gradients)
            errors[name] = layout_comparison.compare(context, *case)
    return errors
