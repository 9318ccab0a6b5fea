"""The settings that identify a run's experiment. A run resumes only if they are unchanged; others may change."""

import hashlib
import json
from typing import Any

import numpy as np

from fivefold.checkpoint import Checkpoint
from fivefold.data import cache
from fivefold.models.common.architecture import (
    ARCHITECTURE_SCHEMA,
    LORA_SCHEMA,
    MOE_SCHEMA,
    ROTARY_SCHEMA,
    Architecture,
    LoraSpec,
    MoeSpec,
    RotarySpec,
)
from fivefold.models.common.block_declaration import Block, LayerBlocks, serialize_block
from fivefold.models.fallback.transformers_model import TRANSFORMERS_MODEL_SCHEMA, TransformersModel
from fivefold.training.initial_weights import open_initial_weights
from fivefold.training.job import Job
from fivefold.utils.errors import UserError
from fivefold.utils.redaction import redact_values

# These keys are stored in checkpoints, and shown in the error for a mismatch.
_SOURCE_KEY = "model.source or checkpoint.init_from"
_WEIGHTS_HASH_KEY = "the starting weights"
_DATA_FINGERPRINT_KEY = "the content of data.train"
_TOKENIZATION_KEY = "the tokenization version"


def describe_experiment(job: Job, data_fingerprint: str, precision: str) -> dict[str, Any]:
    config = job.config
    experiment: dict[str, Any] = {
        "task": config.task,
        "seed": config.seed,
        "z_loss": config.z_loss,
        "precision": precision,
        "batch.global_size": config.batch.global_size,
        "model.freeze": sorted(config.model.freeze),
        _DATA_FINGERPRINT_KEY: data_fingerprint,
        _TOKENIZATION_KEY: cache.VERSION,
    }
    experiment |= {f"data.{key}": getattr(config.data, key) for key in ("seq_len", "packing", "shuffle", "truncate")}
    experiment |= {f"{name}.{key}": value for name in ("optimizer", "schedule") for key, value in getattr(config, name)}
    del experiment["optimizer.state_dtype"]  # checkpoints hold fp32 moments under either value
    experiment |= {f"the model's {key}": value for key, value in _serialize_architecture(job.architecture).items()}
    experiment |= {f"the task's {key}": value for key, value in job.task.get_settings().items()}
    model_source = config.model.source if config.model.init == "pretrained" else "random"
    experiment[_SOURCE_KEY] = config.checkpoint.init_from or model_source
    return redact_values(json.loads(json.dumps(experiment, default=_serialize_value)))


def _serialize_architecture(architecture: Architecture) -> dict[str, Any]:
    if isinstance(architecture, TransformersModel):
        return TRANSFORMERS_MODEL_SCHEMA.serialize(architecture)
    return ARCHITECTURE_SCHEMA.serialize(architecture)


def _serialize_value(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, MoeSpec):
        return MOE_SCHEMA.serialize(value)
    if isinstance(value, LayerBlocks):
        return value.get_blocks()
    if isinstance(value, Block):
        return serialize_block(value)
    if isinstance(value, LoraSpec):
        return LORA_SCHEMA.serialize(value)
    if isinstance(value, RotarySpec):
        # In fp32, since the last digits of a rotary frequency depend on the maths library.
        return ROTARY_SCHEMA.serialize(value) | {"frequencies": np.array(value.frequencies, np.float32).tolist()}
    raise TypeError(f"{type(value).__name__} has no schema for the resume check")


def add_initial_weights_hash(experiment: dict[str, Any], initial_checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Adds a hash of a sample of the initial weights, which identifies them after their path changes."""
    digest = hashlib.sha256()
    if initial_checkpoint:
        parameter_keys = sorted(key for key in initial_checkpoint.tensors if key.startswith("param/"))
        for key in parameter_keys[:64]:
            region = tuple(slice(0, min(size, 16)) for size in initial_checkpoint.tensors[key].shape)
            digest.update(np.asarray(initial_checkpoint.read(key, region), np.float32).tobytes())
    return experiment | {_WEIGHTS_HASH_KEY: digest.hexdigest()}


def check_same_experiment(job: Job, current: dict[str, Any], stored: dict[str, Any], checkpoint_path: str) -> None:
    """A key missing from `stored` was added by a later version, and is not compared."""
    changed_keys = [
        key for key, value in current.items() if value != stored.get(key, value) and key != _TOKENIZATION_KEY
    ]
    if not changed_keys:
        return
    if changed_keys == [_SOURCE_KEY]:
        weights_hash = add_initial_weights_hash(current, open_initial_weights(job))[_WEIGHTS_HASH_KEY]
        if weights_hash == stored.get(_WEIGHTS_HASH_KEY):
            return
    lines = [f"{job.config.output} holds a different experiment:"]
    for key in changed_keys:
        shows_values = len(f"{stored[key]}{current[key]}") < 120 and "content" not in key
        lines.append(f"  {key}: was {stored[key]}, is {current[key]}" if shows_values else f"  {key} differs")
    if _DATA_FINGERPRINT_KEY in changed_keys and stored.get(_TOKENIZATION_KEY) != current[_TOKENIZATION_KEY]:
        lines.append(
            "An earlier version of fivefold began this run. If the files are unchanged, this version reads or "
            "labels them differently: see the upgrade steps in the changelog."
        )
    lines.append(f"To go on from its weights, choose a new output and set checkpoint.init_from={checkpoint_path}")
    raise UserError("\n".join(lines))
