"""Checkpoints of LoRA runs, which store the trained tensors and a reference to the base model with the frozen ones.

`attach_base_weights` returns a view with both the frozen weights and the adapters. `merge_adapters` returns a view
with the adapters added into the weights.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.formats.peft.peft_overlay import PeftOverlay
from fivefold.checkpoint.formats.source_tensors import match_source_tensors
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, Region, TensorInfo
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_url

LORA_CONFIG_KEY = "fivefold_lora"
"""The key of a model's config with `rank`, `alpha`, `dropout`, `targets`, `transposed` and, if it is needed, `base`."""
LORA_A_SUFFIX, LORA_B_SUFFIX = ".lora_A.weight", ".lora_B.weight"
TASK_HEAD = "qa_outputs"
"""Trained in full beside the adapters, since no pretrained model has it."""
_CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "btlm", "jais")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc", "c_fc2")


def get_lora_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Empty if it has no adapters."""
    return (checkpoint.metadata.model_config or {}).get(LORA_CONFIG_KEY) or {}


def is_trained_under_lora(name: str) -> bool:
    return name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX)) or name.startswith(f"{TASK_HEAD}.")


def get_parameter_names(checkpoint: Checkpoint) -> list[str]:
    return [key.removeprefix("param/") for key in checkpoint.tensors if key.startswith("param/")]


def get_adapted_modules(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(LORA_A_SUFFIX) for name in names if name.endswith(LORA_A_SUFFIX)]


def get_base_model_reference(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """A reference by which a run that starts from `checkpoint` can reload its frozen weights, or None to save them.

    Only a Hugging Face directory is referenced, because a run's checkpoints are pruned.
    """
    if isinstance(checkpoint, _JoinedCheckpoint):
        stored_names = get_parameter_names(checkpoint.adapter)
        if all(map(is_trained_under_lora, stored_names)):
            checkpoint = checkpoint.base
    if not isinstance(checkpoint, hf.HFCheckpoint):
        return None
    if redact_url(checkpoint.path) != checkpoint.path:  # it cannot be opened again without storing its credentials
        return None
    cache_match = re.search(r"/models--([^/]+)/snapshots/\w+$", checkpoint.path)
    name = cache_match[1].replace("--", "/") if cache_match else checkpoint.path
    return {
        "name": name,
        "path": checkpoint.path,
        "fingerprint": _compute_fingerprint(checkpoint),
        "config": checkpoint.metadata.model_config,
    }


def _compute_fingerprint(base: Checkpoint) -> str:
    """Hashes the leading block of every tensor, which any further training changes."""
    digest = hashlib.sha256()
    for key in sorted(base.tensors):
        shape = base.tensors[key].shape
        region = tuple(slice(0, min(size, 4 if axis else 8)) for axis, size in enumerate(shape))
        digest.update(base.read(key, region).astype(np.float32).tobytes())
    return digest.hexdigest()[:32]


def _open_base(checkpoint: Checkpoint, base_location: str | None) -> Checkpoint:
    reference = get_lora_settings(checkpoint)["base"]
    errors = []
    fingerprint = reference.get("fingerprint")
    revision = reference.get("revision")
    if revision not in (None, "main") and not base_location and not os.path.isdir(reference["name"]):
        raise UserError(
            f"{checkpoint.path} sets revision to {revision!r}, which is not implemented. Download that revision of "
            f"{reference['name']}, and name its directory with model.source in a run file, or with --model in "
            "ckpt convert."
        )
    if fingerprint:
        locations = [reference.get("path"), base_location, reference["name"]]
    else:
        locations = [base_location or reference["name"]]
    for location in dict.fromkeys(filter(None, locations)):
        try:
            local_directory = None if "://" in location else hf.resolve_weights_directory(location, "the model")
            directory = StoragePath.from_url(local_directory or location)
            if not set(hf.WEIGHT_FILES) & set(directory.list_names()):
                raise UserError(f"{location} has no weights")
            base = hf.HFCheckpoint(directory)
            if fingerprint in (None, _compute_fingerprint(base)):
                return base
            errors.append(f"{location} now holds other weights")
        except UserError as error:
            errors.append(str(error))
    raise UserError(
        f"{checkpoint.path} holds LoRA adapters, and needs the model they were trained on: {'; '.join(errors)}. "
        "Name it with model.source in a run file, or with --model in ckpt convert."
    )


def attach_base_weights(checkpoint: Checkpoint, base_location: str | None = None) -> Checkpoint:
    """`base_location` is an additional path or hub name at which to look for the base model."""
    if not get_lora_settings(checkpoint).get("base"):
        return checkpoint
    join = _join_run if checkpoint.metadata.parameter_order else _join_peft_adapter
    return join(checkpoint, _open_base(checkpoint, base_location))


def merge_adapters(checkpoint: Checkpoint, base_location: str | None = None) -> Checkpoint:
    if not get_lora_settings(checkpoint):
        return checkpoint
    return _MergedCheckpoint(attach_base_weights(checkpoint, base_location))


def adapt_checkpoint_to_model(checkpoint: Checkpoint, config: dict[str, Any], names: Iterable[str]) -> Checkpoint:
    """Returns the view that a model with `config` and parameter `names` loads: adapters attached, or merged."""
    model_settings = config.get(LORA_CONFIG_KEY)
    stored_settings = get_lora_settings(checkpoint)
    if not (model_settings and stored_settings):
        return merge_adapters(checkpoint)
    has_same_modules = set(get_adapted_modules(names)) == set(get_adapted_modules(get_parameter_names(checkpoint)))
    if not has_same_modules or any(model_settings[key] != stored_settings[key] for key in ("rank", "alpha")):
        description = ", ".join(f"{key} {stored_settings[key] or 'unset'}" for key in ("rank", "alpha", "targets"))
        raise UserError(
            f"the adapters in {checkpoint.path} have {description:.300}. Set model.lora to the same, "
            "or start from their merged weights: ckpt convert --to hf"
        )
    return attach_base_weights(checkpoint, model_settings.get("source"))


class _JoinedCheckpoint(Checkpoint):
    """`adapter_keys` and `base_keys` map each key of this view to a key of `adapter` or of `base`."""

    def __init__(
        self,
        adapter: Checkpoint,
        base: Checkpoint,
        adapter_keys: dict[str, str],
        base_keys: dict[str, str],
        metadata: CheckpointMetadata,
        layout_assets: dict[str, bytes],
    ) -> None:
        self.adapter = adapter
        self.base = base
        self.format = adapter.format
        self.path = adapter.path
        self.notes = adapter.notes
        self._origins = {key: (base, stored_key) for key, stored_key in base_keys.items()}
        self._origins |= {key: (adapter, stored_key) for key, stored_key in adapter_keys.items()}
        self.tensors = {key: origin.tensors[stored_key] for key, (origin, stored_key) in self._origins.items()}
        config = (metadata.model_config or {}) | {LORA_CONFIG_KEY: get_lora_settings(adapter) | {"base": None}}
        self.metadata = replace(metadata, model_config=config)
        self._layout_assets = layout_assets

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        origin, stored_key = self._origins[key]
        return origin.read(stored_key, region)

    def read_assets(self) -> dict[str, bytes]:
        adapter_assets = self.adapter.read_assets()
        base_assets = self.base.read_assets()
        if hf.has_tokenizer(adapter_assets):
            base_assets = {name: data for name, data in base_assets.items() if name in hf.NON_TOKENIZER_ASSETS}
        return base_assets | adapter_assets | self._layout_assets


def _join_run(adapter: Checkpoint, base: Checkpoint) -> _JoinedCheckpoint:
    """The result has the names of the run's model, and the layout and the unused tensors of the base."""
    metadata = adapter.metadata
    base_keys = {}
    for name in metadata.parameter_order:
        if f"param/{name}" in adapter.tensors:
            continue
        stored_name = hf.find_stored_name(base, name, metadata.aliases)
        if stored_name is None:
            raise UserError(f"{base.path} has no weight named {name}, which {adapter.path} needs.")
        base_keys[f"param/{name}"] = f"param/{stored_name}"
    layout, extra_keys = match_source_tensors(
        base, set(metadata.parameter_order), metadata.aliases, metadata.model_config or {}
    )
    adapter_keys = {key: key for key in adapter.tensors}
    return _JoinedCheckpoint(adapter, base, adapter_keys, base_keys | extra_keys, metadata, layout.to_assets())


