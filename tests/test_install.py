"""A copy installed outside the checkout trains. It imports dependencies from this environment's site-packages."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import tiny
from training.process_helpers import read_metrics, write_run_file

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, origin):
    def run_checked(*arguments):
        env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        process = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs git and a checkout")
    venv.create(tmp_path / "venv")
    python, site_packages = tmp_path / "venv/bin/python", next(tmp_path.glob("venv/lib/*/site-packages"))
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run_checked("git", "clone", "--quiet", "--config", "advice.detachedHead=false", ROOT, "clone")
    source = f"git+{(tmp_path / 'clone').as_uri()}"
    if origin == "wheel":
        run_checked(sys.executable, "-m", "build", "--wheel", "--no-isolation", "clone")
        source = shutil.move(next(tmp_path.glob("clone/dist/*.whl")), tmp_path)
    offline_options = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"
    run_checked(python, "-m", "pip", "install", *offline_options, source)
    shutil.rmtree(tmp_path / "clone")
    assert run_checked(python, "-c", "import fivefold; print(fivefold.__file__)").startswith(str(site_packages))
    config = tiny.make_run_config(tmp_path, parallel={"dp": 2})
    run_checked(tmp_path / "venv/bin/fivefold", "train", write_run_file(config))
    assert read_metrics(config)[-1] < read_metrics(config)[0]
