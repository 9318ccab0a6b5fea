"""Cluster files: the device, the interconnect, and the efficiency that software reaches on both."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from fivefold.config.loader import format_validation_error, parse_yaml
from fivefold.config.section import ConfigSection, Fraction
from fivefold.utils.errors import UserError

GIB = 2**30
_BUILTIN_DIRECTORY = Path(__file__).parent / "clusters"
Efficiency = Annotated[float, Field(gt=0, le=1)]


class DeviceSpec(ConfigSection):
    name: str
    """A part of the device name that the driver reports."""
    kind: Literal["cuda", "cpu"] = "cuda"
    """The ranks of a `cpu` node share its memory and its cores."""
    memory_gib: PositiveFloat
    tflops: dict[Literal["fp32", "bf16", "fp16", "fp8"], PositiveFloat] = Field(min_length=1)
    """The dense peak for each natively supported precision. For a `cpu`, per core."""
    memory_gb_s: PositiveFloat
    host_gb_s: PositiveFloat = 25
    """Bandwidth to and from host memory."""
    price_per_hour: NonNegativeFloat | None = None


class NodeSpec(ConfigSection):
    devices: PositiveInt
    """Devices per node. For a `cpu`, cores."""
    count: PositiveInt | None = None
    """The number of nodes. Default: as many as a layout needs."""
    host_memory_gib: PositiveFloat
    link_gb_s: PositiveFloat
    """One device's intra-node send bandwidth in a large collective."""
    link_us: NonNegativeFloat = 2
    """A collective's latency per participating rank."""


class NetworkSpec(ConfigSection):
    gb_s: PositiveFloat
    """One device's share of its node's links, in one direction."""
    latency_us: NonNegativeFloat = 10
    """A collective's latency per participating rank."""
    stall_us: NonNegativeFloat = 50
    """The extra time of a blocking collective across two nodes. It grows with the square of the node count."""


class OverlapSpec(ConfigSection):
    """The fraction of each kind of communication that can overlap with computation."""

    tensor: Fraction = 0
    ring: Fraction = 0.9
    pipeline: Fraction = 0.5
    zero0: Fraction = 0.8
    zero1: Fraction = 0.8
    zero2: Fraction = 0.8
    """Also for stage 3."""


class SoftwareSpec(ConfigSection):
    matmul: Efficiency = 0.68
    """The fraction of `tflops` that large matmuls reach."""
    fp8_matmul: Efficiency | None = None
    """The same for fp8. Default: `matmul`."""
    attention: Efficiency = 0.4
    """The fraction of `tflops` that attention reaches, counting unmasked scores only."""
    memory: Efficiency = 0.7
    """The fraction of `memory_gb_s` that kernels reach."""
    network: Efficiency = 0.8
    """The fraction of `network.gb_s` that collectives reach."""
    logit_bytes: NonNegativeFloat = 12
    """Memory traffic for each logit."""
    accumulation_bytes: NonNegativeFloat = 10
    """Memory traffic for each weight, to add a 16-bit matmul's gradient to the fp32 one."""
    fp8_cast_bytes: NonNegativeFloat = 0
    """Memory traffic for each element of an fp8 matmul's inputs and output gradient, to scale and cast it."""
    fp8_head_backward: bool = False
    """Whether the two matmuls of the head's backward pass are in fp8 too."""
    layer_us: NonNegativeFloat = 1500
    """The host's time to issue one layer's forward and backward passes."""
    graph_layer_us: NonNegativeFloat | None = None
    """`layer_us` when a CUDA graph replays the passes. Default: CUDA graphs are not used."""
    collective_us: NonNegativeFloat = 60
    """The host's time to issue one collective inside a layer."""
    pipeline_rank_us: NonNegativeFloat = 0
    """Added to `collective_us` per rank of the collective, if the pipeline spans nodes."""
    step_ms: NonNegativeFloat = 5
    straggler_ms: NonNegativeFloat = 0
    """The delay per micro-batch when one of the job's nodes is a straggler."""
    straggler_nodes: PositiveFloat = 64
    """The node count at which a job has a straggler with a probability of about 2/3."""
    crowded: Efficiency = 0.9
    """Above this memory utilization, the allocator frees and reallocates cached blocks in each step."""
    crowding: NonNegativeFloat = 0.2
    """The fraction that those retries add to the step time, reached at a utilization of `crowded` + 0.1."""
    runtime_gib: NonNegativeFloat = 3
    """Non-tensor memory per rank."""
    fragmentation: NonNegativeFloat = 0.04
    """Additional non-tensor memory, as a fraction of the tensor bytes."""
    overlap: OverlapSpec = Field(default_factory=OverlapSpec)


class ClusterSpec(ConfigSection):
    version: Literal[1] = 1
    name: str
    description: str = ""
    basis: str = "your own figures"
    """Where the numbers come from. `plan` prints it."""
    device: DeviceSpec
    node: NodeSpec
    network: NetworkSpec
    software: SoftwareSpec = Field(default_factory=SoftwareSpec)

    @property
    def is_cpu(self) -> bool:
        return self.device.kind == "cpu"

    def apply_overrides(self, changes: dict[str, Any]) -> Self:
        return self.model_validate(_merge_settings(self.model_dump(), changes))


ClusterLike = ClusterSpec | str | os.PathLike[str]


def list_builtin_clusters() -> list[str]:
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.yaml"))


@functools.cache
def load_builtin_cluster(name: str) -> ClusterSpec:
    return read_cluster(_BUILTIN_DIRECTORY / f"{name}.yaml")


def find_cluster_for_device(name: str) -> ClusterSpec | None:
    """Return the built-in data-sheet cluster whose device best matches `name`, as the driver reports it."""
    clusters = [load_builtin_cluster(key) for key in list_builtin_clusters() if key not in ("aws-p5", "cpu")]
    matches = [cluster for cluster in clusters if all(word in name for word in cluster.device.name.split())]
    return max(matches, key=lambda cluster: len(cluster.device.name), default=None)


def read_cluster(path: Path) -> ClusterSpec:
    """The file's `base` key names a built-in cluster that supplies the omitted keys."""
    try:
        settings = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read the cluster file {path}: {error.strerror}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a cluster file: it must hold keys such as 'base:' and 'device:'")
    settings = {"name": path.stem} | settings
    if (base := settings.pop("base", None)) is not None:
        if base not in list_builtin_clusters():
            raise UserError(f"{path}: base is {base!r}, but it must be one of {', '.join(list_builtin_clusters())}")
        inherited_settings = load_builtin_cluster(base).model_dump(exclude={"description"})
        inherited_settings["basis"] = f"your own changes to {base}"
        settings = _merge_settings(inherited_settings, settings)
    try:
        return ClusterSpec.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{path}: {format_validation_error(error)}") from None


def _merge_settings(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = settings | changes
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            merged[key] = _merge_settings(settings[key], value)
    return merged
