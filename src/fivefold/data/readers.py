"""Readers for the file formats. Each yields documents that record their source file and line."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
from pydantic_core import from_json

from fivefold.data.chat_formats import CHAT_COLUMNS, Chat, find_chat_columns, read_chat
from fivefold.data.chat_messages import parse_literal
from fivefold.data.decompression import PARQUET_MAGIC, get_codec_errors, open_decompressed
from fivefold.data.file_discovery import DataFile
from fivefold.data.token_rows import TOKEN_COLUMNS, read_token_row
from fivefold.data.tsv_quoting import has_literal_quotes
from fivefold.utils.errors import UserError

TEXT_BLOCK_CHARACTERS = 1 << 16  # characters of a text file read at a time
MAX_HEADER_LINE = 10  # the last line of a CSV file that may be its header
_MAX_NUL_RATIO = 16  # text has fewer NUL bytes than 1 in this many
_JSON_OBJECT_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HTML_START = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_CONTENT_COLUMNS = ("text", "input_ids", *CHAT_COLUMNS["messages"])


class SourceLocation(NamedTuple):
    file: DataFile
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Document(NamedTuple):
    """Text, in blocks because a file may not fit in memory; or token ids; or a chat."""

    location: SourceLocation
    text: Iterable[str] | None = None
    input_ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    chat: Chat | None = None
    token_type_ids: np.ndarray | None = None
    """BERT's segments."""


class ColumnSpec(NamedTuple):
    """The settings that determine which columns are read."""

    text_column: str | None
    task: str


RowIterator = Iterator[tuple[SourceLocation, Any]]


def read_documents(file: DataFile, raw_stream: BinaryIO, column_spec: ColumnSpec) -> Iterator[Document]:
    """Yield the non-empty documents of `file`. Exhaust each document's `text` before advancing the iterator."""
    has_documents = False
    for document in _translate_decode_errors(file, _iterate_documents(file, raw_stream, column_spec)):
        has_documents = True
        yield document
    if not (has_documents or is_empty_shard_allowed(file)):
        raise UserError(f"{file} is empty: it holds no text and no tokens")


def is_empty_shard_allowed(file: DataFile) -> bool:
    """Spark and Dask write tables with no rows. A file of 0 bytes that is not their part-N is a failed copy."""
    is_table = file.format in ("json", "csv", "tsv", "parquet")
    return file.is_shard and is_table and (file.name.startswith("part-") or file.get_size() > 0)


def read_rows(file: DataFile, raw_stream: BinaryIO) -> RowIterator:
    """Yield the rows of a JSON or Parquet file, with all of their columns."""

    def iterate_rows() -> RowIterator:
        with open_decompressed(file, raw_stream) as (stream, _):
            if file.format == "parquet":
                yield from _read_parquet_rows(file, stream, list)
            else:
                yield from _read_json_rows(file, io.TextIOWrapper(stream, encoding="utf-8-sig"), list)

    return _translate_decode_errors(file, iterate_rows())


def _iterate_documents(file: DataFile, raw_stream: BinaryIO, column_spec: ColumnSpec) -> Iterator[Document]:
    def select_columns(names: list[str]) -> list[str]:
        if not _choose_columns(tuple(names), column_spec):
            raise _make_missing_column_error(file, names, column_spec)
        return _find_readable_columns(names, column_spec)

    with open_decompressed(file, raw_stream) as (stream, head):
        if not head:
            return
        file_format = _resolve_format(file, head, column_spec)
        if file_format == "parquet":
            rows = _read_parquet_rows(file, stream, select_columns)
        else:
            text = io.TextIOWrapper(stream, encoding="utf-8-sig")
            if file_format == "text":
                first_block = text.read(TEXT_BLOCK_CHARACTERS)
                if first_block.strip() or len(first_block) == TEXT_BLOCK_CHARACTERS:
                    blocks = chain([first_block], iter(partial(text.read, TEXT_BLOCK_CHARACTERS), ""))
                    yield Document(SourceLocation(file, 1), _translate_decode_errors(file, blocks))
                return
            if file_format == "json":
                rows = _read_json_rows(file, text, select_columns)
            else:
                rows = _read_csv_rows(file, text, column_spec)
        for location, row in rows:
            yield from _read_row(location, row, column_spec)


