"""The destination of a conversion: checks that it may be replaced, and replaces it once the new files are on disk."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fivefold.checkpoint.output_lock import LOCK_FILE_NAMES, lock_output_directory
from fivefold.checkpoint.storage_path import StoragePath, is_index_file
from fivefold.utils.errors import UserError

_RUN_ENTRY = re.compile(r"checkpoints|tensorboard|rollbacks\.json|(metrics|signals|events)\.jsonl|\.lock|\.lease")
_IGNORED_ENTRY = re.compile(r"lost\+found|\..+\.[0-9a-f]{8}\.(partial|replaced)")
"""A new file system's own directory, and the temporary directories of conversions."""


def resolve_destination(destination: StoragePath) -> StoragePath:
    """Follows a symbolic link, unless that would replace files which the user has not named."""
    if not destination.is_symlink():
        return destination
    resolved = StoragePath(os.path.realpath(destination.path))
    if _has_content(resolved):
        raise UserError(
            f"{destination} is a symbolic link to {resolved}, which exists already. To replace that, pass it as the "
            "destination with --force. To keep it, remove the link."
        )
    return resolved


def check_replaceable(destination: StoragePath, force: bool) -> None:
    """Raises if `destination` has content and `force` is false, or if a running job writes to it."""
    if not force and _has_content(destination):
        raise UserError(f"{destination} exists already. Pass --force to replace it.")
    for output in [*_find_enclosing_outputs(destination), *_find_contained_outputs(destination)]:
        try:
            with lock_output_directory(output):
                pass
        except UserError as error:
            raise UserError(f"Cannot replace {destination}. {error}") from error


def _list_entries(directory: StoragePath) -> list[str]:
    return [name for name in directory.list_names() if not _IGNORED_ENTRY.fullmatch(name)]


def _has_content(location: StoragePath) -> bool:
    return location.is_file() or bool(_list_entries(location))


def _find_enclosing_outputs(destination: StoragePath) -> Iterator[StoragePath]:
    """Yields each job output that `destination` is a checkpoint or a log of."""
    entry = StoragePath(os.path.realpath(destination.path)) if destination.is_local else destination
    while entry.parent != entry:
        if _RUN_ENTRY.fullmatch(entry.name) and not LOCK_FILE_NAMES.isdisjoint(entry.parent.list_names()):
            yield entry.parent
        entry = entry.parent


def _find_contained_outputs(destination: StoragePath) -> list[StoragePath]:
    return [file.parent for file in destination.list_files() if file.name in LOCK_FILE_NAMES]


@contextmanager
def stage_replacement(destination: StoragePath, is_directory: bool) -> Iterator[StoragePath]:
    """Yields a temporary location, whose content replaces `destination` if the block succeeds.

    An existing local directory is kept and its entries are replaced, since it may be a mount point.
    """
    is_in_place = is_directory and destination.is_local and os.path.isdir(destination.path)
    parent = destination if is_in_place else destination.parent
    stem = f".{destination.name[:100]}.{os.urandom(4).hex()}"
    staging = parent / f"{stem}.partial"
    backup = parent / f"{stem}.replaced"
    (staging if is_directory else parent).mkdir(durable=True)
    try:
        yield staging
        staging.sync_tree()
        if is_in_place:
            backup.mkdir()
            _replace_entries(destination, staging, backup)
        else:
            moves = [(destination, backup)] if destination.exists() else []
            _move_all([*moves, (staging, destination)], backup)
    finally:
        with suppress(UserError):
            staging.remove()
        if is_in_place:
            with suppress(OSError):
                os.rmdir(backup.path)  # only if it is empty
    parent.sync_directory()
    backup.remove()
    parent.sync_directory()


def _replace_entries(directory: StoragePath, staging: StoragePath, backup: StoragePath) -> None:
    """Index files are moved out first and in last, so a reader never finds one without its data files."""
    old_names = sorted(_list_entries(directory), key=is_index_file, reverse=True)
    new_names = sorted(staging.list_names(), key=is_index_file)
    moves = [(directory / name, backup / name) for name in old_names]
    moves += [(staging / name, directory / name) for name in new_names]
    _move_all(moves, backup)


def _move_all(moves: list[tuple[StoragePath, StoragePath]], backup: StoragePath) -> None:
    """Performs every (source, target) move, or undoes those that completed."""
    completed_moves = []
    try:
        for source, target in moves:
            source.rename(target)
            completed_moves.append((source, target))
    except BaseException as error:
        try:
            for source, target in reversed(completed_moves):
                source.remove()  # a failed move on an object store leaves some files
                target.rename(source)
        except UserError:
            raise UserError(f"{error} The destination's previous content is in {backup}.") from error
        raise
