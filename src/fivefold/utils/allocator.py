"""Configures glibc's malloc to retain freed memory during a job, backed by huge pages.

Otherwise each large temporary is mapped, faulted in 4 KiB at a time and unmapped again.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# mallopt parameters, from malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 2**20
_MAX_RETAINED_BLOCK_BYTES = 1024 * _MIB


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_RETAINED_BLOCK_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _request_huge_pages(libc)
    try:
        yield
    finally:
        # The settings cannot be read back. glibc's dynamic thresholds reach these in a process that uses tensors.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.malloc_trim(0)


def _request_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap by untouched virtual memory, which uses no physical pages, and mark it MADV_HUGEPAGE."""
    # fork() fails if the heap exceeds physical memory, and strict overcommit (mode 2) charges for untouched pages.
    overcommit_path = Path("/proc/sys/vm/overcommit_memory")
    allows_overcommit = overcommit_path.exists() and overcommit_path.read_text().strip() != "2"
    reserved_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4 if allows_overcommit else 0
    block_size = _MAX_RETAINED_BLOCK_BYTES // 2
    block_count = min(reserved_bytes // block_size, 32)
    libc.malloc.restype = ctypes.c_void_p
    addresses = [address for _ in range(block_count) if (address := libc.malloc(block_size))]
    for address in addresses:
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), block_size, mmap.MADV_HUGEPAGE)
    for address in addresses:
        libc.free(ctypes.c_void_p(address))
