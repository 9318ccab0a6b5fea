"""Full tensors that are assembled from their shards on read, and the per-rank record that the readers return."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fivefold.checkpoint.formats.deepspeed.flat_layout import FlatGroup
from fivefold.checkpoint.formats.torch_reader import FileTensor, verify_records

FP32 = np.dtype("float32")
ADAM_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
_SAMPLE_SIZE = 4096


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_into: Callable[[np.ndarray, int, bool], None]
    """`read_into(out, start, verify)` fills the 1-D `out` from element `start`. `verify` enables checksums."""

    def read(self, start: int = 0, stop: int | None = None, verify: bool = True) -> np.ndarray:
        stop = math.prod(self.shape) if stop is None else stop
        out = np.empty(stop - start, self.dtype)
        self.read_into(out, start, verify)
        return out

    def read_sample(self, start: int = 0, length: int | None = None) -> np.ndarray:
        """Reads at most `_SAMPLE_SIZE` of `length` elements. Skips the checksum, which would read the entire shard."""
        length = math.prod(self.shape) if length is None else length
        return self.read(start, start + min(length, _SAMPLE_SIZE), verify=False)


def make_lazy_tensor(
    tensor: FileTensor, dtype: np.dtype[Any] | None = None, shape: Sequence[int] | None = None
) -> LazyTensor:
    """Wraps an unsharded tensor, optionally with another `dtype` or `shape`."""
    shape = tensor.shape if shape is None else tuple(shape)
    if math.prod(shape) != tensor.size:
        raise ValueError(f"a tensor has {tensor.size} elements where the shape {shape} is expected")
    return LazyTensor(shape, dtype or tensor.dtype, tensor.read_into)


def join_partitions(group: FlatGroup, name: str, buffers: Sequence[FileTensor]) -> LazyTensor:
    """The parameter `name`, or one of its moments, assembled from `buffers`: one flat buffer per rank."""

    def read_into(out: np.ndarray, start: int, verify: bool) -> None:
        spans = list(group.iterate_spans(name, start, start + len(out)))
        if verify:
            verify_records(buffers[span.rank].record for span in spans)
        for span in spans:
            destination = out[span.start - start :][: span.length]
            buffers[span.rank].read_into(destination, span.offset, verify)

    return LazyTensor(group.shapes[name], FP32, read_into)


def matches_after_rounding(master: np.ndarray, weight: np.ndarray) -> bool:
    """Whether `master`, rounded to the dtype of `weight`, is bitwise equal to `weight`."""
    with np.errstate(over="ignore"):
        return master.astype(weight.dtype).tobytes() == weight.tobytes()


@dataclass
class ModelParallelPartition:
    """The state of one model-parallel rank, with its ZeRO shards merged."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    parameter_order: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    frozen_names: list[str] = field(default_factory=list)
    param_groups: list[dict[str, Any]] = field(default_factory=list)
    update_count: int = 0
    loss_scale: float | None = None
    notes: list[str] = field(default_factory=list)

    def inspect_optimizer_state(self, state: dict[str, Any]) -> bool:
        """Returns whether one parameter's `state` has Adam's moments. Lists its other tensors in `self.notes`."""
        tensor_keys = sorted(key for key, value in state.items() if isinstance(value, FileTensor) and value.shape)
        ignored_keys = [key for key in tensor_keys if key not in ADAM_MOMENT_KEYS]
        note = f"Only Adam's moments are read. This optimizer state is left behind: {', '.join(ignored_keys)}."
        if ignored_keys and note not in self.notes:
            self.notes.append(note)
        return all(kind in state for kind in ADAM_MOMENT_KEYS)


def parse_step_count(step: Any) -> int:
    """torch's Adam stores `step` as a tensor, and DeepSpeed's as an int."""
    return int(step.item() if isinstance(step, FileTensor) else step)
