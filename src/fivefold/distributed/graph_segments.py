"""CUDA graphs that stop at each collective: a recording is a list of graphs and of host operations between them.

Collectives stay ordinary calls, so the watchdog and NCCL's own timeout see them, and a rank that replays a recording
can work with ranks that do not. Nothing runs during capture, collectives included.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_capturing_graph = ContextVar["SegmentedGraph | None"]("capturing", default=None)


class CudaGraphPool:
    """The stream and memory that a set of recordings share. They must run one at a time, and keep no tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with torch.cuda.stream(self._stream):  # cuBLAS allocates a workspace for each stream, and keeps it
            matrix = torch.zeros(16, 16, dtype=torch.float16, device=device)
            torch.addmm(matrix[0], matrix, matrix @ matrix)
        self._stream.synchronize()

    def use_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def begin_segment(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # Other threads may use CUDA meanwhile: the checkpoint writer does, and NCCL's watchdog.
        self._graphs[-1].capture_begin(self._handle, capture_error_mode="thread_local")

    def end_segment(self) -> Callable[[], None] | None:
        """Returns the function that replays it, or None if it has no kernel."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._graphs[-1].capture_end()
        is_empty = any("Graph is empty" in str(warning.message) for warning in caught)
        return None if is_empty else self._graphs[-1].replay

    def abort_segment(self) -> None:
        with suppress(RuntimeError):
            self.end_segment()
            return
        # An invalidated capture raises before it has released the allocator and the random number generator.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._handle)
        # An empty capture resets the generator. It needs a new pool handle: in torch 2.11 the pinned memory allocator
        # still records to the old one, so `capture_begin` would raise.
        self._handle = torch.cuda.graph_pool_handle()
        with suppress(RuntimeError):
            self.begin_segment()
            self.end_segment()


class SegmentedGraph:
    def __init__(self, pool: CudaGraphPool) -> None:
        self._pool = pool
        self.operations: list[Callable[[], object]] = []

    @contextmanager
    def capture(self) -> Iterator[None]:
        with self._pool.use_stream():
            self._pool.begin_segment()
            token = _capturing_graph.set(self)
            try:
                yield
                self._end_segment()
            except BaseException:
                self._pool.abort_segment()
                raise
            finally:
                _capturing_graph.reset(token)

    def replay(self) -> None:
        for operation in self.operations:
            operation()

    def add_host_operation(self, operation: Callable[[], object]) -> None:
        self._end_segment()
        self.operations.append(operation)
        self._pool.begin_segment()

    def _end_segment(self) -> None:
        if replay := self._pool.end_segment():
            self.operations.append(replay)


def run_outside_graph(operation: Callable[[], object]) -> None:
    """Call `operation` immediately or, during capture, record it to be called at this point of every replay."""
    if graph := _capturing_graph.get():
        graph.add_host_operation(operation)
    else:
        operation()


def start_collective(
    start: Callable[..., list[Any]], tensors: Sequence[Tensor], wait_context: AbstractContextManager[None]
) -> list[Any]:
    """Return the work handles of `start(*tensors)`. During capture, return a single proxy handle."""
    graph = _capturing_graph.get()
    if graph is None:
        with wait_context:
            return start(*tensors)
    work = _RecordedWork(start, tensors, wait_context)
    graph.add_host_operation(work.start_on_replay)
    return [work]


class _RecordedWork:
    def __init__(
        self, start: Callable[..., list[Any]], tensors: Sequence[Tensor], wait_context: AbstractContextManager[None]
    ) -> None:
        self._start = start
        self._wait_context = wait_context
        self._aliases = [_make_weak_alias(tensor) for tensor in tensors]
        self._tensors = tensors
        """Until `wait`, so that no kernel captured in between is given their memory."""
        self._works: list[Any] = []

    def wait(self) -> None:
        self._tensors = ()
        run_outside_graph(self._wait_on_replay)

    def start_on_replay(self) -> None:
        with self._wait_context:
            self._works = self._start(*self._aliases)

    def _wait_on_replay(self) -> None:
        with self._wait_context:
            for work in self._works:
                work.wait()
        self._works = []


def _make_weak_alias(tensor: Tensor) -> Tensor:
    """Return a non-owning view of `tensor`: the pool may reuse its memory, and ZeRO-3's resizing does not affect it."""
    storage = tensor.untyped_storage()
    weak_storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(weak_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
