"""Resolves `model.source`: a directory, or a repository name on the Hugging Face hub."""

import json
from dataclasses import replace
from pathlib import Path

from fivefold.checkpoint import Checkpoint
from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.formats.peft import adapters
from fivefold.config import ModelConfig
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.lora import apply_lora_config
from fivefold.models.families import enable_qk_norm, parse_architecture
from fivefold.models.families.encoder import attach_task_head
from fivefold.utils.errors import UserError


def read_architecture(model: ModelConfig, task: str | None = None) -> Architecture:
    """Read the architecture from config.json. If `task` is None, the model has its pre-training head."""
    path = hf.resolve_model_directory(model.source, [hf.CONFIG_FILE], "model.source") / hf.CONFIG_FILE
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"model.source: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"model.source: {path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UserError(f"model.source: {path} does not hold a model's settings")
    config.pop(adapters.LORA_CONFIG_KEY, None)  # only the run file enables LoRA
    architecture = parse_architecture(config, model.overrides)
    if model.init == "random" and architecture.hf_config.get("sinusoidal_pos_embds"):
        raise UserError("the model's config.json sets sinusoidal_pos_embds, which a random start does not implement")
    if task:
        architecture = attach_task_head(architecture, task)
    if model.qk_norm and not architecture.qk_norm:
        if model.init == "pretrained":
            raise UserError("model.qk_norm changes what pretrained weights compute, so it needs model.init: random")
        architecture = enable_qk_norm(architecture)
    return apply_lora_config(architecture, model) if model.lora else architecture


def untie_if_distinct(model: Architecture, checkpoint: Checkpoint) -> Architecture:
    """Returns the model untied if the checkpoint stores an output head that differs from the embedding."""
    alias = hf.find_distinct_alias(checkpoint, model.aliases)
    if alias is None:
        return model
    if not model.is_causal:
        raise UserError(
            f"{checkpoint.path} stores a {alias} that differs from {model.aliases[alias]}, and an encoder with an "
            "untied head is not implemented. To discard it, set model.overrides.tie_word_embeddings: true"
        )
    return replace(model, tie_word_embeddings=False, hf_config=hf.untie_config(model.hf_config))


def resolve_pretrained_directory(source: str) -> Path:
    """Return the directory of the pretrained weights, downloading them if necessary."""
    if directory := hf.resolve_weights_directory(source, "model.source"):
        return directory
    raise UserError(
        f"model.source '{source}' has no weights (model.safetensors). To start from random ones, set model.init: random"
    )
