"""Matches a checkpoint's tensors to a model's: the name mapping of those it uses, and the keys of those it does not."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from fivefold.checkpoint.formats import hf
from fivefold.checkpoint.source_layout import SourceLayout
from fivefold.checkpoint.view import Checkpoint

_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_LAYER_NAME = re.compile(r"(?P<prefix>.*?\.|)(?P<index>\d+)\.")


class SourceTensors(NamedTuple):
    layout: SourceLayout
    extra_keys: dict[str, str]
    """For each tensor that the model does not use: `extra/NAME` -> its key in the source checkpoint."""


def match_source_tensors(
    source: Checkpoint,
    model_names: Collection[str],
    aliases: Mapping[str, str],
    model_config: Mapping[str, Any],
    conversion: tuple[SourceLayout, set[str]] | None = None,
) -> SourceTensors:
    """`aliases` are the model's tied weights.

    `conversion` is for a source that transformers renames on loading: its layout, and the source names that are loaded.
    """
    layout, used_names = conversion or _match_names(source, model_names, aliases)
    _add_tied_copies(source, layout, used_names, model_names, aliases)

    removed_layers = range(_get_layer_count(model_config), _get_layer_count(source.metadata.model_config or {}))
    layer_prefixes = {match["prefix"] for name in used_names if (match := _LAYER_NAME.match(name))}
    extra_keys = {}
    for key in source.tensors:
        kind, _, name = key.partition("/")
        if kind not in ("param", "extra") or name in used_names or name in model_names:
            continue
        match = _LAYER_NAME.match(name)
        is_removed = match and match["prefix"] in layer_prefixes and int(match["index"]) in removed_layers
        if not is_removed:
            extra_keys[f"extra/{name}"] = key

    stored_layout = SourceLayout.read(source)
    if stored_layout is None:
        return SourceTensors(layout, extra_keys)
    # The source is a run's checkpoint. Its layout stays valid for the tensors that this model keeps.
    for source_name, name in list(stored_layout.iterate_references()):
        is_retained = name in model_names or f"extra/{name}" in extra_keys
        is_untied = source_name in source.metadata.aliases and source_name in model_names
        if is_untied or not is_retained:
            stored_layout.remove(source_name)
    return SourceTensors(stored_layout, extra_keys)


def _match_names(
    source: Checkpoint, model_names: Collection[str], aliases: Mapping[str, str]
) -> tuple[SourceLayout, set[str]]:
    renamed: dict[str, str] = {}
    for name in model_names:
        if source_name := hf.find_stored_name(source, name):
            renamed[source_name] = name
    return SourceLayout(renamed), set(renamed)


def _add_tied_copies(
    source: Checkpoint,
    layout: SourceLayout,
    used_names: set[str],
    model_names: Collection[str],
    aliases: Mapping[str, str],
) -> None:
    """Maps a tied weight that the source stores under its second name to the trained tensor, not to a stale copy."""
    pickled_aliases = source.pickled_aliases if isinstance(source, hf.HFCheckpoint) else {}
    for alias, name in aliases.items():
        source_name = hf.find_stored_name(source, alias)
        if source_name and source_name not in used_names:
            layout.renamed[source_name] = name
            used_names.add(source_name)
    for alias, source_name in pickled_aliases.items():
        if alias not in model_names and (source_name in layout.renamed or source_name not in used_names):
            layout.renamed[alias] = layout.renamed.setdefault(source_name, source_name)
    # A model for another task has no such head, but the head stays tied to the embedding that is trained.
    if hf.ties_word_embeddings(source.metadata.model_config or {}):
        for head, source_name in hf.find_tied_copies(source, used_names).items():
            if source_name in layout.renamed:
                layout.renamed[head] = layout.renamed[source_name]
                used_names.add(head)


def _get_layer_count(config: Mapping[str, Any]) -> int:
    text_config = config.get("text_config") or config
    counts = (text_config.get(key) for key in _LAYER_COUNT_KEYS)
    return next((count for count in counts if isinstance(count, int)), 0)
