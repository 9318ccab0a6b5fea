"""Rejects a stored format that is newer than this version supports."""

from fivefold.checkpoint.storage_path import StoragePath
from fivefold.utils.errors import UserError


def check_format_version(file: StoragePath, version: int, supported: int) -> None:
    if version > supported:
        raise UserError(f"{file} has format version {version}; this fivefold reads up to {supported}. Upgrade it.")
