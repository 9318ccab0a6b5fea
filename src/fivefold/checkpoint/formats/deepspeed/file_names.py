"""File names of a DeepSpeed checkpoint, and resolution of the tag directory that contains the files."""

import re
from typing import NamedTuple

from fivefold.checkpoint.storage_path import CorruptCheckpointError, StoragePath
from fivefold.utils.errors import UserError

MODEL_FILE_PATTERN = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")
OPTIMIZER_FILE_PATTERN = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt")
LAYER_FILE_PATTERN = re.compile(r"layer_(\d+)-model_states\.pt")
EXPERT_NAME_PATTERN = re.compile(r"(.*deepspeed_moe\.)experts\.deepspeed_experts\.(\d+)\.(.*)")
UNIVERSAL_FILES = {"param": "fp32.pt", "exp_avg": "exp_avg.pt", "exp_avg_sq": "exp_avg_sq.pt"}
LATEST_FILES = ("latest", "latest_universal")


def get_model_filename(mp_rank: int = 0, stage3_rank: int | None = None) -> str:
    prefix = "" if stage3_rank is None else f"zero_pp_rank_{stage3_rank}_"
    return f"{prefix}mp_rank_{mp_rank:02d}_model_states.pt"


def get_optimizer_filename(rank: int, mp_rank: int, is_bf16: bool) -> str:
    prefix = "bf16_" if is_bf16 else ""
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


def get_layer_filename(layer: int) -> str:
    return f"layer_{layer:02d}-model_states.pt"


def get_expert_filename(layer: int, expert: int, mp_rank: int = 0) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_{mp_rank:02d}_model_states.pt"


def get_expert_optimizer_filename(ep_rank: int, mp_rank: int = 0) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


class TagDirectory(NamedTuple):
    """The directory that one `save_checkpoint` call wrote."""

    path: StoragePath
    filenames: list[str]
    root: StoragePath
    """The checkpoint's root directory, where a training script saves config.json and the tokenizer."""


def is_deepspeed_checkpoint(path: str) -> bool:
    """Whether `path` is a tag directory, or a directory that contains `latest` or `latest_universal`."""
    filenames = StoragePath.from_url(path).list_names()
    return _has_state_files(filenames) or any(filename in filenames for filename in LATEST_FILES)


def find_tag_directory(path: str) -> TagDirectory:
    root = StoragePath.from_url(path)
    filenames = root.list_names()
    if _has_state_files(filenames):
        return TagDirectory(root, filenames, root.parent)
    latest_file = next((root / filename for filename in LATEST_FILES if filename in filenames), None)
    if latest_file is None:
        raise UserError(f"{path} is not a DeepSpeed checkpoint: it has no `latest` file and no model files.")
    tag_name = latest_file.read_bytes().decode(errors="replace").strip()
    tag_path = root
    for component in tag_name.split("/"):
        tag_path = tag_path.get_child(component)
    if not tag_path.exists():
        raise CorruptCheckpointError(f"{latest_file} names {tag_name!r}, but {tag_path} is missing.")
    return TagDirectory(tag_path, tag_path.list_names(), root)


def _has_state_files(filenames: list[str]) -> bool:
    return any(MODEL_FILE_PATTERN.fullmatch(name) or OPTIMIZER_FILE_PATTERN.fullmatch(name) for name in filenames)
