"""The optimizer groups of the job that will load a checkpoint: the source's, or those given with `--groups`."""

import json
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint
from fivefold.utils.errors import UserError

GROUPS_HELP = (
    "The target job's optimizer groups, if they are not the source's: one, decay-first or no-decay-first (no decay on "
    'biases and norms), or a JSON file that lists them in order, as [{"params": [NAME or GLOB, ...], "lr": ...}, ...].'
)


def get_ordered_parameter_names(source: Checkpoint) -> list[str]:
    """All stored parameters: those in `metadata.parameter_order` in that order, then the others."""
    stored_names = [key.removeprefix("param/") for key in source.tensors if key.startswith("param/")]
    ordered_names = dict.fromkeys([*source.metadata.parameter_order, *stored_names])
    return [name for name in ordered_names if f"param/{name}" in source.tensors]


def _get_trainable_names(source: Checkpoint) -> list[str]:
    frozen_names = set(source.metadata.frozen_names)
    return [name for name in get_ordered_parameter_names(source) if name not in frozen_names]


def build_target_groups(source: Checkpoint, groups_option: str | None, *, by_position: bool) -> list[dict[str, Any]]:
    """Returns groups in the format of `CheckpointMetadata.param_groups`, or [] if they are unknown."""
    names = _get_trainable_names(source)
    # Loading by position needs a recorded `parameter_order`: the storage order is often alphabetical.
    has_order = not by_position or set(names) <= set(source.metadata.parameter_order)
    if groups_option is None:
        trainable_names = set(names)
        groups = []
        for group in source.metadata.param_groups:
            groups.append({**group, "params": [name for name in group["params"] if name in trainable_names]})
    elif groups_option in ("one", "decay-first", "no-decay-first"):
        groups = _build_preset_groups(source, groups_option, names)
        _check_parameter_order(source, has_order)
    else:
        groups = _read_groups_file(source, groups_option, names, has_order)
    group_counts = Counter(name for group in groups for name in group["params"])
    misassigned_names = [name for name in names if group_counts[name] != 1]
    if groups and misassigned_names:
        raise UserError(
            f"Each trained parameter must be in exactly one optimizer group, but {groups_option or source.path} has "
            f"{misassigned_names[0]} in {group_counts[misassigned_names[0]]}. Use --groups to state the groups."
        )
    return groups


def _build_preset_groups(source: Checkpoint, groups_option: str, names: list[str]) -> list[dict[str, Any]]:
    if groups_option == "one":
        return [_inherit_hyperparameters(source, {"params": names})]
    ndims = {name: len(source.tensors[f"param/{name}"].shape) for name in names}
    decay_group = {"params": [name for name in names if ndims[name] > 1]}
    no_decay_group = {"params": [name for name in names if ndims[name] < 2], "weight_decay": 0.0}
    groups = [_inherit_hyperparameters(source, group) for group in (decay_group, no_decay_group) if group["params"]]
    return groups if groups_option == "decay-first" else groups[::-1]


def _read_groups_file(
    source: Checkpoint, groups_option: str, names: list[str], has_order: bool
) -> list[dict[str, Any]]:
    file = StoragePath.from_url(groups_option)
    if not file.is_file():
        raise UserError(f"--groups {groups_option} is neither a known word nor a file. {GROUPS_HELP}")
    try:
        file_groups = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{groups_option} is not JSON: {error}.") from error
    if not (isinstance(file_groups, list) and file_groups and all(map(_is_valid_group, file_groups))):
        raise UserError(
            f'{groups_option} must be a list of objects, each with a list of names or globs under "params".'
        )
    groups = []
    unassigned_names = dict.fromkeys(names)
    for group in file_groups:
        literal_names = [pattern for pattern in group["params"] if pattern in unassigned_names]
        globs = [pattern for pattern in group["params"] if pattern not in unassigned_names]
        for pattern in globs:
            if not any(fnmatchcase(name, pattern) for name in unassigned_names):
                raise UserError(
                    f"In {groups_option}, {pattern!r} matches no trained parameter that is still without a group."
                )
        if globs:
            _check_parameter_order(source, has_order)
            group_names = [
                name
                for name in unassigned_names
                if name in literal_names or any(fnmatchcase(name, glob) for glob in globs)
            ]
        else:
            group_names = literal_names
        for name in group_names:
            unassigned_names.pop(name, None)
        groups.append(_inherit_hyperparameters(source, {**group, "params": group_names}))
    return groups


def _is_valid_group(group: Any) -> bool:
    names = group.get("params") if isinstance(group, dict) else None
    return isinstance(names, list) and bool(names) and all(isinstance(name, str) for name in names)


def _inherit_hyperparameters(source: Checkpoint, group: dict[str, Any]) -> dict[str, Any]:
    """Returns `group` with defaults from the source group that contains its first parameter."""
    for source_group in source.metadata.param_groups:
        if set(group["params"][:1]) & set(source_group["params"]):
            defaults = {key: value for key, value in source_group.items() if key != "name"}
            return defaults | group
    return dict(group)


def _check_parameter_order(source: Checkpoint, has_order: bool) -> None:
    if not has_order:
        raise UserError(
            f"DeepSpeed loads a native checkpoint by position, and {source.path} does not record the order of the "
            "model's parameters. Use --to deepspeed-universal, or give --groups a file that lists every name in order."
        )
