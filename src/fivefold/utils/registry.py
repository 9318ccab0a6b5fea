"""Named extension points. A registry holds the built-in implementations and those that a user's code registers.

`run_ranks` sends the user's registrations to the ranks that it starts. A lookup never imports a module that a run file
or a checkpoint names.
"""

import difflib
import importlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fivefold.utils.errors import UserError

Registrations = dict[str, dict[str, Any]]
"""Entries by registry kind, then by name."""

_local_registrations: Registrations = defaultdict(dict)
# Separate from the local ones, because a rank may also import the module that made a registration.
_inherited_registrations: Registrations = defaultdict(dict)


class Registry[Entry](Mapping[str, Entry]):
    """A read-only mapping with `register`. `kind`, such as "model family", must be unique among registries."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._builtin_loaders: dict[str, Callable[[], Entry]] = {}

    def register_builtin(self, name: str, entry: Entry) -> None:
        """Add an entry that every process registers on import, so that it is not sent to the ranks."""
        self._builtin_loaders[name] = lambda: entry

    def register_lazy_builtin(self, name: str, load_entry: Callable[[], Entry]) -> None:
        """Like `register_builtin`, for an entry that imports torch. Each lookup calls `load_entry`; `in` does not."""
        self._builtin_loaders[name] = load_entry

    def register(self, name: str, entry: Entry, *, replace: bool = False) -> None:
        """Add a user's entry, which cloudpickle must be able to serialize. A built-in name cannot be replaced."""
        if not isinstance(name, str) or not name:
            raise UserError(f"the name of a {self.kind} must be a non-empty string, not {name!r}")
        if name in self._builtin_loaders:
            raise UserError(f"{self.kind} '{name}' is built in; register yours under another name")
        entries = _local_registrations[self.kind]
        if name in entries and not replace:
            raise UserError(f"{self.kind} '{name}' is already registered; pass replace=True to replace it")
        entries[name] = entry

    def unregister(self, name: str) -> None:
        """Remove an entry that `register` added."""
        del _local_registrations[self.kind][name]

    def get_entry(self, name: str) -> Entry:
        """Like `registry[name]`, but an unknown name raises UserError with the registered names."""
        if name in self:
            return self[name]
        close_names = difflib.get_close_matches(str(name), list(self), n=1)
        suggestion = f" (did you mean '{close_names[0]}'?)" if close_names else ""
        raise UserError(f"{self.kind} '{name}' is not registered{suggestion}; these are: {', '.join(self)}")

    def _get_user_entries(self) -> dict[str, Entry]:
        return _local_registrations[self.kind] | _inherited_registrations[self.kind]

    def __getitem__(self, name: str) -> Entry:
        if name in self._builtin_loaders:
            return self._builtin_loaders[name]()
        return self._get_user_entries()[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._builtin_loaders or name in self._get_user_entries())

    def __iter__(self) -> Iterator[str]:
        return iter(self._builtin_loaders | self._get_user_entries())

    def __len__(self) -> int:
        return len(self._builtin_loaders | self._get_user_entries())


def export_registrations() -> Registrations:
    """Return the user's entries in all registries."""
    kinds = [*_local_registrations, *_inherited_registrations]
    return {kind: _local_registrations[kind] | _inherited_registrations[kind] for kind in kinds}


def inherit_registrations(registrations: Registrations) -> None:
    """Add the entries that `export_registrations` returned in the parent process."""
    for kind, entries in registrations.items():
        _inherited_registrations[kind].update(entries)


def import_plugin(plugin: str) -> None:
    """Import a module, given its name or the path of a .py file, so that its registrations run."""
    if not plugin.endswith(".py"):
        if not all(component.isidentifier() for component in plugin.split(".")):
            raise UserError(f"--plugin {plugin}: expected a module name or the path of a .py file")
        try:
            importlib.import_module(plugin)
        except ModuleNotFoundError as error:
            raise UserError(f"--plugin {plugin}: {error}") from None
        return
    path = Path(plugin).resolve()
    if not path.is_file():
        raise UserError(f"--plugin {plugin}: no such file")
    if "." in path.stem:
        raise UserError(f"--plugin {plugin}: a module's file name cannot contain a dot before .py")
    # Ranks inherit sys.path. Appending keeps the directory's other files from shadowing installed packages.
    sys.path.append(str(path.parent))
    module_file = getattr(importlib.import_module(path.stem), "__file__", None)
    if module_file is None or Path(module_file).resolve() != path:
        raise UserError(f"--plugin {plugin}: another module is named '{path.stem}'; rename the file")
