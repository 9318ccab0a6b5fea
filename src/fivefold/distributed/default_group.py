"""Creates torch.distributed's default process group, for the trainer and for `Engine`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from fivefold.distributed.rank_info import find_loopback_interface

_GLOO_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def create_default_group(
    rendezvous: dist.Store | str,
    rank: int,
    world_size: int,
    timeout: timedelta,
    use_cuda: bool,
    backend: str | None = None,
) -> None:
    """`rendezvous` is a store or an `init_method` URL. By default, gloo handles CPU tensors and NCCL CUDA tensors."""
    backend = backend or ("cpu:gloo,cuda:nccl" if use_cuda else "gloo")
    init_method = rendezvous if isinstance(rendezvous, str) else None
    store = None if isinstance(rendezvous, str) else rendezvous
    with _restrict_single_rank_to_loopback(world_size):
        dist.init_process_group(backend, init_method, timeout, world_size, rank, store)


@contextmanager
def _restrict_single_rank_to_loopback(world_size: int) -> Iterator[None]:
    """A group of one rank has no peer, so gloo need not listen on the network."""
    if world_size > 1:
        yield
        return
    previous_interface = os.environ.get(_GLOO_INTERFACE_VARIABLE)
    os.environ[_GLOO_INTERFACE_VARIABLE] = find_loopback_interface()
    try:
        yield
    finally:
        del os.environ[_GLOO_INTERFACE_VARIABLE]
        if previous_interface:
            os.environ[_GLOO_INTERFACE_VARIABLE] = previous_interface