def _resolve_format(file: DataFile, head: bytes, column_spec: ColumnSpec) -> str:
    """The suffix determines the format, but a table or binary content is never trained on as text."""
    if file.format not in ("text", "source", "unknown"):
        return file.format
    if file.format == "unknown" and head.startswith(PARQUET_MAGIC):
        return "parquet"
    if head.count(0) * _MAX_NUL_RATIO > len(head):
        raise UserError(
            f"{SourceLocation(file, 1)}: this is not UTF-8 text: it is UTF-16 or binary. Save the file as UTF-8"
        )
    if file.format == "unknown" and not file.is_local and _HTML_START.match(head):
        raise UserError(f"{file} is a web page, such as a login form or a directory listing. Name the data file's URL")
    if file.format == "source" or not _JSON_OBJECT_START.match(head):
        return "text"
    if file.format == "unknown":
        return "json"
    keys = tuple(dict.fromkeys(re.findall(r'"([^"\n]*)"\s*:', head.decode(errors="replace"))))
    if _choose_columns(keys, column_spec) or _choose_columns(keys, ColumnSpec(None, "sft")):
        raise UserError(f"{file} holds JSON rows. Rename it to .jsonl, or to .text to train on the JSON itself")
    return "text"


@contextmanager
def _reopen_text(file: DataFile, errors: str = "strict") -> Iterator[TextIO]:
    with file.open() as raw_stream, open_decompressed(file, raw_stream) as (stream, _):
        yield io.TextIOWrapper(stream, encoding="utf-8-sig", errors=errors)


def _translate_decode_errors(file: DataFile, items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except UnicodeDecodeError as error:
        raise UserError(f"{_find_undecodable_line(file)}: this is not UTF-8 text. Save the file as UTF-8") from error
    except get_codec_errors(file) as error:
        raise UserError(f"{file} is damaged, cut short or not what its ending says: {error}") from error


def _find_undecodable_line(file: DataFile) -> SourceLocation:
    """The decoder works on blocks and reports no line number, so the file is read again to find it."""
    line_number = 1
    with _reopen_text(file, errors="surrogateescape") as text:
        try:
            while block := text.read(TEXT_BLOCK_CHARACTERS):
                line_number += block.encode().count(b"\n")
        except UnicodeEncodeError as error:
            line_number += error.object.count("\n", 0, error.start)
    return SourceLocation(file, line_number)


def _read_json_rows(file: DataFile, text: TextIO, select_columns: Callable[[list[str]], list[str]]) -> RowIterator:
    is_first_line = True
    for line_number, line in enumerate(text, 1):
        line = line.lstrip("\ufeff")  # `cat` keeps BOMs
        if not line or line.isspace():
            continue
        is_single_value = is_first_line and (line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ",")))
        is_first_line = False
        source = line + text.read() if is_single_value else line.rstrip()
        may_have_surrogates = False
        try:
            value = from_json(source)
        except ValueError:
            value = _parse_json_with_stdlib(SourceLocation(file, line_number), source)
            may_have_surrogates = True
        rows: Iterable[tuple[SourceLocation, Any]] = [(SourceLocation(file, line_number), value)]
        if is_single_value and isinstance(value, list):
            rows = ((SourceLocation(file, item_number, "item"), row) for item_number, row in enumerate(value, 1))
        for location, row in rows:
            if may_have_surrogates and isinstance(row, dict):
                _reject_surrogates(location, {name: row[name] for name in select_columns(list(row))})
            yield location, row


def _parse_json_with_stdlib(location: SourceLocation, source: str) -> Any:
    """The standard parser accepts an unpaired surrogate, which `json.dumps` writes, and locates a syntax error."""
    try:
        return json.loads(source)
    except json.JSONDecodeError as error:
        error_location = location._replace(number=location.number + error.lineno - 1)
        raise UserError(
            f"{error_location}: broken JSON at column {error.colno}: {error.msg}. "
            "The file must hold one object a line, or one array of objects"
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location}: broken JSON: {error}") from None


def _reject_surrogates(location: SourceLocation, cells: dict[str, Any]) -> None:
    for name, value in cells.items():
        if surrogate := re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
            raise UserError(f"{location}: '{name}' holds {surrogate[0]!a}, half of a UTF-16 surrogate pair. Remove it")


