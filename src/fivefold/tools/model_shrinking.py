"""Builds a small model with a large one's structure, so that one process can compute the reference for its layout."""

from dataclasses import replace

from fivefold.config import load_config
from fivefold.config.registries import TASKS
from fivefold.models import cost
from fivefold.models.families import MODEL_FAMILIES, parse_architecture
from fivefold.models.families.encoder import attach_task_head
from fivefold.training.auto_sizing import get_host_memory
from fivefold.training.job import Job

_MAX_SEQ_LEN = 96


def exceeds_single_process_memory(job: Job) -> bool:
    """The reference saves every layer's attention weights for one sequence, and the ranks may share its host."""
    model = job.architecture
    layout = job.layout
    seq_len = job.config.data.seq_len
    layer_bytes_per_token = sum(
        2 * cost.estimate_layer_activation_bytes(model, index, 4, "none") + 8 * model.num_heads * seq_len
        for index in range(model.num_layers)
    )
    state_copy_count = 2 + (layout.dp * layout.cp - 1) * (layout.zero < 3)
    state_bytes = 16 * cost.count_parameters(model) * state_copy_count
    activation_bytes = seq_len * (layer_bytes_per_token + 12 * model.vocab_size)
    return state_bytes + activation_bytes > 0.7 * get_host_memory()


def shrink_job(job: Job) -> Job:
    """Preserve the layout, the head and expert counts, and uneven shards. Weights and data become random."""
    model = job.architecture
    layout = job.layout
    config = job.config
    stage_count = len(layout.stage_ranks)
    model_overrides = {
        "vocab_size": min(model.vocab_size, 64 * layout.tp + model.vocab_size % layout.tp),
        "num_hidden_layers": min(model.num_layers, max(2, stage_count + 1)),
        "hidden_size": min(model.hidden_size, 64 if model.rotary else 8 * model.num_heads),
        "pad_token_id": model.pad_token_id if model.positions_after_padding else None,
    }
    family_overrides = {"head_dim": 8, "sliding_window": _MAX_SEQ_LEN // 3 if any(model.sliding_windows) else None}
    for key in ("intermediate_size", "moe_intermediate_size", "n_inner", "hidden_dim"):
        family_overrides[key] = 16 * layout.tp
    family_defaults = MODEL_FAMILIES[model.hf_config["model_type"]].defaults
    model_overrides |= {key: value for key, value in family_overrides.items() if key in family_defaults}
    if TASKS[config.task].has_custom_loss:  # the loss may depend on the vocabulary, as a teacher model does
        del model_overrides["vocab_size"]
    small_model = attach_task_head(parse_architecture(model.hf_config, model_overrides), config.task)
    config_overrides = [
        "model.init=random",
        "checkpoint.init_from=null",
        "data.train=null",
        f"data.seq_len={min(config.data.seq_len, _MAX_SEQ_LEN)}",
        f"batch.global_size={min(config.batch.global_size, layout.dp * (stage_count + 1) + 1)}",
        "batch.micro_size=1",
    ]
    # A freeze pattern that contains a digit may name a layer that the small model lacks.
    has_layer_index = any(character.isdigit() for pattern in config.model.freeze for character in pattern)
    if small_model.num_layers < model.num_layers and has_layer_index:
        config_overrides.append("model.freeze=[]")
    return replace(job, config=load_config(config, config_overrides), architecture=small_model, is_shrunk=True)
