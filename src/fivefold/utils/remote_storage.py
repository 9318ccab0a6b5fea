"""Opens fsspec file systems with retries for transient errors, and classifies the errors that they raise."""

import functools
import sys
from typing import Any

from fivefold.utils.errors import check_url_credentials

_BUCKET_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "abfs", "az"}
_TRANSIENT_ERROR_CODES = {"RequestTimeout", "OperationAborted"}
_CLIENT_ERROR_CLASSES = {"botocore.exceptions": ("BotoCoreError", "ClientError"), "aiohttp": ("ClientError",)}


def open_filesystem(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of `url`, and the path within it."""
    import fsspec

    check_url_credentials(url)
    filesystem, path = fsspec.url_to_fs(url)
    if "s3fs" in sys.modules:
        _enable_s3_retries()
    return filesystem, path


def has_buckets(filesystem: Any) -> bool:
    """Whether this is an object store, where `makedirs` does nothing but create the bucket."""
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    return not _BUCKET_PROTOCOLS.isdisjoint(protocols)


def get_storage_error_types(*other_types: type[Exception]) -> tuple[type[Exception], ...]:
    """OSError, `other_types`, and the client libraries' errors that fsspec passes on, such as missing credentials."""
    error_types: list[type[Exception]] = [OSError, *other_types]
    for module_name, class_names in _CLIENT_ERROR_CLASSES.items():
        if module := sys.modules.get(module_name):
            error_types += [getattr(module, class_name) for class_name in class_names]
    return tuple(error_types)


def describe_storage_error(error: Exception) -> str:
    """Returns the cause in one line, with no final period."""
    description = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(description.split()).rstrip(".")


@functools.cache
def _enable_s3_retries() -> None:
    """s3fs retries single requests, parts of an upload included, but by default no 5xx reply except SlowDown."""
    import s3fs.core

    previous_handler = s3fs.core.CUSTOM_ERROR_HANDLER
    s3fs.core.set_custom_error_handler(lambda error: _is_transient_s3_error(error) or previous_handler(error))


def _is_transient_s3_error(error: Exception) -> bool:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code")
        is_server_error = status >= 500 and status != 501
        return is_server_error or status in (408, 429) or code in _TRANSIENT_ERROR_CODES
    return isinstance(error, exceptions.ConnectionError) and not isinstance(error, exceptions.SSLError)
