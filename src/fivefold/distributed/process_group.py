"""Initializes and destroys the job's process group."""

import math
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fivefold.distributed.default_group import create_default_group
from fivefold.distributed.rank_info import RankInfo
from fivefold.distributed.watchdog import Watchdog
from fivefold.utils.errors import UserError

_EXIT_TIMEOUT_S = 10


@dataclass
class DistributedContext:
    """The state of a rank that has joined the process group."""

    rank_info: RankInfo
    device: torch.device
    job_token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Identical on all ranks, and regenerated at every launch."""
    wait_context: AbstractContextManager[None] = field(default_factory=nullcontext)
    store: dist.Store | None = None
    _main_process_wait_count: int = 0

    def wait_for_main_process(self) -> None:
        """Blocks until rank 0 calls this too. Collective call.

        `parallel.timeout_s` does not apply, since rank 0 may be verifying or moving a checkpoint of any size. The
        watchdog still detects its death.
        """
        if self.store is None:
            return
        self._main_process_wait_count += 1
        key = f"main-process-ready/{self._main_process_wait_count}"
        with suppress(RuntimeError):  # the watchdog reports a lost store
            if self.rank_info.rank == 0:
                self.store.set(key, "")
            elif not self.store.check([key]):
                _wait_for_key(self.store, key)

    def broadcast_object[R](self, compute_value: Callable[[], R]) -> R:
        """Call `compute_value` on rank 0 only, and return its result on every rank. Collective call."""
        objects: list[Any] = [compute_value() if self.rank_info.rank == 0 else None]
        self.wait_for_main_process()
        if self.rank_info.world_size > 1:
            with self.wait_context:
                dist.broadcast_object_list(objects, 0, device=torch.device("cpu"))
        return objects[0]


@contextmanager
def init_distributed_context(
    rank_info: RankInfo, group_size: int, device_name: str, timeout_s: float
) -> Iterator[DistributedContext | None]:
    """Form the process group from the first `group_size` ranks. Spare ranks block until the job ends, then get None."""
    device = choose_device(device_name, rank_info)
    if rank_info.world_size == 1:
        yield DistributedContext(rank_info, device)
        return
    timeout = timedelta(seconds=max(timeout_s, 60))
    try:
        root_store, _, _ = next(
            dist.rendezvous(rank_info.store_address, rank_info.rank, rank_info.world_size, timeout=timeout)
        )
        token = _exchange_job_token(root_store, rank_info, timeout)
    except RuntimeError as error:
        raise UserError(
            f"rank {rank_info.rank} could not join the job at {rank_info.store_address}: {str(error).splitlines()[0]}"
        ) from None
    store = dist.PrefixStore(token, root_store)
    if rank_info.rank >= group_size:
        try:
            _wait_for_key(store, "finished")
        except RuntimeError:
            raise UserError(f"rank {rank_info.rank}, a spare, lost its connection to the job") from None
        _wait_for_exit(store, rank_info)
        yield None
        return
    watchdog = Watchdog(store, rank_info.rank, group_size, timeout_s)
    try:
        with watchdog:
            # The backend's timeout is doubled so that the watchdog, which can name the failed rank, fires first.
            create_default_group(store, rank_info.rank, group_size, 2 * timeout, use_cuda=device.type != "cpu")
        yield DistributedContext(rank_info, device, token, watchdog, store)
        # A store barrier, not a collective: a gloo thread that frees a tensor during interpreter exit aborts.
        with watchdog:
            _arrive_at_barrier(store, "finished", group_size)
            _wait_for_key(store, "finished")
    finally:
        watchdog.stop()
    dist.destroy_process_group()
    _wait_for_exit(store, rank_info)


def _wait_for_exit(store: dist.Store, rank_info: RankInfo) -> None:
    # Rank 0 may host the store, so it exits last. It may exit before it has replied to this request.
    with suppress(RuntimeError):
        _arrive_at_barrier(store, "left", rank_info.world_size)
    if rank_info.rank == 0:
        _wait_for_key(store, "left", _EXIT_TIMEOUT_S)


def _arrive_at_barrier(store: dist.Store, key: str, expected_count: int) -> None:
    if store.add(f"{key}/count", 1) == expected_count:
        store.set(key, "")


def _wait_for_key(store: dist.Store, key: str, timeout_s: float = math.inf) -> None:
    """Poll for `key`, because a blocking wait would lock the watchdog out of the store."""
    deadline = time.monotonic() + timeout_s
    poll_interval_s = 0.02
    while time.monotonic() < deadline:
        time.sleep(poll_interval_s)
        if store.check([key]):
            return
        poll_interval_s = min(0.5, 1.2 * poll_interval_s)


def choose_device(device_name: str, rank_info: RankInfo) -> torch.device:
    # Under XLA, PyTorch stays on the CPU and JAX transfers the data to its devices.
    if device_name in ("cpu", "xla") or (device_name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if not gpu_count:
        raise UserError("device is cuda, but PyTorch finds no GPU")
    is_gpu_bound = gpu_count == 1 and "SLURM_PROCID" in os.environ  # srun can make a single GPU visible to each task
    if rank_info.local_rank >= gpu_count and not is_gpu_bound:
        raise UserError(
            f"this host runs {rank_info.local_world_size} ranks but has {gpu_count} GPUs; "
            "set device: cpu to try the layout"
        )
    torch.cuda.set_device(rank_info.local_rank % gpu_count)
    return torch.device("cuda", rank_info.local_rank % gpu_count)


def _exchange_job_token(store: dist.Store, rank_info: RankInfo, timeout: timedelta) -> str:
    """Return rank 0's random token on every rank.

    A launcher's store keeps stale keys across restarts, so each rank accepts only a reply to its own new nonce.
    """
    nonce = uuid.uuid4().hex
    if rank_info.rank:
        store.set(f"fivefold/question/{rank_info.rank}", nonce)
        token = store.get(f"fivefold/reply/{nonce}").decode()
        store.set(f"fivefold/{token}/{rank_info.rank}", "")
        return token
    missing_ranks = list(range(1, rank_info.world_size))
    deadline = time.monotonic() + timeout.total_seconds()
    while missing_ranks := [rank for rank in missing_ranks if not store.check([f"fivefold/{nonce}/{rank}"])]:
        if time.monotonic() > deadline:
            raise UserError(
                f"rank {', '.join(map(str, missing_ranks[:8]))} did not join within {timeout.total_seconds():g} s"
            )
        for rank in missing_ranks:
            key = f"fivefold/question/{rank}"
            if store.check([key]):
                store.set(f"fivefold/reply/{store.get(key).decode()}", nonce)
        time.sleep(0.02)
    return nonce
