import json

import pytest

from fivefold.config import DataConfig
from fivefold.data import VocabularySpec, open_train_dataset, open_validation_dataset


class DatasetFactory:
    """Writes data files under `base_directory` and opens them as datasets, by default with the byte tokenizer."""

    def __init__(self, base_directory):
        self.directory = base_directory / "my data"
        self.cache_directory = base_directory / "cache"

    def write_file(self, name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def _build_arguments(self, size=257, eos=None, model="bytes", task="causal_lm", **settings):
        config = DataConfig(**{"cache_dir": self.cache_directory, "seq_len": 64, **settings})
        return config, VocabularySpec(size, eos, config.tokenizer or model, task)

    def open_train(self, source, seed=0, progress=False, **settings):
        return open_train_dataset(*self._build_arguments(train=source, **settings), seed, progress)

    def open_validation(self, source, **settings):
        return open_validation_dataset(*self._build_arguments(validation=source, **settings))

    def read_token_stream(self, source, **settings):
        sequences = self.open_validation(source, **settings)
        rows = sequences.read_rows(range(len(sequences)))
        return [
            token for row, length in zip(rows.input_ids.tolist(), rows.lengths, strict=True) for token in row[:length]
        ]

    def read_texts(self, source, **settings):
        text = bytes(0 if token == 256 else token for token in self.read_token_stream(source, **settings)).decode()
        return text.split("\0")[:-1]


@pytest.fixture
def data(tmp_path):
    return DatasetFactory(tmp_path)