def _join_peft_adapter(adapter: Checkpoint, base: Checkpoint) -> _JoinedCheckpoint:
    """The result has the base's names."""
    adapter_names = {name for name in get_parameter_names(adapter) if name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX))}
    overlay = PeftOverlay(adapter, base, get_lora_settings(adapter), adapter_names)
    metadata = replace(adapter.metadata, aliases=overlay.aliases, model_config=overlay.config)
    return _JoinedCheckpoint(adapter, base, overlay.adapter_keys, overlay.base_keys, metadata, {})


def _is_transposed(config: dict[str, Any], module: str) -> bool:
    """Whether the module is a transformers Conv1D, whose weight is stored [in, out]."""
    return config.get("model_type") in _CONV1D_FAMILIES and module.rpartition(".")[2] in _CONV1D_MODULES


def _matches_weight_shape(source: Checkpoint, module: str, weight_key: str, rank: int) -> bool:
    """Whether lora_A is [rank, in] and lora_B is [out, rank] for the module's [out, in] weight."""
    lora_a = source.tensors.get(f"param/{module}{LORA_A_SUFFIX}")
    lora_b = source.tensors.get(f"param/{module}{LORA_B_SUFFIX}")
    weight = source.tensors.get(weight_key)
    if lora_a is None or lora_b is None or weight is None:
        return False
    if lora_a.shape[:1] != (rank,) or lora_b.shape[1:] != (rank,):
        return False
    is_transposed = _is_transposed(source.metadata.model_config or {}, module)
    weight_shape = weight.shape[::-1] if is_transposed else weight.shape
    return weight_shape == lora_b.shape[:1] + lora_a.shape[1:]


