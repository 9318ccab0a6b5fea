"""Every key of a run file, with its type, default and meaning."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from fivefold.config.lora_config import LoraConfig
from fivefold.config.monitor_config import MonitorConfig
from fivefold.config.optimizer_config import OptimizerConfig, ScheduleConfig
from fivefold.config.registries import TaskName
from fivefold.config.section import ConfigSection, PathOrUrl, coerce_to_list, register_section_keys


class ModelConfig(ConfigSection):
    source: PathOrUrl
    """A hub name, or a directory with config.json."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` uses only the architecture. With `pretrained`, a missing weight is an error."""
    overrides: dict[str, Any] = {}
    """Keys of config.json to replace."""
    freeze: Annotated[list[str], BeforeValidator(coerce_to_list)] = []
    """Glob patterns of Hugging Face parameter names to freeze. A pattern that matches nothing is an error."""
    qk_norm: bool = False
    """Normalise each head's queries and keys, which bounds attention logits. The model becomes the matching Qwen3."""
    lora: LoraConfig | None = None
    """Train low-rank adapters instead of the base weights."""


class DataSource(ConfigSection):
    path: PathOrUrl
    """A file, glob, directory or fsspec URL."""
    weight: Annotated[float, Field(gt=0)] = 1.0
    """This source's share of the sequences, relative to the others."""


def _coerce_to_sources(value: Any) -> Any:
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in coerce_to_list(value)]


Sources = Annotated[list[DataSource], BeforeValidator(_coerce_to_sources)]


class DataConfig(ConfigSection):
    train: Sources = []
    """A path, glob, directory or fsspec URL. A list of them, or of `{path, weight}`, is a mixture."""
    validation: Sources = []
    """Like `train`. Every row counts once; weights are not used."""
    tokenizer: PathOrUrl | None = None
    """A hub name, a directory, or `bytes`, which needs no download. Default: `model.source`."""
    seq_len: Annotated[int, Field(ge=2, le=2**22)] = 1024
    """Tokens per sequence."""
    packing: bool = True
    """Concatenate documents into full sequences. With `false`, each row is one sequence."""
    shuffle: bool = True
    """Shuffle the sequences in each epoch."""
    truncate: bool = False
    """With `packing: false`, truncate rows longer than `seq_len` instead of rejecting them."""
    text_column: str | None = None
    """The column that holds the text, if it is not called `text`."""
    chat_template: PathOrUrl | None = None
    """A Jinja file, or a directory or hub name whose tokenizer has a chat template. Default: the tokenizer's own."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """`masked_lm`: the fraction of tokens to predict, in rows that have no `labels`."""
    whole_word: bool = False
    """`masked_lm`: mask all of a word's tokens together."""
    overlap: NonNegativeInt | None = None
    """`question_answering`: tokens shared by adjacent windows. Default: a third of `seq_len`, at most 128."""
    max_answer_tokens: PositiveInt = 30
    """`question_answering`: the maximum length of a predicted answer."""
    cache_dir: PathOrUrl | None = None
    """The directory for tokenized data. Default: `fivefold` in the user's cache directory."""


class BatchConfig(ConfigSection):
    global_size: Annotated[int, Field(gt=0, le=2**24)] = 32
    """Sequences per step, summed over all ranks."""
    global_tokens: PositiveInt | None = None
    """Tokens per step, as an alternative to `global_size`. It must be a multiple of `data.seq_len`."""
    micro_size: PositiveInt | Literal["auto"] = "auto"
    """Sequences per forward pass on one rank. `auto` picks a size that fits in memory."""


class ParallelConfig(ConfigSection):
    auto: bool = False
    """The planner chooses every key below that is at its default. `parallel: auto` is short for this."""
    dp: PositiveInt | Literal["auto"] = 1
    """Data-parallel ranks. `auto` uses all ranks that the other axes leave."""
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    """The ZeRO stage: 1 shards the optimizer state, 2 also the gradients, 3 also the weights."""
    tp: PositiveInt = 1
    """Tensor-parallel ranks."""
    pp: PositiveInt = 1
    """Pipeline ranks."""
    cp: PositiveInt = 1
    """Context-parallel ranks."""
    ep: PositiveInt = 1
    """Expert-parallel ranks, taken from the dp x cp ranks."""
    shard_size: PositiveInt | None = None
    """Hybrid sharding: ZeRO shards within groups of this size, and replicates across groups. Default: dp x cp."""
    sequence_parallel: bool = True
    """Under `tp`, split the tokens between the ranks outside attention and the MLP."""
    schedule: Literal["1f1b", "afab", "interleaved", "zero_bubble", "dualpipev"] = "1f1b"
    """The pipeline schedule. `afab` is all-forward-all-backward."""
    stages_per_rank: Annotated[int, Field(ge=2)] = 2
    """Pipeline stages on each rank under `interleaved`."""
    context: Literal["ring", "ulysses"] = "ring"
    """`ring` passes keys and values between ranks. `ulysses` reshards from tokens to heads by all-to-all."""
    offload: Literal["none", "optimizer", "parameters"] = "none"
    """Keep the optimizer state in host memory. `parameters` keeps the weights there too, and needs `zero: 3`."""
    timeout_s: Annotated[float, Field(ge=1)] = 600
    """Seconds that a rank waits for another rank before it aborts the job."""


