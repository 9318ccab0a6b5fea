"""Hugging Face model directories, as `save_pretrained` writes them and `from_pretrained` loads them."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fivefold.checkpoint import source_layout, tensor_ops
from fivefold.checkpoint.checkpoint_format import MODEL_KEY_PREFIXES, CheckpointFormat, WriteRequest
from fivefold.checkpoint.formats.safetensors_format import (
    ExportedTensor,
    StoredTensor,
    read_safetensors_header,
    write_safetensors_file,
)
from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, ProgressCallback, Region, TensorInfo
from fivefold.utils.errors import UserError
from fivefold.utils.hub import NAMED_TEMPLATE_DIRECTORY, download_repository, get_template_asset_name, get_template_name

if TYPE_CHECKING:
    from fivefold.checkpoint.formats.torch_reader import FileTensor

CONFIG_FILE = "config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order transformers prefers them."""
NON_TOKENIZER_ASSETS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
ASSET_FILES = (
    *NON_TOKENIZER_ASSETS,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_ASSET_PATTERNS = (*ASSET_FILES, f"{NAMED_TEMPLATE_DIRECTORY}/*.jinja")
MAX_SHARD_BYTES = 5_000_000_000
CONFIG_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "num_local_experts": "num_experts",
}
"""A model family's key in config.json -> the common key that transformers also accepts."""

_TIED_NAMES = {
    "lm_head.weight": ("model.embed_tokens.weight", "transformer.wte.weight"),
    "cls.predictions.decoder.weight": ("bert.embeddings.word_embeddings.weight",),
    "cls.predictions.decoder.bias": ("cls.predictions.bias",),
    "lm_head.decoder.weight": ("roberta.embeddings.word_embeddings.weight",),
    "lm_head.decoder.bias": ("lm_head.bias",),
    "vocab_projector.weight": ("distilbert.embeddings.word_embeddings.weight",),
}
"""Names that are omitted from a file under `tie_word_embeddings` -> the names they may be tied to."""
_TIED_BY_DEFAULT = ("gpt2", "bert", "megatron-bert", "roberta", "xlm-roberta", "distilbert")
_HEAD_BIASES = {
    "cls.predictions.decoder": "cls.predictions.bias",
    "lm_head.decoder": "lm_head.bias",
    "vocab_projector": "vocab_projector.bias",
}
"""Head -> its bias. An encoder for another task has the embedding but no head, so the bias shows if a head exists."""


class _PickledTensor(NamedTuple):
    """A tensor in a pytorch_model.bin."""

    tensor: "FileTensor"

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.tensor.shape, self.tensor.dtype)

    def read(self, region: Region | None) -> np.ndarray:
        shape = self.tensor.shape
        region = tensor_ops.resolve_region(region, shape)
        rows = np.empty((*tensor_ops.get_region_shape(region[:1]), *shape[1:]), self.tensor.dtype)
        start = region[0].start * math.prod(shape[1:]) if region else 0
        self.tensor.read_into(rows.reshape(-1), start)
        return rows[(slice(None), *region[1:])] if region else rows


def read_assets(directory: StoragePath) -> dict[str, bytes]:
    assets = {name: (directory / name).read_bytes() for name in directory.list_names() if name in ASSET_FILES}
    templates = directory / NAMED_TEMPLATE_DIRECTORY
    for name in templates.list_names():
        if name.endswith(".jinja"):
            assets[get_template_asset_name(name.removesuffix(".jinja"))] = (templates / name).read_bytes()
    return assets


def write_assets(directory: StoragePath, assets: dict[str, bytes]) -> None:
    for name, data in assets.items():
        template_name = get_template_name(name)
        if template_name in (None, "default"):
            directory.get_child(name).write_bytes(data)
        else:
            (directory / NAMED_TEMPLATE_DIRECTORY).mkdir()
            (directory / NAMED_TEMPLATE_DIRECTORY).get_child(f"{template_name}.jinja").write_bytes(data)