class _MergedCheckpoint(Checkpoint):
    """Weights with their adapters merged, in fp32: an update is often below 1 ulp of a 16-bit weight. No moments."""

    def __init__(self, source: Checkpoint) -> None:
        self.format = source.format
        self.path = source.path
        self.notes = source.notes
        self._source = source
        settings = get_lora_settings(source)
        source_metadata = source.metadata
        self._scale = settings["alpha"] / settings["rank"]
        self._modules_by_key: dict[str, str] = {}
        for module in get_adapted_modules(get_parameter_names(source)):
            key = f"param/{hf.find_stored_name(source, f'{module}.weight')}"
            if not _matches_weight_shape(source, module, key, settings["rank"]):
                raise UserError(f"{source.path}: the adapter of {module} (target_modules) fits no matrix.")
            self._modules_by_key[key] = module
        self.tensors = {
            key: TensorInfo(info.shape, np.dtype(np.float32)) if tensor_ops.is_float_dtype(info.dtype) else info
            for key, info in source.tensors.items()
            if key.startswith("param/") and not key.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX))
        }
        self.tensors |= {key: info for key, info in source.tensors.items() if key.startswith("extra/")}
        config = {key: value for key, value in (source_metadata.model_config or {}).items() if key != LORA_CONFIG_KEY}
        parameter_order = [
            name for name in source_metadata.parameter_order if not name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX))
        ]
        self.metadata = CheckpointMetadata(
            step=source_metadata.step,
            aliases=source_metadata.aliases,
            parameter_order=parameter_order,
            model_config=config,
        )

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        values = self._source.read(key, region).astype(self.tensors[key].dtype)
        if module := self._modules_by_key.get(key):
            is_transposed = _is_transposed(self.metadata.model_config or {}, module)
            region = tensor_ops.resolve_region(region, self.tensors[key].shape)
            rows, columns = region[::-1] if is_transposed else region
            lora_a = self._source.read(f"param/{module}{LORA_A_SUFFIX}", (slice(None), columns)).astype(np.float32)
            lora_b = self._source.read(f"param/{module}{LORA_B_SUFFIX}", (rows,)).astype(np.float32)
            update = (lora_b * self._scale) @ lora_a
            values += update.T if is_transposed else update
        return values

    def read_assets(self) -> dict[str, bytes]:
        return self._source.read_assets()
