"""A model family with a new block: Llama, with a gated causal convolution in place of every second attention block.

python examples/custom_model_family.py OUTPUT_DIRECTORY [KEY=VALUE ...]    # such as parallel.tp=2
fivefold --plugin examples/custom_model_family.py generate OUTPUT_DIRECTORY/run --prompt "import"
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import fivefold
from fivefold import BlockCost, LayerBlocks, LinearDeclaration, ParameterDeclaration


@dataclass(frozen=True)
class GatedConvolution(fivefold.Block):
    """out_proj(silu(gate_proj(x)) * depthwise_causal_convolution(in_proj(x))). Channels are sharded over tp."""

    hidden_size: int
    channel_count: int
    kernel_size: int

    def declare_parameters(self):
        kernel_shape = (self.channel_count, self.kernel_size)
        return [
            LinearDeclaration("conv.in_proj", self.hidden_size, self.channel_count, tp_split="rows"),
            LinearDeclaration("conv.gate_proj", self.hidden_size, self.channel_count, tp_split="rows"),
            ParameterDeclaration("conv.kernel", kernel_shape, init_std=self.kernel_size**-0.5, tp_split="rows"),
            LinearDeclaration("conv.out_proj", self.channel_count, self.hidden_size, tp_split="columns", has_bias=True),
        ]

    def estimate_cost(self, seq_len):
        return BlockCost(
            forward_flops=2 * self.channel_count * self.kernel_size,
            saved_element_count=self.channel_count * (self.kernel_size + 3),
        )

    def forward(self, x, context):
        kernel = context.get_parameter("conv.kernel")  # [local channels, kernel_size]
        channels = context.apply_linear("conv.in_proj", x)  # [tokens, local channels]
        convolved = channels * kernel[:, 0]
        for shift in range(1, self.kernel_size):
            # Sequences are packed, so a token must not read past the start of its document.
            is_same_document = context.positions[:, None] >= shift
            shifted = torch.cat([channels[-shift:], channels[:-shift]])
            convolved = convolved + torch.where(is_same_document, shifted, 0.0) * kernel[:, shift]
        gate = torch.nn.functional.silu(context.apply_linear("conv.gate_proj", x))
        return context.apply_linear("conv.out_proj", gate * convolved)


LLAMA = fivefold.get_model_family("llama")


def build_architecture(reader, config):
    architecture = LLAMA.build_architecture(reader, config)
    block = GatedConvolution(
        architecture.hidden_size, reader.get_size("conv_channels"), reader.get_size("conv_kernel_size")
    )
    layer_blocks = [
        LayerBlocks(attention=block) if layer_index % 2 == 0 else LayerBlocks()
        for layer_index in range(architecture.num_layers)
    ]
    return replace(architecture, layer_blocks=tuple(layer_blocks))


DEFAULTS = LLAMA.defaults | {"conv_channels": 4096, "conv_kernel_size": 3}
fivefold.register_model_family("conv_llama", fivefold.ModelFamily(DEFAULTS, build_architecture))


def main(output_directory, *overrides):
    model_directory = Path(output_directory, "model")
    model_directory.mkdir(parents=True, exist_ok=True)
    model_config = {
        "model_type": "conv_llama",
        "vocab_size": 257,
        "hidden_size": 64,
        "intermediate_size": 128,
        "conv_channels": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    (model_directory / "config.json").write_text(json.dumps(model_config))
    run_config = {
        "model": {"source": str(model_directory), "init": "random"},
        "data": {"train": str(Path(output_directory, "text.txt")), "tokenizer": "bytes", "seq_len": 64},
        "batch": {"global_size": 8},
        "optimizer": {"lr": 3e-3},
        "steps": 50,
        "output": str(Path(output_directory, "run")),
    }
    Path(run_config["data"]["train"]).write_text(Path(__file__).read_text())
    fivefold.train(fivefold.load_config(run_config, overrides))


if __name__ == "__main__":
    main(*sys.argv[1:])
