import functools
import gc
import itertools
import os
import re
import tomllib
from pathlib import Path

import pytest
import torch

from fivefold.utils.garbage_collection import raise_gc_threshold

raise_gc_threshold()

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and torch.compile imports Triton

PYPROJECT_PATH = Path(__file__).resolve().parents[1] / "pyproject.toml"
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption(
        "--require-dependencies",
        action="store_true",
        help="fail instead of skipping when a package that `make test` installs cannot be imported",
    )


@functools.cache
def get_missing_dependency_pattern():
    """Matches a skip reason that names something which `make test` installs or downloads."""
    project = tomllib.loads(PYPROJECT_PATH.read_text())["project"]
    requirements = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    names = [re.match(r"[\w-]+", requirement)[0] for requirement in requirements]
    names.append("triton")  # installed with torch
    return re.compile(rf"(needs|could not import) '?({'|'.join(names)})\b|from the hub", re.IGNORECASE)


def fail_if_dependency_is_missing(report, config):
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and config.getoption("--require-dependencies"):
        _, _, reason = report.longrepr
        if get_missing_dependency_pattern().search(reason):
            report.outcome = "failed"
            report.longrepr = f"--require-dependencies does not allow this skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return fail_if_dependency_is_missing(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return fail_if_dependency_is_missing(report, collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Peer libraries export a launcher's variables, and later tests would then run as ranks of a job."""
    try:
        return (yield)
    finally:
        for name in LAUNCHER_VARIABLES:
            os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    """Long test files start first, so that no worker runs alone at the end. The sort is stable."""
    items.sort(key=lambda item: item.get_closest_marker("schedule_first") is None)
    gc.freeze()  # imported modules live until the session ends


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report frozen objects as leaks


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the shared directory beside the checkout")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tokenized test data stays out of the user's cache."""
    os.environ["FIVEFOLD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def preloaded_supervisor():
    """Saves each multi-rank launch the import of torch. Commands in child processes still use the real launcher."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not torch.cuda.is_available():
            from training.process_helpers import run_preloaded_supervisor

            from fivefold.distributed import launch

            monkeypatch.setattr(launch, "run_supervisor", run_preloaded_supervisor)
        yield


@pytest.fixture
def reuse_freed_memory():
    """The trainer's allocator settings, for tests with real models. They otherwise spend most time in page faults."""
    from fivefold.utils.allocator import retain_freed_memory

    with retain_freed_memory():
        yield
