"""Fits a job to the checkpoint that it loads, and collects what the run's checkpoints must carry from that source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fivefold.backends.transformers_backend import TransformersBackend
from fivefold.checkpoint import Checkpoint, TensorShard, tensor_ops
from fivefold.checkpoint.formats.peft import adapters
from fivefold.checkpoint.formats.source_tensors import match_source_tensors
from fivefold.checkpoint.source_layout import SOURCE_LAYOUT_FILE
from fivefold.models.common.architecture import Architecture
from fivefold.models.fallback import weight_mapping
from fivefold.models.fallback.transformers_model import TransformersModel, untie_transformers_model
from fivefold.models.model_source import untie_if_distinct
from fivefold.training.job import Job
from fivefold.training.worker import Worker


def match_weight_tying(job: Job, checkpoint: Checkpoint | None) -> Job:
    """Unties the model if the checkpoint stores an output head that differs from the embedding, as transformers does.

    An explicit `tie_word_embeddings` in `model.overrides` takes precedence.
    """
    if (
        checkpoint is None
        or not job.architecture.tie_word_embeddings
        or "tie_word_embeddings" in job.config.model.overrides
    ):
        return job
    weights = _open_weights(job.architecture, checkpoint)
    if not isinstance(job.architecture, TransformersModel):
        return replace(job, architecture=untie_if_distinct(job.architecture, weights))
    if weight_mapping.has_distinct_tied_weights(job.architecture.hf_config, weights):
        return replace(job, architecture=untie_transformers_model(job.architecture))
    return job


def match_stored_run(job: Job, checkpoint: Checkpoint) -> Job:
    """Restores what the run derived from its source at the start, and the semantics that it was started with."""
    stored_experiment = checkpoint.metadata.trainer_state["experiment"]
    if isinstance(job.architecture, TransformersModel):
        version = stored_experiment.get("the model's semantics_version", 1)
        job = replace(job, architecture=replace(job.architecture, semantics_version=version))
    return job if stored_experiment.get("the model's tied") else match_weight_tying(job, checkpoint)


def _open_weights(model: Architecture, checkpoint: Checkpoint) -> Checkpoint:
    source_hint = model.hf_config.get(adapters.LORA_CONFIG_KEY, {}).get("source")
    return adapters.merge_adapters(checkpoint, source_hint)


def read_source_state(
    worker: Worker, checkpoint: Checkpoint | None, assets: Mapping[str, bytes]
) -> tuple[list[TensorShard], dict[str, bytes]]:
    """Returns the source tensors that the model does not use, and `assets` with the source layout.

    Rank 0 holds those tensors in host memory, so that saving does not depend on the source's files.
    """
    model: Any = worker.backend.model
    assets = {name: data for name, data in assets.items() if name != SOURCE_LAYOUT_FILE}
    references_base = not all(model.should_save(spec) for spec in model.parameter_specs.values())
    if checkpoint is None or not worker.is_main_process or references_base:
        return [], assets

    config = worker.job.architecture.hf_config
    source = adapters.adapt_checkpoint_to_model(checkpoint, config, model.parameter_specs)
    model_names = set(model.parameter_specs)
    conversion = None
    if isinstance(worker.backend, TransformersBackend):
        model_names |= model.get_buffers().keys()
        if source.format == "hf":
            conversion = weight_mapping.describe_conversion(worker.backend.module, source)
    layout, extra_keys = match_source_tensors(source, model_names, model.aliases, config, conversion)

    extra_shards = []
    for key, source_key in extra_keys.items():
        shape = source.tensors[source_key].shape
        extra_shards.append(TensorShard(key, shape, tensor_ops.get_full_region(shape), source.read(source_key).copy()))
    return extra_shards, assets | layout.to_assets()
