"""Under `--require-dependencies`, a skip for a package that `make test` installs is a failure."""

import subprocess
import sys
from pathlib import Path

TEST_MODULES = {
    "test_module_level.py": 'import pytest\npytest.importorskip("peft")\n',
    "test_function_level.py": """
import pytest

def test_import():
    pytest.importorskip("torchao.float8")

@pytest.mark.skipif(True, reason="needs DeepSpeed")
def test_marker():
    pass

@pytest.mark.skipif(True, reason="needs a GPU")
def test_hardware():
    pass
""",
}
SCRIPT = """
import sys
import conftest, pytest
sys.modules.update(peft=None, torchao=None)
for options in ([], ["--require-dependencies"]):
    pytest.main(["-q", "--tb=no", "-rN", "--continue-on-collection-errors", *options], plugins=[conftest])
"""


def test_skip_for_an_installed_package_becomes_a_failure(tmp_path):
    for name, source in TEST_MODULES.items():
        (tmp_path / name).write_text(source)
    script = f"import sys; sys.path[:] = {[str(Path(__file__).parent), *sys.path]!r}\n{SCRIPT}"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    default_summary, strict_summary = (line for line in result.stdout.splitlines() if " skipped" in line)
    assert default_summary.startswith("4 skipped in")
    assert strict_summary.startswith("1 failed, 1 skipped, 2 errors in")
