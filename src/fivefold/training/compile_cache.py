"""Substitutes a temporary directory for an unwritable compile cache, as on a read-only image. Does not import torch."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from fivefold.utils.logging_utils import get_logger

logger = get_logger(__name__)


_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def ensure_writable_compile_cache() -> Iterator[None]:
    """Enter before ranks start: importing torch's compiler creates the directory. Its default is a temporary one."""
    cache_directory = os.environ.get(_CACHE_VARIABLE)
    try:
        if cache_directory:
            os.makedirs(cache_directory, exist_ok=True)
            tempfile.TemporaryFile(dir=cache_directory).close()
        write_error = None
    except OSError as error:
        write_error = error.strerror
    if not cache_directory or not write_error:
        yield
        return
    logger.warning(
        f"Cannot write to {_CACHE_VARIABLE}, {cache_directory}: {write_error}. "
        "Compiled kernels will not be kept for the next run."
    )
    with tempfile.TemporaryDirectory(prefix="fivefold-", ignore_cleanup_errors=True) as temporary_directory:
        os.environ[_CACHE_VARIABLE] = temporary_directory
        try:
            yield
        finally:
            os.environ[_CACHE_VARIABLE] = cache_directory
