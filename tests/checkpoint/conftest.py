import fsspec
import pytest


@pytest.fixture
def memory_url(tmp_path):
    """URL of an empty directory on fsspec's in-memory file system, which simulates an object store."""
    url = f"memory://{tmp_path.name}"
    yield url
    if fsspec.filesystem("memory").exists(url):
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["local", "memory"])
def output(request, tmp_path, memory_url):
    return f"{tmp_path / 'run' if request.param == 'local' else memory_url + '/run'}"
