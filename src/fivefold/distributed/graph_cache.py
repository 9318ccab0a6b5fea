"""CUDA graph cache: the capture policy, the memory check, and the comparison that verifies a replay."""

import gc
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from fivefold.distributed.graph_segments import CudaGraphPool
from fivefold.models.common.architecture import Architecture

_MAX_SIGNATURE_COUNT = 4096
_MEMORY_MARGIN = 1.15
_SAMPLE_COUNT = 1024
_FLOPS_PER_SECOND = 600e12
MAX_GRAPH_COUNT = 128


class GraphCache[G]:
    """Graphs by the signature of their inputs. One is captured when its signature occurs for the second time."""

    def __init__(self, device: torch.device) -> None:
        self.graphs: dict[Hashable, G] = {}
        self.is_disabled = False
        self._device = device
        self._signature_counts: Counter[Hashable] = Counter()
        self._pool: CudaGraphPool | None = None
        self._pool_byte_count = 0

    def count_signature(self, signature: Hashable) -> None:
        if len(self._signature_counts) >= _MAX_SIGNATURE_COUNT:
            self._signature_counts.clear()
        self._signature_counts[signature] += 1

    def should_capture(self, signature: Hashable, max_graph_count: int, reserved_byte_count: int = 0) -> bool:
        """`reserved_byte_count` is memory that the job has yet to allocate."""
        if self._signature_counts[signature] < 2 or len(self.graphs) >= max_graph_count:
            return False
        return self._has_memory_for(1 if self._pool else 2, reserved_byte_count)

    def capture(self, signature: Hashable, make_graph: Callable[[CudaGraphPool], G]) -> bool:
        """Returns false if `make_graph` failed."""
        try:
            if self._pool is None:
                gc.collect()
                torch.cuda.empty_cache()  # the allocator cannot release cached memory during capture
                self._pool = CudaGraphPool(self._device)
            reserved = torch.cuda.memory_reserved(self._device)
            self.graphs[signature] = make_graph(self._pool)
        except RuntimeError as error:
            self.disable(f"capture failed with {type(error).__name__}: {str(error).strip().partition('\n')[0]}")
            return False
        self._pool_byte_count += torch.cuda.memory_reserved(self._device) - reserved
        if not self._has_memory_for(1, 0):
            self.disable("their memory pool left too little device memory for uncaptured steps")
        return True

    def disable(self, reason: str) -> None:
        warnings.warn(f"CUDA graphs are off for the rest of this run: {reason}.", RuntimeWarning, stacklevel=1)
        self.is_disabled = True
        self.graphs.clear()
        self._pool = None

    def _has_memory_for(self, step_count: int, reserved_byte_count: int) -> bool:
        """Graphs keep a step's temporary tensors in their own pool, and an uncaptured step still needs as much."""
        allocated = torch.cuda.memory_allocated(self._device)
        temporary = torch.cuda.max_memory_allocated(self._device) - allocated
        cached = torch.cuda.memory_reserved(self._device) - self._pool_byte_count - allocated
        available = torch.cuda.mem_get_info(self._device)[0] + cached - reserved_byte_count
        return available >= step_count * temporary * _MEMORY_MARGIN


def estimate_layer_seconds(architecture: Architecture, shape: Sequence[int]) -> float:
    """An H100's time for one layer's forward and backward pass on a micro-batch of this shape, roughly."""
    return 72 * math.prod(shape) * architecture.hidden_size**2 / _FLOPS_PER_SECOND


def sample_elements(flat_tensors: Sequence[Tensor]) -> Tensor:
    """Sample about `_SAMPLE_COUNT` elements, as fp64 on the host. The stride is odd so that it visits every column."""
    stride = sum(len(tensor) for tensor in flat_tensors) // _SAMPLE_COUNT | 1
    return torch.cat([tensor[::stride] for tensor in flat_tensors]).cpu().double()


def find_different_sample(samples: Sequence[Tensor], references: Sequence[Tensor], tolerance: float) -> int | None:
    """Return the index of the first sample whose relative error exceeds `tolerance`, or None.

    Very small gradients are rounding noise, so each reference norm is clamped to at least 1% of the largest.
    """
    min_norm = 1e-2 * max((float(reference.norm()) for reference in references), default=0.0)
    for index, (sample, reference) in enumerate(zip(samples, references, strict=True)):
        if not (sample - reference).norm() <= tolerance * max(float(reference.norm()), min_norm):
            return index
    return None


def get_gradient_tolerance(uses_fp8: bool) -> float:
    """Some GPU sums have no fixed order, and each later rounding amplifies the difference up to its own size."""
    return 0.3 if uses_fp8 else 0.05
