"""ZeRO's layout of parameters in flat buffers, and its partitioning across ranks. Used by the reader and the writer."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

ShapesByName = dict[str, tuple[int, ...]]


class FlatSpan(NamedTuple):
    """Elements [`start`, `start + length`) of a parameter are stored at `offset` in the flat buffer of `rank`."""

    rank: int
    offset: int
    start: int
    length: int


class FlatGroup:
    """Parameters that share one flat buffer, of `partition_size` elements, on each of `world_size` ranks.

    Stages 1 and 2 concatenate the parameters, with `gaps[i]` padding elements after parameter i, and partition the
    result. Stage 3 partitions each parameter separately.
    """

    def __init__(self, shapes: ShapesByName, world_size: int, stage: int, gaps: list[int] | None = None) -> None:
        self.shapes = shapes
        self.world_size = world_size
        self.stage = stage
        self.gaps = gaps or [0] * len(shapes)
        self.offsets: dict[str, int] = {}
        self.unpadded_size = 0
        for (name, shape), gap in zip(shapes.items(), self.gaps, strict=True):
            self.offsets[name] = self.unpadded_size
            self.unpadded_size += _get_stage3_shard_size(shape, world_size) if stage == 3 else math.prod(shape) + gap
        if stage in (1, 2):
            # The buffer is padded to a multiple of 2 * world_size elements.
            self.partition_size = 2 * -(-self.unpadded_size // (2 * world_size))
        else:
            self.partition_size = self.unpadded_size

    def iterate_spans(self, name: str, start: int = 0, stop: int | None = None) -> Iterator[FlatSpan]:
        """Yields the spans that store elements [`start`, `stop`) of the parameter `name`, in element order."""
        stop = math.prod(self.shapes[name]) if stop is None else stop
        if self.stage == 3:
            elements_per_rank = _get_stage3_shard_size(self.shapes[name], self.world_size)
            global_offset = 0
            local_offset = self.offsets[name]
        else:
            elements_per_rank = self.partition_size
            global_offset = self.offsets[name]
            local_offset = 0
        while start < stop:
            rank, index = divmod(global_offset + start, elements_per_rank)
            length = min(elements_per_rank - index, stop - start)
            yield FlatSpan(rank, local_offset + index, start, length)
            start += length

    def get_end_padding(self, rank: int) -> int:
        """The number of padding elements at the end of the buffer of `rank`, at stages 1 and 2."""
        return min(self.partition_size, max(0, (rank + 1) * self.partition_size - self.unpadded_size))


def _get_stage3_shard_size(shape: tuple[int, ...], world_size: int) -> int:
    """The number of elements of a parameter on each stage 3 rank, including padding."""
    return -(-math.prod(shape) // world_size)


def apply_round_robin(names: list[str], world_size: int) -> list[str]:
    return [name for rank in range(world_size) for name in names[rank::world_size]]


def undo_round_robin(names: list[str], world_size: int) -> list[str]:
    original_indices: list[int] = []
    for rank in range(world_size):
        original_indices.extend(range(rank, len(names), world_size))
    return [name for _, name in sorted(zip(original_indices, names, strict=True))]


def get_alignment_gaps(shapes: ShapesByName, itemsize: int) -> list[int]:
    """Padding after each parameter but the last: `parameter_alignment` aligns each one to 16 bytes."""
    gaps = [-math.prod(shape) % (16 // itemsize) for shape in shapes.values()]
    return [*gaps[:-1], 0]


def split_sub_groups(shapes: ShapesByName, world_size: int, sub_group_size: float) -> list[ShapesByName]:
    """Stage 3 starts a new flat group once the current one has at least `sub_group_size` elements per rank."""
    groups: list[ShapesByName] = []
    element_count = math.inf
    for name, shape in shapes.items():
        if element_count >= sub_group_size:
            groups.append({})
            element_count = 0
        groups[-1][name] = shape
        element_count += _get_stage3_shard_size(shape, world_size)
    return groups


def is_flat_option_enabled(config: dict[str, Any], stage: int, option: str) -> bool:
    """Whether `round_robin_gradients` or `parameter_alignment` takes effect under this DeepSpeed config.

    Stage 1 in bf16 with fp32 accumulation and no offload uses an optimizer class that ignores both.
    """
    zero_config = get_config_section(config, "zero_optimization")
    offloads_to_cpu = (
        get_config_section(zero_config, "offload_optimizer").get("device") == "cpu"
        or zero_config.get("cpu_offload") is True
    )
    accumulates_in_fp32 = get_config_section(config, "data_types").get("grad_accum_dtype") == "fp32"
    is_ignored = (
        stage == 1 and get_compute_dtype_name(config) == "bfloat16" and accumulates_in_fp32 and not offloads_to_cpu
    )
    return stage in (1, 2) and zero_config.get(option) is True and not is_ignored


def get_compute_dtype_name(config: dict[str, Any]) -> str | None:
    """The compute dtype that `config` enables, or None if that setting is "auto"."""
    dtypes_by_section = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}
    dtypes_by_enabled_value = {
        get_config_section(config, key).get("enabled"): dtype for key, dtype in dtypes_by_section.items()
    }
    return dtypes_by_enabled_value.get(True, None if "auto" in dtypes_by_enabled_value else "float32")


def get_config_section(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}
