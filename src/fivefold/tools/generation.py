"""`fivefold generate`: sampling from a checkpoint, in one process, with a key-value cache."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fivefold.backends import state_io
from fivefold.checkpoint import Checkpoint, open_checkpoint
from fivefold.checkpoint.formats.peft import adapters
from fivefold.data import load_tokenizer, load_tokenizer_from_files
from fivefold.data.chat_samples import ChatRenderer
from fivefold.data.generation_config import GENERATION_CONFIG, read_stop_tokens
from fivefold.kernels.blocked_attention import AttentionOptions
from fivefold.kernels.compilation import enable_compilation
from fivefold.kernels.matmul import matmul
from fivefold.models.common.heads import TokenHead
from fivefold.models.common.inputs import Batch, ModelInputs
from fivefold.models.common.stacked_weight import collect_weights
from fivefold.models.families import parse_architecture
from fivefold.models.model_source import resolve_pretrained_directory, untie_if_distinct
from fivefold.models.transformer import Transformer
from fivefold.training import hardware
from fivefold.utils.errors import UserError


def generate(
    path: str, prompt: str, max_tokens: int, temperature: float, top_p: float, seed: int, chat: bool = False
) -> str:
    """Return `prompt` and its continuation or, with `chat`, only the assistant's reply."""
    if max_tokens < 0 or not temperature >= 0 or not 0 < top_p <= 1:
        raise UserError("max_tokens and temperature must not be negative, and top_p must be above 0 and at most 1")
    if _is_hub_name(path):
        checkpoint = adapters.merge_adapters(open_checkpoint(str(resolve_pretrained_directory(path))))
        tokenizer = load_tokenizer(path)
    else:
        checkpoint = adapters.merge_adapters(open_checkpoint(path))
        tokenizer = load_tokenizer_from_files(checkpoint.read_assets(), f"the tokenizer in {path}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = load_model(checkpoint, device)
    prompt_ids = tokenizer.encode(prompt)
    if not prompt_ids and tokenizer.eos_id is not None:
        prompt_ids = [tokenizer.eos_id]
    stop_ids = read_stop_tokens(checkpoint.read_assets().get(GENERATION_CONFIG))
    if chat:
        dialect = ChatRenderer(tokenizer).get_dialect({})
        text_prompt = dialect.render([{"role": "user", "content": prompt}], {}, adds_prompt=True)
        text_prompt = dialect.template.remove_generation_tags(text_prompt)
        prompt_ids = tokenizer.encode_with_offsets([text_prompt], parses_special_tokens=True)[0][:, 0].tolist()
        stop_ids += tokenizer.find_added_token_ids([dialect.get_turn_end(False, None).text])
    requested_length = len(prompt_ids) + max_tokens
    max_length = model.architecture.num_learned_positions or requested_length
    if not prompt_ids or len(prompt_ids) > max_length:
        raise UserError(f"the prompt has {len(prompt_ids)} tokens, and the model takes 1 to {max_length}")

    decoder = IncrementalDecoder(model, device)
    generator = torch.Generator().manual_seed(seed)
    token_ids = list(prompt_ids)
    while len(token_ids) < min(max_length, requested_length):
        logits = decoder.compute_next_logits(token_ids[decoder.length :])
        token_id = _sample_token(logits[: tokenizer.vocab_size], temperature, top_p, generator)
        if token_id == tokenizer.eos_id or token_id in stop_ids:
            break
        token_ids.append(token_id)
    return tokenizer.decode(token_ids[len(prompt_ids) :]).strip() if chat else tokenizer.decode(token_ids)


def _is_hub_name(path: str) -> bool:
    if "://" in path or path.count("/") > 1:
        return False
    return not Path(path).expanduser().exists() and not Path(path.split("/")[0]).exists()


def load_model(checkpoint: Checkpoint, device: torch.device) -> Transformer:
    if checkpoint.metadata.model_config is None:
        raise UserError(
            f"{checkpoint.path} has no config.json. Create a directory with one: ckpt convert --to hf --model NAME"
        )
    model = Transformer(untie_if_distinct(parse_architecture(checkpoint.metadata.model_config), checkpoint))
    if not model.architecture.is_causal:
        raise UserError(f"{checkpoint.path} holds an encoder, which cannot continue a text")
    checkpoint_weights = state_io.open_checkpoint_weights(model, checkpoint)
    precision = "fp32" if device.type == "cpu" else hardware.choose_precision("auto", device)
    dtype = hardware.DTYPES_BY_PRECISION[precision]
    for weight in collect_weights(model):
        values = np.concatenate(
            [checkpoint_weights.read_tensor("param", spec) for spec in weight.specs], dtype=np.float32
        )
        weight.value = nn.Parameter(
            torch.from_numpy(values).reshape(weight.shape).to(device, dtype), requires_grad=False
        )
    return model


class IncrementalDecoder:
    """Decodes one sequence incrementally, with an attention hook on the model that caches keys and values."""

    def __init__(self, model: Transformer, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.length = 0
        self._kv_cache: list[Tensor] = []  # a queue with one entry per layer: [2, 1, kv_heads, length, head_dim]
        model.parallel_hooks.compute_attention = self._compute_attention
        self._token_ids: list[int] = []
        self._uses_cache = all(
            block.is_tokenwise for blocks in model.architecture.layer_blocks for block in blocks.get_blocks().values()
        )

    @torch.no_grad()
    @enable_compilation(False)
    def compute_next_logits(self, new_ids: list[int]) -> Tensor:
        """Append `new_ids` to the sequence and return the logits of the next token."""
        self._token_ids += new_ids
        if not self._uses_cache:  # a custom block reads earlier tokens, so the whole prefix is recomputed
            new_ids = self._token_ids
            self.length = 0
            self._kv_cache.clear()
        positions = np.arange(self.length, self.length + len(new_ids))[None]
        batch = Batch(np.array([new_ids]), positions, positions, 0 * positions, positions)
        inputs = ModelInputs(batch, self.device)
        hidden_states = None
        for unit in self.model.units:
            hidden_states = unit(hidden_states, inputs)
        self.length += len(new_ids)
        assert hidden_states is not None and isinstance(self.model.head, TokenHead)
        return matmul(hidden_states[-1:], self.model.head.weight.value.T)[0].float().cpu()

    def _compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, inputs: ModelInputs
    ) -> Tensor:
        kv = torch.stack([k, v]).transpose(2, 3)
        if self.length:
            kv = torch.cat([self._kv_cache.pop(0), kv], 3)
        self._kv_cache.append(kv)
        distance = inputs.positions[:, None] - torch.arange(kv.shape[3], device=self.device)
        attention_mask = (distance >= 0) & (distance < (options.mask.window or kv.shape[3]))
        return F.scaled_dot_product_attention(
            q.transpose(1, 2), kv[0], kv[1], attention_mask, scale=options.scale, enable_gqa=True
        ).transpose(1, 2)


def _sample_token(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    probabilities, token_ids = ((logits - logits.max()) / temperature).softmax(0).sort(descending=True)
    nucleus = probabilities[probabilities.cumsum(0) - probabilities < top_p]
    return int(token_ids[torch.multinomial(nucleus, 1, generator=generator)])