def read_config_and_assets(model: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the config and the assets of `model`, a model directory or a hub name."""
    directory = StoragePath.from_url(model)
    if directory.is_local and not directory.exists():
        directory = StoragePath.from_url(resolve_model_directory(model, [CONFIG_FILE, *_ASSET_PATTERNS], "--model"))
    return (directory / CONFIG_FILE).read_json(), read_assets(directory)


def resolve_model_directory(source: str, patterns: list[str], error_label: str) -> Path:
    """Returns `source` if it is a local directory, or else downloads the hub files that match `patterns`.

    `error_label` names `source` in error messages.
    """
    local_path = Path(source).expanduser()
    if local_path.is_dir():
        return local_path
    if local_path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise UserError(f"{error_label} '{source}' is not a directory")
    return download_repository(source, patterns, error_label, progress=len(patterns) > 1)


def resolve_weights_directory(source: str, error_label: str) -> Path | None:
    """Like `resolve_model_directory`, including the weight files. Returns None if the model has none."""
    for pattern in ("model*.safetensors*", "pytorch_model*.bin*"):
        directory = resolve_model_directory(source, [CONFIG_FILE, *_ASSET_PATTERNS, pattern], error_label)
        if any(directory.glob(pattern)):
            return directory
    return None


def find_stored_name(checkpoint: Checkpoint, name: str, aliases: Mapping[str, str] | None = None) -> str | None:
    """Returns the name under which `checkpoint` stores the parameter `name`, or None.

    A base model is saved without its prefix, a tied weight under either name, and an old BERT with `gamma` and `beta`.
    `aliases` are the caller's tied weights. If it is None, the names of tied weights are not tried.
    """
    candidates = [name, re.sub(r"^(model|transformer|(distil)?bert|roberta)\.", "", name)]
    if aliases is not None:
        candidates.append(checkpoint.metadata.aliases.get(name, name))
        candidates += [alias for alias in aliases if aliases[alias] == name]
    candidates += [
        candidate.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for candidate in candidates
    ]
    return next((candidate for candidate in candidates if f"param/{candidate}" in checkpoint.tensors), None)


def ties_word_embeddings(config: Mapping[str, Any]) -> bool:
    return bool(config.get("tie_word_embeddings", config.get("model_type") in _TIED_BY_DEFAULT))


def untie_config(config: dict[str, Any]) -> dict[str, Any]:
    untied_config: dict[str, Any] = config | {"tie_word_embeddings": False}
    if isinstance(config.get("text_config"), dict):
        untied_config["text_config"] = untie_config(config["text_config"])
    return untied_config


def are_tensors_equal(checkpoint: Checkpoint, name: str, other_name: str) -> bool:
    """Compares two stored parameters by value, one chunk at a time."""
    keys = f"param/{name}", f"param/{other_name}"
    info, other_info = (checkpoint.tensors[key] for key in keys)
    if info.shape != other_info.shape:
        return False
    for region in tensor_ops.iterate_chunk_regions(info):
        values, other_values = (checkpoint.read(key, region).astype(np.float32, copy=False) for key in keys)
        if not np.array_equal(values, other_values):
            return False
    return True


def find_distinct_alias(checkpoint: Checkpoint, aliases: Mapping[str, str]) -> str | None:
    """Returns the first of a model's `aliases` that the checkpoint stores with other values than its tied weight."""
    for alias, name in aliases.items():
        stored_alias = find_stored_name(checkpoint, alias)
        stored_weight = find_stored_name(checkpoint, name)
        if stored_alias and stored_weight and not are_tensors_equal(checkpoint, stored_alias, stored_weight):
            return alias
    return None


def find_tied_copies(checkpoint: Checkpoint, skipped_names: Collection[str]) -> dict[str, str]:
    """Maps each stored output head that is an exact copy of the embedding to the embedding's stored name."""
    copies = {}
    for head, candidates in _TIED_NAMES.items():
        if head in skipped_names or f"param/{head}" not in checkpoint.tensors:
            continue
        for candidate in candidates:
            name = find_stored_name(checkpoint, candidate)
            if name and are_tensors_equal(checkpoint, head, name):
                copies[head] = name
    return copies


def _open_weights(file: StoragePath, aliases: dict[str, str]) -> Mapping[str, StoredTensor | _PickledTensor]:
    """Returns the tensors of `file`. Additional names of a shared tensor are added to `aliases` instead."""
    if file.name.endswith(".safetensors"):
        return read_safetensors_header(file)[0]
    from fivefold.checkpoint.formats.torch_reader import TorchFile

    archive = TorchFile(file)
    tensors = {}
    names_by_view: dict[tuple[Any, ...], str] = {}
    with archive.wrap_parse_errors():
        for name, tensor in archive.unpickle().items():
            stored_name = names_by_view.setdefault((tensor.record, tensor.offset, tensor.shape, tensor.strides), name)
            if stored_name == name:
                tensors[name] = _PickledTensor(tensor)
            else:
                aliases[name] = stored_name
    return tensors


class HFCheckpoint(Checkpoint):
    """The format does not distinguish buffers from parameters, so every key is `param/NAME`."""

    format = "hf"

    def __init__(self, directory: StoragePath) -> None:
        self.path = str(directory)
        self.notes = []
        self._directory = directory
        names = directory.list_names()
        entry_file = directory / next(name for name in WEIGHT_FILES if name in names)
        config = (directory / CONFIG_FILE).read_json() if CONFIG_FILE in names else None
        self.metadata = CheckpointMetadata(model_config=config)
        aliases = self.metadata.aliases
        stored_tensors = (
            self._open_shards(entry_file) if entry_file.name.endswith(".json") else _open_weights(entry_file, aliases)
        )
        self._stored_tensors = {f"param/{name}": tensor for name, tensor in stored_tensors.items()}
        self.tensors = {key: tensor.info for key, tensor in self._stored_tensors.items()}
        self.pickled_aliases = dict(aliases)
        """Additional names under which a pytorch_model.bin lists a shared tensor."""
        if config and ties_word_embeddings(config):
            absent_heads = tuple(head for head, bias in _HEAD_BIASES.items() if bias not in stored_tensors)
            for head, candidates in _TIED_NAMES.items():
                if head in stored_tensors or head.startswith(absent_heads):
                    continue
                for name in candidates:
                    if name in stored_tensors:
                        aliases[head] = name

    def _open_shards(self, index_file: StoragePath) -> Mapping[str, StoredTensor | _PickledTensor]:
        aliases = self.metadata.aliases
        with index_file.wrap_parse_errors():
            files_by_name = {
                name: self._directory.get_child(file) for name, file in index_file.read_json()["weight_map"].items()
            }
        shards = {file: _open_weights(file, aliases) for file in dict.fromkeys(files_by_name.values())}
        for name, file in files_by_name.items():
            if name not in shards[file] and name not in aliases:
                raise CorruptCheckpointError(f"{file} lacks {name}, which {index_file.name} says it holds.")
        return {name: shards[file][name] for name, file in files_by_name.items() if name not in aliases}

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        return self._stored_tensors[key].read(region)

    def read_assets(self) -> dict[str, bytes]:
        return read_assets(self._directory)


def _select_exported_tensors(
    source: Checkpoint, is_tied: bool, dtype: np.dtype[Any] | None
) -> dict[str, ExportedTensor]:
    tensors = {}
    for key, info in source.tensors.items():
        kind, _, stored_name = key.partition("/")
        if kind not in source_layout.WEIGHT_KINDS:
            continue
        # A scalar extra is a constant such as a mask value, which fp16 may not hold.
        is_weight = kind == "param" or (kind == "extra" and info.shape)
        if dtype is not None and is_weight and tensor_ops.is_float_dtype(info.dtype):
            info = info._replace(dtype=dtype)
        # transformers restores only the ties in _TIED_NAMES. Any other shared weight needs a copy under each name.
        names = [stored_name, *(alias for alias, name in source.metadata.aliases.items() if name == stored_name)]
        exported_names = [name for name in names if not (is_tied and name in _TIED_NAMES)]
        for name in exported_names or [stored_name]:
            tensors[name] = ExportedTensor(key, info)
    return tensors


def _split_into_shards(tensors: dict[str, ExportedTensor]) -> dict[str, dict[str, ExportedTensor]]:
    shards: list[dict[str, ExportedTensor]] = [{}]
    shard_bytes = 0
    for name, export in tensors.items():
        if shards[-1] and shard_bytes + tensor_ops.get_byte_count(export.info) > MAX_SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = export
        shard_bytes += tensor_ops.get_byte_count(export.info)
    if len(shards) == 1:
        return {WEIGHT_FILES[0]: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_hf(
    source: Checkpoint,
    directory: StoragePath,
    *,
    dtype: np.dtype[Any] | None,
    model: str | None,
    report_progress: ProgressCallback,
) -> list[str]:
    """Writes the weights, config.json and the assets, and returns notes for the user."""
    source = source_layout.restore_source_names(source)
    config = source.metadata.model_config
    assets = source.read_assets()
    if model is not None:
        # The source's config describes these weights, including overrides, so `model` is only a fallback.
        fallback_config, fallback_assets = read_config_and_assets(model)
        config = config or fallback_config
        assets = assets if has_tokenizer(assets) else fallback_assets | assets
    if not config:
        raise UserError(
            f"{source.path} has no config.json. Name the model it belongs to with --model NAME_OR_DIRECTORY."
        )
    config = dict(config)
    aliases = source.metadata.aliases
    if _TIED_NAMES.keys() & {*aliases, *aliases.values()}:
        config.setdefault("tie_word_embeddings", True)
    tensors = _select_exported_tensors(source, bool(config.get("tie_word_embeddings")), dtype)

    bytes_by_dtype: Counter[str] = Counter()
    for key, info in tensors.values():
        if key.startswith("param/") and tensor_ops.is_float_dtype(info.dtype):
            bytes_by_dtype[info.dtype.name] += tensor_ops.get_byte_count(info)
    if not bytes_by_dtype:
        raise UserError(f"{source.path} holds no parameters.")
    config["dtype"] = bytes_by_dtype.most_common(1)[0][0]
    if "torch_dtype" in config:  # The name before transformers 4.56.
        config["torch_dtype"] = config["dtype"]

    files = {name: data for name, data in assets.items() if name not in (CONFIG_FILE, *WEIGHT_FILES)}
    to_json = partial(json.dumps, indent=2, sort_keys=True)
    files[CONFIG_FILE] = to_json(config).encode() + b"\n"
    shards = _split_into_shards(tensors)
    if len(shards) > 1:
        total_bytes = sum(tensor_ops.get_byte_count(info) for _, info in tensors.values())
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        files[WEIGHT_FILES[1]] = to_json(index).encode() + b"\n"
    write_assets(directory, files)
    for name, shard in shards.items():
        write_safetensors_file(source, directory / name, shard, {"format": "pt"}, report_progress)
    return [] if has_tokenizer(assets) else ["The source has no tokenizer. --model NAME_OR_DIRECTORY adds one."]


def has_tokenizer(assets: dict[str, bytes]) -> bool:
    return bool(assets.keys() - {*NON_TOKENIZER_ASSETS, source_layout.SOURCE_LAYOUT_FILE})


def detect_hf(path: StoragePath) -> bool:
    return not set(WEIGHT_FILES).isdisjoint(path.list_names())


def _write_request(request: WriteRequest) -> list[str]:
    return write_hf(request.source, request.destination, report_progress=request.report_progress, **request.options)


FORMAT = CheckpointFormat(
    detect=detect_hf,
    read=HFCheckpoint,
    write=_write_request,
    option_names=("dtype", "model"),
    lora_mode="merge",
    key_prefixes=MODEL_KEY_PREFIXES,
    priority=-6,
)
