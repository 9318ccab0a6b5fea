"""File names, quoting, shards and cache corruption: each gives the expected rows or a specific error."""

import csv
import gzip
import io
import json
import math
import random
import tarfile
import zipfile

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from fivefold.data import cache
from fivefold.utils.errors import UserError

TEXTS = ["one", "two"]
JSONL = b'{"id": 1, "text": "one"}\n{"id": 2, "text": "two"}\n'


def make_parquet(texts, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": pyarrow.array(texts, "string")}), buffer, **options)
    return buffer.getvalue()


def make_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("train.jsonl")
        member.size = len(JSONL)
        archive.addfile(member, io.BytesIO(JSONL))
    return buffer.getvalue()


def make_zip():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("train.jsonl", JSONL)
    return buffer.getvalue()


EQUIVALENT_FILES = {
    "train.jsonlines": JSONL,
    "train.jsonl-00000-of-00002": JSONL,
    "train.jsonl.003.gz": gzip.compress(JSONL),
    "train.jsonl.txt": JSONL,
    "train.jsonl.gzip": gzip.compress(JSONL),
    "train": JSONL,
    "train.dat.gz": gzip.compress(b"\xef\xbb\xbf" + JSONL),
    "train.csv.bak": "id,text\n1,one\n2,two\n",
    "download": make_parquet(TEXTS),
    "frame.parquet.gzip": make_parquet(TEXTS, compression="gzip"),
    "frame.parquet.gz": make_parquet(TEXTS, compression="gzip"),
    "frame.parquet.snappy": make_parquet(TEXTS),
    "outer.parquet.zst": pyarrow.compress(make_parquet(TEXTS), "zstd", asbytes=True),
    "json-dumps.jsonl": [
        {"text": "one", "score": math.nan, "limit": -math.inf, "id": 2**80},
        {"text": math.nan},
        {"text": "two", "title": "\ud83d"},
    ],
    "concatenated.jsonl": b'{"text": "one"}\n\xef\xbb\xbf\n\xef\xbb\xbf{"text": "two"}\n',
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_documents(data, name):
    assert data.read_texts(data.write_file(name, EQUIVALENT_FILES[name])) == TEXTS


def test_zstd_with_a_long_window(data):
    zstd = pytest.importorskip("compression.zstd")
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    assert data.read_texts(data.write_file("long.jsonl.zst", compressor.compress(JSONL) + compressor.flush())) == TEXTS


REJECTED_FILES = [
    ("corpus.tar.gz", gzip.compress(make_tar()), "is a tar archive"),
    ("corpus.tar", make_tar(), "is a tar archive"),
    ("corpus.tgz", gzip.compress(make_tar()), "is compressed"),
    ("corpus.zip", make_zip(), "is a zip archive"),
    ("train.jsonl", gzip.compress(JSONL), "is compressed.* append .gz"),
    ("train.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
    ("train.txt", JSONL, "holds JSON rows"),
    ("train.txt", json.dumps([{"instruction": "one", "output": "two"}], indent=2), "holds JSON rows. Rename"),
    ("train.txt", "no byte order mark".encode("utf-16-le"), "UTF-16 or binary"),
    ("train.jsonl", [{"text": "one"}, {"text": "cut \ud83d"}], "line 2: 'text' holds .*ud83d"),
    ("train.jsonl", '{"text": ' + "[" * 500_000 + "1", "line 1: broken JSON"),
    ("train.csv", "text,text\none,two\n", "two columns are called 'text'"),
    ("train.tsv", 'name\ttext\nAnn\t"It was late\nBob\tand so it ended."\n', "line 2: a quotation mark opens"),
]


@pytest.mark.parametrize(("name", "content", "message"), REJECTED_FILES, ids=[case[2] for case in REJECTED_FILES])
def test_error_names_the_cause(data, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        data.open_train(data.write_file(name, content))


def test_text_suffix_trains_on_json_as_text(data):
    assert data.read_texts(data.write_file("train.text", JSONL)) == [JSONL.decode()]


@pytest.mark.parametrize("empty_text", [None, "", math.nan])
def test_empty_column_does_not_hide_the_content(data, empty_text):
    path = data.write_file(
        "train.jsonl", [{"text": "one", "input_ids": []}, {"text": empty_text, "input_ids": [*b"two"]}]
    )
    assert data.read_texts(path, tokenizer="bytes") == TEXTS


def test_question_and_context_follow_the_instruction(data):
    row = {"instruction": "Answer.", "question": "2+2?", "input": "In decimal.", "context": "Sums.", "answer": "4"}
    joined = {"instruction": "Answer.\n\n2+2?\n\nIn decimal.\n\nSums.", "answer": "4"}
    actual = data.read_token_stream(data.write_file("separate.jsonl", [row]), task="sft", seq_len=128)
    assert actual == data.read_token_stream(data.write_file("joined.jsonl", [joined]), task="sft", seq_len=128)


@pytest.mark.parametrize(
    "texts",
    [
        ['"It was late', "second row", 'and so it ended."'],
        ['"Hello," she said.'],
        ['"Whole cell."', 'He said "no".'],
        ['"Never closed', "second row"],
    ],
)
def test_unquoted_tsv_keeps_its_quotation_marks(data, texts):
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert data.read_texts(data.write_file("train.tsv", content)) == texts


def test_quoted_tsv_round_trips(data):
    generator = random.Random(0)
    fragments = ["word", '"', '""', "\t", "\n", " ", "\n\treturn"]
    for case_index in range(40):
        texts = ["a" + "".join(generator.choices(fragments, k=3)) for _ in range(generator.randint(1, 3))]
        buffer = io.StringIO()
        csv.writer(buffer, delimiter="\t").writerows([("id", "text"), *enumerate(texts)])
        assert data.read_texts(data.write_file(f"{case_index}.tsv", buffer.getvalue())) == texts


def test_shards_may_have_no_rows(data):
    data.write_file("part-00000.parquet", make_parquet([]))
    data.write_file("part-00001.json", "")
    data.write_file("header.csv", "id,text\n")
    with pytest.raises(UserError, match="is empty, as are the other 2"):
        data.read_texts(data.directory)
    data.write_file("part-00002.parquet", make_parquet(TEXTS))
    assert data.read_texts(data.directory) == TEXTS
    data.write_file("failed-download.jsonl", "")
    with pytest.raises(UserError, match=r"failed-download\.jsonl is empty"):
        data.read_texts(data.directory)


@pytest.mark.parametrize("output", ["", "run/", "sweep/lr-0.1/"])
@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl"])
def test_run_outputs_are_not_data(data, output, pattern):
    data.write_file("train.jsonl", JSONL)
    for name in ("run.yaml", "metrics.jsonl", "events.jsonl", "signals.jsonl", "checkpoints/step-2/manifest.json"):
        data.write_file(output + name, json.dumps({"step": 1}))
    assert data.read_texts(data.directory / pattern) == TEXTS


def test_data_file_may_have_the_name_of_a_log(data):
    data.write_file("events.jsonl", JSONL)
    data.write_file("run.yaml", "steps: 1")
    assert data.read_texts(data.directory) == TEXTS


def test_sources_keep_no_file_descriptors(data):
    paths = [data.write_file(f"{index}.txt", f"text {index}") for index in range(20)]
    data.open_train(paths[0])
    descriptor_count = psutil.Process().num_fds()
    sequences = data.open_train(paths)
    assert psutil.Process().num_fds() <= descriptor_count
    assert len(sequences.corpora) == 20


@pytest.mark.parametrize("stores_hashes", [False, True])
@pytest.mark.parametrize("pattern", ["*/*/tokens", "*/*/starts", "*/*/summary", "*/hashes/*"])
def test_zero_filled_cache_is_rebuilt(data, monkeypatch, pattern, stores_hashes):
    if stores_hashes:
        monkeypatch.setattr(cache, "MIN_MEMOIZED_HASH_BYTES", 0)
        monkeypatch.setattr(cache, "MTIME_RESOLUTION_NS", 0)
    path = data.write_file("train.jsonl", JSONL)
    other_path = data.write_file("other.jsonl", [{"text": "other"}])
    for _ in range(2):
        data.read_texts(path)
        data.read_texts(other_path)
    for cached_path in data.cache_directory.glob(pattern):
        zero_filled_path = cached_path.with_name("zero-filled")
        zero_filled_path.write_bytes(bytes(cached_path.stat().st_size))
        zero_filled_path.replace(cached_path)
    assert data.read_texts(path) == TEXTS
    assert data.read_texts(other_path) == ["other"]
    assert len(data.open_validation(path, packing=False)) == 2