def expand_auto_parallel(parallel: Any) -> Any:
    return {"auto": True} if parallel == "auto" else parallel


class CheckpointConfig(ConfigSection):
    every: NonNegativeInt = 100
    """Steps between saves. The last step is always saved; 0 saves only that."""
    keep: PositiveInt = 3
    """The number of most recent checkpoints to keep."""
    init_from: PathOrUrl | None = None
    """A checkpoint, in any format, from which to load the initial weights, moments and step."""


class EvalConfig(ConfigSection):
    every: NonNegativeInt = 100
    """Steps between evaluations on `data.validation`. The last step is always evaluated; 0 evaluates only that."""
    max_sequences: PositiveInt | None = None
    """The maximum number of sequences per evaluation during training. `fivefold eval` always uses all."""


class RunConfig(ConfigSection):
    task: TaskName = "causal_lm"
    """`causal_lm` or `sft` for a decoder, `masked_lm` or `question_answering` for an encoder, or a
    [registered task](extending.md#tasks)."""
    model: ModelConfig
    data: DataConfig = Field(default_factory=DataConfig)
    batch: BatchConfig = Field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = Field(default_factory=ScheduleConfig)
    z_loss: NonNegativeFloat = 0.0
    """The coefficient of (log Z)^2, added to each token's loss to keep log Z near zero. 1e-4 is typical."""
    steps: PositiveInt = 1000
    """The number of optimizer steps. The data repeats in epochs as needed."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Determines the initial weights, the data order and dropout."""
    device: Literal["auto", "cpu", "cuda", "xla"] = "auto"
    """`auto` is `cuda` if a GPU is available, else `cpu`. `xla` needs `fivefold[xla]`."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8", "int8"] = "auto"
    """`auto` is bf16 where the hardware has it, else fp32. See also [8 bits](eight-bit.md)."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the fused kernels. `auto` compiles unless the model is too small to benefit."""
    cuda_graphs: bool = True
    """On a GPU, replay the forward and backward passes as [CUDA graphs](gpu.md#cuda-graphs) where memory allows."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Recompute in the backward pass the outputs of norms and activations (`selective`), or entire layers (`full`)."""
    offload_activations: bool = False
    """Keep each layer's input in pinned host memory until the backward pass. It needs `recompute: full`."""
    deterministic: bool = False
    """On CUDA, use only bitwise deterministic kernels. CPU runs are always deterministic."""
    parallel: Annotated[ParallelConfig, BeforeValidator(expand_auto_parallel)] = Field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    output: PathOrUrl | None = None
    """The output directory: a path or an fsspec URL."""

    @model_validator(mode="after")
    def _check_activation_offload(self) -> "RunConfig":
        if self.offload_activations and self.recompute != "full":
            raise ValueError(f"offload_activations needs recompute: full, but recompute is {self.recompute}")
        return self

    @model_validator(mode="after")
    def _resolve_global_size(self) -> "RunConfig":
        batch = self.batch
        seq_len = self.data.seq_len
        if batch.global_tokens is None:
            return self
        if "global_size" in batch.model_fields_set:
            raise ValueError("set batch.global_size or batch.global_tokens, not both")
        global_size, remainder = divmod(batch.global_tokens, seq_len)
        if remainder or global_size > 2**24:
            nearest_valid = min(2**24, max(1, round(batch.global_tokens / seq_len))) * seq_len
            raise ValueError(
                f"batch.global_tokens must be 1 to 2^24 times data.seq_len ({seq_len}), such as {nearest_valid}"
            )
        object.__setattr__(self, "batch", BatchConfig(global_size=global_size, micro_size=batch.micro_size))
        return self


register_section_keys(RunConfig)
