"""Records the tensor names of a run's source model, so that an export restores every tensor under its source name.

A checkpoint stores the model's tensors under the model's names. Source tensors that the model does not use, such as a
vision tower or a pooler, are stored as `extra/NAME`. Where the names differ, the asset `source_layout.json` maps them.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fivefold.checkpoint import tensor_ops
from fivefold.checkpoint.format_version import check_format_version
from fivefold.checkpoint.storage_path import StoragePath
from fivefold.checkpoint.view import Checkpoint, Region, TensorInfo

SOURCE_LAYOUT_FILE = "source_layout.json"
VERSION = 1
WEIGHT_KINDS = ("param", "buffer", "extra")


class TensorSlice(NamedTuple):
    """A block of a model tensor, reshaped to `shape`."""

    name: str
    bounds: list[list[int]]
    """Start and stop in each dimension of the model tensor."""
    shape: list[int]
    transposed: bool
    """Whether the last two dimensions are swapped after reshaping."""


class TensorConcatenation(NamedTuple):
    """A source tensor that is the concatenation of `slices` along `dim`, such as one expert of a stacked weight."""

    shape: list[int]
    dim: int
    slices: list[TensorSlice]


@dataclass
class SourceLayout:
    """Both mappings are keyed by source name. A model tensor that neither refers to keeps its own name."""

    renamed: dict[str, str] = field(default_factory=dict)
    assembled: dict[str, TensorConcatenation] = field(default_factory=dict)
    architectures: list[str] | None = None
    """The source's model classes, if the run trained only a submodel of them."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self | None:
        data = checkpoint.read_assets().get(SOURCE_LAYOUT_FILE)
        if data is None:
            return None
        location = StoragePath.from_url(checkpoint.path)
        with location.wrap_parse_errors():
            stored = json.loads(data)
            check_format_version(location, stored["version"], VERSION)
            assembled = {
                name: TensorConcatenation(shape, dim, [TensorSlice(*entry) for entry in slices])
                for name, (shape, dim, slices) in stored["assembled"].items()
            }
            return cls(dict(stored["renamed"]), assembled, stored["architectures"])

    def to_assets(self) -> dict[str, bytes]:
        """Empty if the source's names are the model's."""
        reference_counts = Counter(self.renamed.values())
        renamed = {
            source_name: name
            for source_name, name in self.renamed.items()
            if source_name != name or reference_counts[name] > 1
        }
        if not (renamed or self.assembled or self.architectures):
            return {}
        stored = {
            "version": VERSION,
            "renamed": renamed,
            "assembled": self.assembled,
            "architectures": self.architectures,
        }
        return {SOURCE_LAYOUT_FILE: json.dumps(stored, separators=(",", ":")).encode()}

    def iterate_references(self) -> Iterator[tuple[str, str]]:
        """Yields (source name, model name) pairs."""
        yield from self.renamed.items()
        for source_name, assembly in self.assembled.items():
            for tensor_slice in assembly.slices:
                yield source_name, tensor_slice.name

    def remove(self, source_name: str) -> None:
        self.renamed.pop(source_name, None)
        self.assembled.pop(source_name, None)


def restore_source_names(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a view of the checkpoint's weights under the names of its source model."""
    layout = SourceLayout.read(checkpoint)
    return _SourceNamedCheckpoint(checkpoint, layout) if layout else checkpoint


class _SourceNamedCheckpoint(Checkpoint):
    def __init__(self, checkpoint: Checkpoint, layout: SourceLayout) -> None:
        self.format = checkpoint.format
        self.path = checkpoint.path
        self.notes = checkpoint.notes
        self.metadata = checkpoint.metadata
        if layout.architectures and self.metadata.model_config:
            config = self.metadata.model_config | {"architectures": layout.architectures}
            self.metadata = replace(self.metadata, model_config=config)
        self._checkpoint = checkpoint
        self._layout = layout
        self._keys = {key.partition("/")[2]: key for key in checkpoint.tensors if key.startswith(WEIGHT_KINDS)}

        references = list(layout.iterate_references())
        referenced_names = {name for _, name in references}
        self.tensors = {
            key: checkpoint.tensors[key] for name, key in self._keys.items() if name not in referenced_names
        }
        with StoragePath.from_url(checkpoint.path).wrap_parse_errors():
            for source_name, name in references:
                key = self._keys[name]
                info = checkpoint.tensors[key]
                if assembly := layout.assembled.get(source_name):
                    info = TensorInfo(tuple(assembly.shape), info.dtype)
                kind = key.partition("/")[0]
                self.tensors[f"{kind}/{source_name}"] = info

    def read(self, key: str, region: Region | None = None) -> np.ndarray:
        source_name = key.partition("/")[2]
        assembly = self._layout.assembled.get(source_name)
        if assembly is None:
            name = self._layout.renamed.get(source_name, source_name)
            return self._checkpoint.read(self._keys[name], region)
        arrays = [self._read_slice(tensor_slice) for tensor_slice in assembly.slices]
        values = np.concatenate(arrays, assembly.dim).reshape(assembly.shape)
        return values[tensor_ops.resolve_region(region, values.shape)]

    def _read_slice(self, tensor_slice: TensorSlice) -> np.ndarray:
        region = tuple(slice(start, stop) for start, stop in tensor_slice.bounds)
        values = self._checkpoint.read(self._keys[tensor_slice.name], region).reshape(tensor_slice.shape)
        return values.swapaxes(-1, -2) if tensor_slice.transposed else values

    def read_assets(self) -> dict[str, bytes]:
        return {name: data for name, data in self._checkpoint.read_assets().items() if name != SOURCE_LAYOUT_FILE}
