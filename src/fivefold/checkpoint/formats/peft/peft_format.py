"""LoRA adapters as the PEFT library saves and loads them."""

import json
import math
import os
import re
from typing import Any

import numpy as np

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.checkpoint_format import MODEL_KEY_PREFIXES, CheckpointFormat, WriteRequest
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.formats.peft import adapters, peft_config
from fivefold.checkpoint.formats.peft.config_diff import find_changed_settings
from fivefold.checkpoint.formats.safetensors_format import (
    ExportedTensor,
    StoredTensor,
    read_safetensors_header,
    write_safetensors_file,
)
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint, CheckpointMetadata, ProgressCallback, Region
from fivefold.utils.errors import UserError
from fivefold.utils.hub import get_template_name

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TASK_CLASS_SUFFIXES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


class PeftCheckpoint(Checkpoint):
    format = "peft"

    def __init__(self, directory: StoragePath) -> None:
        self.path = str(directory)
        self.notes = []
        self._directory = directory
        config_file = directory / ADAPTER_CONFIG_FILE
        config = config_file.read_json()
        if option := peft_config.find_unsupported_option(config):
            raise UserError(f"{config_file} sets {option} to {config.get(option)!r:.80}, which is not implemented.")
        stored_tensors = _read_tensors(directory / ADAPTER_WEIGHTS_FILE)
        self._stored_tensors = {f"param/{name}": tensor for name, tensor in stored_tensors.items()}
        self.tensors = {key: tensor.info for key, tensor in self._stored_tensors.items()}
        modules = adapters.get_adapted_modules(stored_tensors)
        with config_file.wrap_parse_errors():
            _check_targeted(directory, config, modules)
            rank = int(config.get("r", 8))
            settings = {
                "rank": rank,
                "alpha": float(config.get("lora_alpha", 8)) * (math.sqrt(rank) if config.get("use_rslora") else 1),
                "dropout": float(config.get("lora_dropout", 0)),
                "targets": sorted({module.rpartition(".")[2] for module in modules}),
                "transposed": bool(config.get("fan_in_fan_out")),
                "base": {"name": str(config.get("base_model_name_or_path") or ""), "revision": config.get("revision")},
                "copied_tensors": [name for name in stored_tensors if peft_config.is_saved_module(config, name)],
                "ensure_weight_tying": bool(config.get("ensure_weight_tying")),
                "class_suffix": _TASK_CLASS_SUFFIXES.get(str(config.get("task_type"))),
            }
        self.metadata = CheckpointMetadata(model_config={adapters.LORA_CONFIG_KEY: settings})

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        return self._stored_tensors[key].read(region)

    def read_assets(self) -> dict[str, bytes]:
        return hf.read_assets(self._directory)


def _read_tensors(file: StoragePath) -> dict[str, StoredTensor]:
    """Returns the file's tensors under the base model's names, without the segments that PEFT's wrappers add."""
    tensors = {}
    for stored_name, tensor in read_safetensors_header(file)[0].items():
        name = stored_name.removeprefix(_PREFIX).replace(".base_layer.", ".")
        if "lora_" in name and not name.endswith((adapters.LORA_A_SUFFIX, adapters.LORA_B_SUFFIX)):
            raise UserError(f"{file} holds {name}. In target_modules, only linear layers are implemented.")
        # With `bias: all`, PEFT also saves the biases inside a modules_to_save wrapper, whose copy replaces them.
        if not {"original_module", "modules_to_save"} & set(name.split(".")):
            tensors[name] = tensor
    return tensors


def _check_targeted(directory: StoragePath, config: dict[str, Any], modules: list[str]) -> None:
    for module in modules:
        try:
            option = peft_config.find_excluding_option(config, module)
        except re.error as error:
            raise UserError(
                f"{directory / ADAPTER_CONFIG_FILE} has an invalid regular expression, {error.pattern!r}."
            ) from None
        if option:
            weights_file = directory / ADAPTER_WEIGHTS_FILE
            raise UserError(
                f"{weights_file} holds an adapter for {module}, which {option} in {ADAPTER_CONFIG_FILE} excludes."
            )


def _check_base_model(source: Checkpoint, model: str | None) -> None:
    """An adapter has neither a config nor frozen weights, so the base model's must be those of the run."""
    config = source.metadata.model_config or {}
    base = adapters.get_lora_settings(source).get("base") or {}
    if source.format == "peft" or not (model or base):
        return
    base_config = _read_base_config(source, model)
    changed_settings = find_changed_settings(config, base_config)
    base_weights = _open_local_weights(model or base.get("path"))
    if base_weights and hf.find_distinct_alias(base_weights, source.metadata.aliases):  # transformers would untie it
        changed_settings["tie_word_embeddings"] = True
    if changed_settings:
        settings = ", ".join(f"{key}: {json.dumps(value)}" for key, value in changed_settings.items())
        raise UserError(
            f"The run's model.overrides differ from the config.json of {model or base['name']} in {settings:.400}, and "
            "a PEFT adapter cannot carry them. Use --to hf for merged weights, or give --model a copy of the base "
            "model whose config.json has these values."
        )
    if base_weights and (name := _find_changed_frozen_weight(source, base_weights)):
        raise UserError(
            f"{source.path} was trained on other values of {name} than {base_weights.path} has, and a PEFT adapter "
            "does not carry frozen weights. Use --to hf for merged weights."
        )


