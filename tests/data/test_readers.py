"""File formats, file discovery and rejection of invalid input."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from contextlib import suppress

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fivefold.utils.errors import UserError

TEXTS = ["Hello, world", ' Café; "naïve"\t日本語 🙂', "two\nlines \u2028 here"]
JSONL = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def make_csv(delimiter=",", header=("id", "text")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([header, *enumerate(TEXTS)])
    return buffer.getvalue()


def make_parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, row_group_size=2)
    return buffer.getvalue()


EQUIVALENT_FILES = {
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blanks.jsonl": '\n{"text": ""}\n{"text": null}\n' + JSONL.replace("\n", "\n \n").rstrip(),
    "capitals.ndjson": JSONL.replace('"text"', '"Text"'),
    "array.json": "\n" + json.dumps([{"text": text} for text in TEXTS], indent=2),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "frames.jsonl.zst": b"".join(pa.compress(part.encode(), "zstd", True) for part in (JSONL[:9], JSONL[9:])),
    "plain.csv": make_csv(),
    "excel.csv": "\ufeffsep=;\r\nMy export;\r\n;\r\n" + make_csv(";", ("ID", "TEXT ")) + ";\r\n",
    "spaced.csv": 'id, text\n0, "Hello, world"\n1, " Café; ""naïve""\t日本語 🙂"\n2, "two\nlines \u2028 here"\n',
    "a.tsv.gz": gzip.compress(make_csv("\t").encode()),
    "brackets [1].parquet": make_parquet(id=[1, 2, 3], Text=TEXTS),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_the_same_documents(data, name):
    assert data.read_texts(data.write_file(name, EQUIVALENT_FILES[name])) == TEXTS


def test_a_text_file_is_one_document(data):
    assert data.read_texts(data.write_file("a.txt", "\ufeffone\r\n\r\ntwo é\r\n")) == ["one\n\ntwo é\n"]


def test_a_csv_cell_may_be_long(data):
    assert data.read_texts(data.write_file("a.csv", "text\n" + "x" * 200_000)) == ["x" * 200_000]


def test_token_ids_in_each_table_format(data):
    ids, labels = [[5, 6, 7], [8, 9]], [[-100, -100, 7], [8, 1]]
    padded = {"input_ids": [0, 8, 9], "labels": [0, 8, 1], "attention_mask": [0, 1, 1]}
    for name, content in {
        "a.jsonl": [{"input_ids": ids[0], "labels": labels[0], "text": "not used"}, padded],
        "a.csv": 'input_ids,labels\n"[5, 6, 7]","[-100, -100, 7]"\n"[8, 9]","[8, 1]"\n',
        "a.parquet": make_parquet(input_ids=ids, labels=labels),
    }.items():
        rows = data.open_validation(data.write_file(name, content), packing=False, seq_len=3).read_rows([0, 1])
        assert rows.input_ids.tolist() == [[5, 6, 7], [8, 9, 0]]
        assert rows.targets.tolist() == [[-100, 7, -100], [1, -100, -100]]


def test_text_column_is_never_replaced_by_text(data):
    path = data.write_file("a.jsonl", [{"Body": "wanted", "text": "other", "input_ids": [1, 2]}])
    assert data.read_texts(path, text_column="body") == ["wanted"]
    with pytest.raises(UserError, match=r"'bodyy'.*found 'Body', 'text'"):
        data.read_texts(data.write_file("b.jsonl", [{"Body": "wanted", "text": "other"}]), text_column="bodyy")


def test_directories_and_globs(data, caplog):
    for name in ("b.txt", "a.py", "sub/c.md", "x.raw", "README.md", "LICENSE", ".hidden.txt", ".git/d.txt"):
        data.write_file(name, name)
    data.write_file("sub/__init__.py", "")
    assert data.read_texts(data.directory) == ["a.py", "b.txt", "sub/c.md"]
    assert "skipped 1 file(s)" in caplog.text and "x.raw" in caplog.text
    for pattern, expected in {
        "*": ["a.py", "b.txt", "sub/c.md"],
        "**": ["a.py", "b.txt", "sub/c.md"],
        "**/*.txt": ["b.txt"],
        "*.raw": ["x.raw"],
        "*.md": ["README.md"],
        ".git/*": [".git/d.txt"],
        "LICENSE": ["LICENSE"],
    }.items():
        assert data.read_texts(data.directory / pattern) == expected, pattern


def test_symlinks_are_followed(data, tmp_path):
    data.write_file("real/a.txt", "one")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/directory").symlink_to(data.directory / "real")
    (tmp_path / "links/z.txt").symlink_to(data.write_file("blob", "two"))
    assert data.read_texts(tmp_path / "links") == data.read_texts(tmp_path / "links/*") == ["one", "two"]


def test_urls(data, tmp_path):
    fs, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for name in ("a.jsonl.gz", "brackets [1].parquet", "frames.jsonl.zst"):
        fs.pipe(f"{root}/{name}", EQUIVALENT_FILES[name])
    assert data.read_texts(root) == TEXTS * 3
    assert data.read_texts(f"{root}/*.gz") == TEXTS
    fs.pipe(f"{root}/a.jsonl.gz", gzip.compress(b'{"text": "edited"}'))
    assert data.read_texts(f"{root}/*.gz") == ["edited"]
    fs.rm(root, recursive=True)


VALID_PREFIX = '{"input_ids": [1, 2]}\n\n'
REJECTED_FILES = [
    ("a.txt", "", " is empty"),
    ("a.txt", "\ufeff \r\n", " is empty"),
    ("a.jsonl", "\n\n", " is empty"),
    ("a.csv", "id,text\n", " is empty"),
    ("a.parquet", "", " is empty"),
    ("a.jsonl", VALID_PREFIX + '{"text": "cut\n', ", line 3: broken JSON"),
    ("a.json", '\n[{"text": "a"},\n{"text" "b"}]', ", line 3: broken JSON"),
    ("a.json", '[{"text": "a"}, "b"]', ", item 2: expected an object"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, 257]}', ", line 3: token id 257 .* vocabulary of 257"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, -1]}', ", line 3: token id -1"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, 4294967297]}', ", line 3: token id 4294967297"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, 2.5]}', ", line 3: 'input_ids' must be a list"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [[1, 2]]}', ", line 3: 'input_ids' must be a list"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, 2], "labels": [1]}', ", line 3: 1 labels for 2 input_ids"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, 2], "labels": [1, -1]}', ", line 3: label -1"),
    ("a.jsonl", VALID_PREFIX + '{"input_ids": [1, 2], "labels": [1, 257]}', ", line 3: label 257"),
    ("a.jsonl", VALID_PREFIX + '{"text": 5}', ", line 3: 'text' must be a string"),
    ("a.jsonl", VALID_PREFIX + '{"title": "a", "body": "b"}', ", line 3: no column .* found 'title', 'body'"),
    ("a.jsonl", '{"messages": []}', " is empty"),
    ("a.jsonl", '{"input_ids": [1, 2], "labels": [1, -100]}', ": no token is scored"),
    ("a.csv", "kind;body\ntext;hello\nx;y\n", ": no column .* found 'kind', 'body'"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', ", line 4: the header has 2 cells and this row 3"),
    ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', ", line 3: a quotation mark"),
    ("a.parquet", make_parquet(body=["a"]), ": no column .* found 'body'"),
    ("a.parquet", make_parquet(input_ids=[[1, 2], [1, 2], [1, 999]]), ", row 3: token id 999"),
    ("a.parquet", "not parquet at all", " cannot be read as Parquet"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], " is damaged"),
    ("a.jsonl.zst", EQUIVALENT_FILES["frames.jsonl.zst"][:-5], " is damaged"),
    ("a.txt", b"fine\n" * 30_000 + b"caf\xe9\n", ", line 30001: this is not UTF-8"),
    ("a.csv", make_csv().encode("utf-16"), ", line 1: this is not UTF-8"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), REJECTED_FILES, ids=[case[0] + case[2] for case in REJECTED_FILES]
)
def test_error_names_the_file_and_line(data, name, content, message):
    with pytest.raises(UserError, match=name + message):
        data.open_train(data.write_file(name, content))
    assert not [path for path in data.cache_directory.glob("*/*") if path.is_dir()]


def test_invalid_sources_are_rejected(data):
    data.write_file("a.txt", "text")
    data.write_file("b.txt", "")
    for source, message in [
        (data.directory, "b.txt is empty"),
        (data.directory / "*.jsonl", "no data file matches"),
        (data.directory / "missing.txt", "no data file matches"),
        ("nonesuch://a.txt", "cannot open 'nonesuch://a.txt'"),
        (None, "data.train is not set"),
    ]:
        with pytest.raises(UserError, match=message):
            data.open_train(source)


def test_corrupt_files_raise_only_user_error(data):
    rng = random.Random(0)
    for name, content in [*EQUIVALENT_FILES.items()] * 15:
        corrupted = bytearray(content.encode() if isinstance(content, str) else content)
        offset = rng.randrange(len(corrupted))
        corrupted[offset : offset + rng.choice([0, 1, 5, 999])] = rng.choice(
            [b"", b'"', b"\n", b",", b"[", b"\0", b"\xff"]
        )
        with suppress(UserError):
            data.open_train(data.write_file(name, bytes(corrupted)))
