import sys
import threading

import pytest

from fivefold.distributed.launch import launch_local_ranks
from fivefold.utils.errors import UserError
from fivefold.utils.registry import Registry, import_plugin


@pytest.fixture
def registry():
    registry = Registry("test entry")
    registry.register_builtin("builtin", 1)
    yield registry
    for name in set(registry) - {"builtin"}:
        registry.unregister(name)


def test_duplicate_and_unknown_names_are_rejected(registry):
    registry.register("custom", 2)
    with pytest.raises(UserError, match="'custom' is already registered"):
        registry.register("custom", 3)
    with pytest.raises(UserError, match="'builtin' is built in"):
        registry.register("builtin", 3, replace=True)
    with pytest.raises(UserError, match="did you mean 'custom'"):
        registry.get_entry("custon")
    registry.register("custom", 3, replace=True)
    assert dict(registry) == {"builtin": 1, "custom": 3}


def test_entry_defined_in_main_reaches_the_ranks(registry):
    script_globals = {"__name__": "__main__"}
    exec("FACTOR = 3\ndef scale(value): return FACTOR * value", script_globals)
    registry.register("scale", script_globals["scale"])
    assert launch_local_ranks(lambda rank_info: Registry("test entry")["scale"](rank_info.world_size), 2) == 6


def test_unpicklable_entry_is_reported(registry):
    registry.register("lock", threading.Lock())
    with pytest.raises(UserError, match="a registered extension cannot be sent to the ranks"):
        launch_local_ranks(print, 2)


def test_plugin_file_is_imported(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from fivefold.utils.registry import Registry\nRegistry('test entry').register('plugin', 5)\n"
    for name in ("registry_test_plugin.py", "json.py"):
        (tmp_path / name).write_text(source)
    import_plugin(str(tmp_path / "registry_test_plugin.py"))
    assert registry["plugin"] == 5
    with pytest.raises(UserError, match="another module is named 'json'"):
        import_plugin(str(tmp_path / "json.py"))
    with pytest.raises(UserError, match="no such file"):
        import_plugin(str(tmp_path / "missing.py"))