def _open_local_weights(model: str | None) -> Checkpoint | None:
    if model is None or not os.path.isdir(model):
        return None
    directory = StoragePath.from_url(model)
    return hf.HFCheckpoint(directory) if set(hf.WEIGHT_FILES) & set(directory.list_names()) else None


def _find_changed_frozen_weight(source: Checkpoint, base: Checkpoint) -> str | None:
    """Compares the first chunk of each frozen weight that `source` stores, which may be rounded to 16 bits."""
    for name in adapters.get_parameter_names(source):
        if adapters.is_trained_under_lora(name):
            continue
        info = source.tensors[f"param/{name}"]
        base_key = f"param/{hf.find_stored_name(base, name, source.metadata.aliases)}"
        if base_key not in base.tensors or base.tensors[base_key].shape != info.shape:
            return name
        region = next(tensor_ops.iterate_chunk_regions(info))
        values = source.read(f"param/{name}", region).astype(np.float32)
        base_values = base.read(base_key, region).astype(np.float32)
        if not np.allclose(values, base_values, rtol=2**-7, atol=2**-24):
            return name
    return None


def _read_base_config(source: Checkpoint, model: str | None) -> dict[str, Any]:
    """Prefers `model`'s, then the one that the run recorded. A run stored by 0.1.0 recorded only the location."""
    base = adapters.get_lora_settings(source).get("base") or {}
    locations = [model] if "config" in base else [model, base.get("path"), base.get("name")]
    errors = []
    for location in dict.fromkeys(filter(None, locations)):
        try:
            return hf.read_config_and_assets(location)[0]
        except UserError as error:
            errors.append(str(error))
    if "config" in base:
        return base["config"] or {}
    raise UserError(f"--to peft needs the base model's config.json: {'; '.join(errors)}. Name the model with --model.")


def write_peft(
    source: Checkpoint,
    directory: StoragePath,
    *,
    dtype: np.dtype[Any] | None,
    model: str | None,
    report_progress: ProgressCallback,
) -> list[str]:
    """Writes the adapters and the tokenizer, and returns notes for the user."""
    if not (settings := adapters.get_lora_settings(source)):
        raise UserError(f"{source.path} has no LoRA adapters: its run did not set model.lora. Use --to hf.")
    names = list(filter(adapters.is_trained_under_lora, adapters.get_parameter_names(source)))
    modules = adapters.get_adapted_modules(names)
    base_name = model or (settings.get("base") or {}).get("name")
    if any(".experts." in module for module in modules):
        raise UserError("PEFT cannot hold an adapter for each matrix of an expert. Use --to hf for merged weights.")
    if source.format == "peft" and len(names) < len(source.tensors):
        raise UserError(f"{source.path} is a PEFT directory already, and holds more than adapters.")
    _check_base_model(source, model)
    has_task_head = any(name.startswith(adapters.TASK_HEAD) for name in names)
    is_masked_lm = "MaskedLM" in str((source.metadata.model_config or {}).get("architectures"))
    task_type = None
    if has_task_head:
        task_type = "QUESTION_ANS"
    elif not is_masked_lm:
        task_type = "CAUSAL_LM"
    config = {
        "peft_type": "LORA",
        "task_type": task_type,
        "base_model_name_or_path": base_name,
        "r": settings["rank"],
        "lora_alpha": int(settings["alpha"]) if settings["alpha"] % 1 == 0 else settings["alpha"],
        "lora_dropout": settings["dropout"],
        "target_modules": _get_target_modules(modules, source.metadata.parameter_order),
        "modules_to_save": [adapters.TASK_HEAD] if has_task_head else None,
        "fan_in_fan_out": settings["transposed"],
        "bias": "none",
        "inference_mode": True,
    }
    assets = {
        name: data for name, data in source.read_assets().items() if name in hf.ASSET_FILES or get_template_name(name)
    }
    hf.write_assets(directory, assets | {ADAPTER_CONFIG_FILE: json.dumps(config, indent=2).encode() + b"\n"})
    tensors = {}
    for name in names:
        info = source.tensors[f"param/{name}"]
        tensors[_PREFIX + name] = ExportedTensor(f"param/{name}", info._replace(dtype=dtype or info.dtype))
    write_safetensors_file(source, directory / ADAPTER_WEIGHTS_FILE, tensors, {"format": "pt"}, report_progress)
    return (
        []
        if base_name
        else ["The run's frozen weights are in no model directory. --model NAME_OR_DIRECTORY names one."]
    )


def _get_target_modules(modules: list[str], parameter_names: list[str]) -> list[str]:
    """Returns the modules' leaf names, as servers such as vLLM expect, or full names if those match other modules."""
    leaf_names = {module.rpartition(".")[2] for module in modules}
    all_modules = {name.rpartition(".")[0] for name in parameter_names}
    matched_modules = {module for module in all_modules if module.rpartition(".")[2] in leaf_names}
    # A pooler's `dense` is not in `parameter_names`, but PEFT would match it.
    return sorted(leaf_names) if matched_modules == set(modules) and "dense" not in leaf_names else modules


def _write_request(request: WriteRequest) -> list[str]:
    return write_peft(request.source, request.destination, report_progress=request.report_progress, **request.options)


FORMAT = CheckpointFormat(
    detect=lambda path: ADAPTER_CONFIG_FILE in path.list_names(),
    read=PeftCheckpoint,
    write=_write_request,
    option_names=("dtype", "model"),
    lora_mode="adapters_only",
    key_prefixes=MODEL_KEY_PREFIXES,
    priority=-7,
)
