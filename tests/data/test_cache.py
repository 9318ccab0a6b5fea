"""The token cache: reuse, invalidation, concurrent builds and recovery after SIGKILL."""

import gzip
import os
import signal
import subprocess
import sys

import pytest

from fivefold.data import cache
from fivefold.data.file_discovery import DataFile
from fivefold.utils.errors import UserError

RANK_SCRIPT = """
import os, signal, sys
from fivefold.config import DataConfig
from fivefold.data import VocabularySpec, cache, open_train_dataset

def write(*arguments, write=cache.write_corpus):
    print("built", flush=True)
    scored = write(*arguments)
    if "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return scored

cache.write_corpus = write
config = DataConfig(train=sys.argv[1], cache_dir=sys.argv[2])
print(open_train_dataset(config, VocabularySpec(257, None, "bytes"), 0).fingerprint)
assert not {"torch", "transformers", "pyarrow", "tokenizers", "huggingface_hub"} & set(sys.modules)
"""


def test_exactly_one_rank_builds_the_cache_after_sigkill(data):
    path = data.write_file("a.txt", "some words " * 200_000)
    command = [sys.executable, "-c", RANK_SCRIPT, path, data.cache_directory]
    assert subprocess.run([*command, "kill"], capture_output=True).returncode == -signal.SIGKILL
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    output_words = [word for process in processes for word in process.communicate()[0].split()]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sorted(output_words) == sorted(["built", *[data.open_train(path).fingerprint] * 3])
    assert not list(data.cache_directory.glob("*/*.partial"))


def test_moved_file_and_changed_seq_len_reuse_the_cache(data, monkeypatch):
    original_fingerprint = data.open_train(data.write_file("a.txt", "some text")).fingerprint
    monkeypatch.setattr(cache, "write_corpus", None)
    assert data.open_train(data.write_file("moved/b.txt", "some text"), seq_len=7).fingerprint == original_fingerprint


def test_fingerprint_depends_only_on_content_and_weights(data):
    first_path, second_path = data.write_file("a.txt", "one"), data.write_file("b.txt", "two")

    def get_mixture_fingerprint(*weights, paths=(first_path, second_path), **settings):
        return data.open_train(
            [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)], **settings
        ).fingerprint

    assert (
        get_mixture_fingerprint(1, 3)
        == get_mixture_fingerprint(0.1, 0.3)
        == get_mixture_fingerprint(1, 3, paths=(data.write_file("a.csv", "text\none"), second_path))
    )
    assert (
        len(
            {
                get_mixture_fingerprint(1, 3),
                get_mixture_fingerprint(1, 2),
                get_mixture_fingerprint(1, 3, paths=(second_path, first_path)),
                get_mixture_fingerprint(1, 3, size=256),
            }
        )
        == 4
    )
    rows = [[{"input_ids": [1, 2, 3, 4]}], [{"input_ids": [1, 2]}, {"input_ids": [3, 4]}]]
    rows.append([{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, -100]}])
    assert len({data.open_train(data.write_file("c.jsonl", content)).fingerprint for content in rows}) == 3


def test_unchanged_file_is_not_reread_and_edits_are_detected(data, monkeypatch):
    monkeypatch.setattr(cache, "MIN_MEMOIZED_HASH_BYTES", 0)
    path = data.write_file("a.txt", "before")
    assert data.read_texts(path) == ["before"]
    assert not list(data.cache_directory.glob("*/hashes/*")), (
        "a hash must not be memoized within MTIME_RESOLUTION_NS of the last write"
    )
    monkeypatch.setattr(cache, "MTIME_RESOLUTION_NS", 0)
    assert data.read_texts(path) == ["before"]
    with monkeypatch.context() as patch:
        patch.setattr(DataFile, "open", None)
        assert data.read_texts(path) == ["before"]
    original_stat = os.stat(path)
    while os.stat(path).st_ctime_ns == original_stat.st_ctime_ns:
        data.write_file("a.txt", "edited")
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert data.read_texts(path) == ["edited"]


def test_file_modified_during_the_build_is_rejected(data, monkeypatch):
    path, write_corpus = data.write_file("a.txt", "before"), cache.write_corpus
    monkeypatch.setattr(
        cache, "write_corpus", lambda *arguments: data.write_file("a.txt", "and after") and write_corpus(*arguments)
    )
    with pytest.raises(UserError, match="changed while it was being read"):
        data.open_train(path)


@pytest.mark.parametrize("name", ["tokens", "summary"])
def test_corrupt_cache_entry_is_rebuilt(data, name):
    path = data.write_file("a.txt", "some text")
    data.open_train(path)
    os.truncate(next(data.cache_directory.glob(f"*/*/{name}")), 4)
    assert data.read_texts(path) == ["some text"]


def test_cache_directory_resolution(data, tmp_path, monkeypatch):
    path = data.write_file("a.txt", "some text")
    for variable, expected in [("XDG_CACHE_HOME", "fivefold/data-v*"), ("FIVEFOLD_CACHE", "data-v*")]:
        monkeypatch.delenv("FIVEFOLD_CACHE", raising=False)
        monkeypatch.setenv(variable, str(tmp_path / variable))
        data.open_train(path, cache_dir=None)
        assert list((tmp_path / variable).glob(f"{expected}/*/tokens"))
    with pytest.raises(UserError, match=r"cannot write tokenized data .* data.cache_dir"):
        data.open_train(path, cache_dir=path)


def test_progress_is_shown_on_a_terminal(data, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    data.write_file("a.jsonl.gz", gzip.compress(b'{"text": "one"}'))
    data.write_file("b.txt", "two")
    data.open_train(data.directory, progress=True)
    assert "Tokenizing" in capsys.readouterr().err
    assert data.read_texts(data.directory) == ["one", "two"]