def _read_csv_rows(file: DataFile, text: TextIO, column_spec: ColumnSpec) -> RowIterator:
    csv.field_size_limit(2**31 - 1)  # by default a cell ends at 128 KB, and there is no setting for one reader
    head = list(islice(text, MAX_HEADER_LINE))
    if not "".join(head).strip():
        return
    delimiter, line_number = _find_header(file, head, column_spec)
    title_line_count = line_number - 1
    # Unless the header has one too, a cell's leading space is part of its text.
    has_space_after_delimiter = f"{delimiter} " in head[title_line_count]

    @contextmanager
    def open_row_lines() -> Iterator[Iterable[str]]:
        with _reopen_text(file) as lines:
            yield islice(lines, title_line_count + 1, None)

    is_literal = (
        delimiter == "\t"
        and '"' not in head[title_line_count]
        and has_literal_quotes(file, open_row_lines, title_line_count + 1, head[title_line_count].count("\t") + 1)
    )
    reader = csv.reader(
        chain(head[title_line_count:], text),
        delimiter=delimiter,
        skipinitialspace=has_space_after_delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        header = next(reader)
        readable_columns = {name: header.index(name) for name in _find_readable_columns(header, column_spec)}
        if duplicate_name := next((name for name in readable_columns if header.count(name) > 1), None):
            raise UserError(
                f"{SourceLocation(file, line_number)}: two columns are called '{duplicate_name}'. Rename one"
            )
        column_count = max(position for position, name in enumerate(header, 1) if name.strip())
        line_number = title_line_count + reader.line_num + 1
        for cells in reader:
            location = SourceLocation(file, line_number)
            line_number = title_line_count + reader.line_num + 1  # a quoted cell may span lines
            if not "".join(cells).strip() or (cells == header and column_count > 1):
                continue
            if len(cells) < column_count or any(cells[len(header) :]):
                raise UserError(
                    f"{location}: the header has {column_count} cells and this row {len(cells)}. "
                    f"Quote any text that holds {delimiter!r}"
                )
            yield location, {name: cells[index] or None for name, index in readable_columns.items()}
    except csv.Error as error:
        raise UserError(
            f"{SourceLocation(file, line_number)}: a quotation mark is not closed or not doubled ({error})"
        ) from error


def _find_header(file: DataFile, head: list[str], column_spec: ColumnSpec) -> tuple[str, int]:
    """Return the delimiter and line number of the header. Only single-cell title lines may precede it."""
    longest_header: list[str] = []
    for delimiter in "\t,;|" if file.format == "tsv" else ",;\t|":
        for line_number, line in enumerate(head, 1):
            cells = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            names = [name for name in next(cells, []) if name.strip()]
            if _choose_columns(tuple(names), column_spec):
                return delimiter, line_number
            longest_header = max(longest_header, names, key=len)
            if len(names) > 1:
                break
    raise _make_missing_column_error(file, longest_header, column_spec)


def _read_parquet_rows(
    file: DataFile, stream: BinaryIO, select_columns: Callable[[list[str]], list[str]]
) -> RowIterator:
    import pyarrow.parquet

    try:
        parquet_file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = select_columns(parquet_file.schema_arrow.names)
        struct_columns = [name for name in names if "struct<" in str(parquet_file.schema_arrow.field(name).type)]
        batches = parquet_file.iter_batches(256, columns=names, use_threads=False)
        for row_number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            struct_values = {name: _remove_null_fields(row[name]) for name in struct_columns}
            yield SourceLocation(file, row_number, "row"), row | struct_values
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{file} cannot be read as Parquet: {error}") from error


def _remove_null_fields(value: Any) -> Any:
    """Parquet fills in every struct field that any row has. A message's null `content` is real, and is kept."""
    if isinstance(value, dict):
        return {
            key: _remove_null_fields(item)
            for key, item in value.items()
            if item is not None or (key == "content" and "role" in value)
        }
    return [_remove_null_fields(item) for item in value] if isinstance(value, list) else value


def _find_readable_columns(names: Sequence[str], column_spec: ColumnSpec) -> list[str]:
    """Rows of one table may have different shapes, each with nulls in the others' columns."""
    remaining_names = tuple(names)
    readable_columns: dict[str, None] = {}
    while columns := _choose_columns(remaining_names, column_spec):
        readable_columns |= dict.fromkeys(columns.values())
        remaining_names = tuple(name for name in remaining_names if name != next(iter(columns.values())))
    if column_spec.text_column:  # it may contain messages, which these columns accompany
        chat_names = {name for role in ("system", "tools", "documents", "variables") for name in CHAT_COLUMNS[role]}
        readable_columns |= dict.fromkeys(name for name in names if name.strip().casefold() in chat_names)
    return list(readable_columns)


@lru_cache(maxsize=256)
def _choose_columns(names: tuple[str, ...], column_spec: ColumnSpec) -> dict[str, str]:
    """Map each role to its column name in the file. `input_ids` takes precedence unless `text_column` is set."""
    names_by_normalized_name = {name.strip().casefold(): name for name in reversed(names)}

    def find_column(name: str) -> str | None:
        return name if name in names else names_by_normalized_name.get(name.strip().casefold())

    text_column = find_column(column_spec.text_column or "text")
    if text_column and column_spec.text_column:
        return {"text": text_column}
    is_masked_lm = column_spec.task == "masked_lm"
    if find_column("input_ids"):
        roles = [*TOKEN_COLUMNS]
        if is_masked_lm:
            roles.append("token_type_ids")
        return {role: name for role in roles if (name := find_column(role))}
    is_sft = column_spec.task == "sft"
    chat_columns: dict[str, str] = {}
    if not (column_spec.text_column or is_masked_lm):
        chat_columns = find_chat_columns(find_column, allows_pairs=is_sft)
    if text_column and not (is_sft and chat_columns):
        return {"text": text_column}
    return chat_columns


def _make_missing_column_error(
    location: SourceLocation | DataFile, names: Iterable[str], column_spec: ColumnSpec
) -> UserError:
    names = tuple(names)
    expected_columns = f"'{column_spec.text_column or 'text'}' or 'input_ids'"
    actual_columns = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    suggestion = "Set data.text_column to the one that holds the text"
    if column_spec == (None, "sft"):
        expected_columns = f"'messages', 'prompt' and 'completion', 'instruction' and 'output', {expected_columns}"
        suggestion += " or the messages"
    elif column_spec == (None, "causal_lm") and _choose_columns(names, ColumnSpec(None, "sft")):
        suggestion += ", or task to sft"
    return UserError(f"{location}: no column is called {expected_columns}; found {actual_columns}. {suggestion}")


def _read_row(location: SourceLocation, row: Any, column_spec: ColumnSpec) -> list[Document]:
    """One document; none for an empty row, and several for a row that has been packed."""
    if not isinstance(row, dict):
        raise UserError(f'{location}: expected an object such as {{"text": "..."}}, found {row!r:.40}')
    # pandas has NaN for a missing value, and json.dumps writes it.
    row = {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}
    filled_names = tuple(name for name, value in row.items() if not _is_empty_cell(name, value))
    columns = _choose_columns(filled_names, column_spec) or _choose_columns(tuple(row), column_spec)
    if not columns:
        raise _make_missing_column_error(location, row, column_spec)
    if "input_ids" in columns:
        sequences = read_token_row(location, row, columns)
        return [Document(location, None, ids, labels, token_type_ids=types) for ids, labels, types in sequences]
    if (
        "text" in columns
        and column_spec.text_column
        and column_spec.task != "masked_lm"
        and _holds_messages(row[columns["text"]], column_spec)
    ):
        other_names = [name for name in filled_names if name.strip().casefold() not in CHAT_COLUMNS["messages"]]
        chat_names = _choose_columns(("messages", *other_names), ColumnSpec(None, "sft"))
        columns = {"messages": columns["text"]}
        if "messages" in chat_names:
            columns = chat_names | columns
    if "text" not in columns:
        chat = read_chat(location, row, columns)
        return [Document(location, chat=chat)] if chat else []
    text = row[columns["text"]]
    if not isinstance(text, str | None):
        raise UserError(f"{location}: '{columns['text']}' must be a string, not {text!r:.40}")
    return [Document(location, (text,))] if text else []


def _is_empty_cell(name: str, value: Any) -> bool:
    """An empty column must not hide another that holds the row's content. An empty prompt is a valid one."""
    return value is None or (value in ("", []) and name.strip().casefold() in _CONTENT_COLUMNS)


def _holds_messages(value: Any, column_spec: ColumnSpec) -> bool:
    """Whether `value` is a list of messages. Under `sft`, it may also be JSON text, as in a CSV cell."""
    if isinstance(value, list):
        return True
    parsed = parse_literal(value) if column_spec.task == "sft" else None
    return isinstance(parsed, list) and bool(parsed) and all(isinstance(item, dict) for item in parsed)
