import shutil
from pathlib import Path

import pytest

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "v0.1.0"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a copy of a tiny model, its data, and the completed run `chat` with its run file chat.json."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "work"))


@pytest.fixture
def train():
    import fivefold

    def train_model(output, step_count, *overrides):
        settings = [f"output={output}", f"steps={step_count}", "checkpoint.every=1", "monitor.enabled=false"]
        return fivefold.train(fivefold.load_config("chat.json", [*settings, *overrides]))

    return train_model
