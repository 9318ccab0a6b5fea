"""Questions and their answers, from SQuAD's nested files (1.1 and 2.0) or from flat rows with the same keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fivefold.data.file_discovery import find_data_files
from fivefold.data.readers import SourceLocation, is_empty_shard_allowed, read_rows
from fivefold.utils.errors import UserError


class Question(NamedTuple):
    id: str
    text: str
    context: str
    answers: list[str]
    """Empty if the context does not answer it."""
    answer_start: int
    """The character offset of the first answer in `context`."""


def read_questions(source: str) -> list[Question]:
    questions = []
    for file in find_data_files(source)[0]:
        if file.format not in ("json", "parquet"):
            raise UserError(f"{file}: question_answering reads SQuAD files, as JSON, JSON Lines or Parquet")
        with file.open() as raw_stream:
            file_questions = [
                question
                for location, row in read_rows(file, raw_stream)
                for question in _iterate_questions(location, row)
            ]
        if not (file_questions or is_empty_shard_allowed(file)):
            raise UserError(f"{file} is empty: it holds no question")
        questions += file_questions
    if not questions:
        raise UserError(f"{source} is empty: it holds no question")
    return questions


def _get_field(location: object, row: Any, key: str, expected_type: Any, default: Any = None) -> Any:
    if not isinstance(row, dict):
        raise UserError(f"{location}: expected an object with '{key}', found {row!r:.40}")
    if key in row:
        value = row[key]
    else:
        matching_values = (row[name] for name in row if name.strip().casefold() == key)
        value = next(matching_values, None)
    if value is None and default is None:
        raise UserError(f"{location}: there is no '{key}', which SQuAD's format needs; found {', '.join(row)[:200]}")
    if value is not None and not isinstance(value, expected_type):
        raise UserError(f"{location}: '{key}' cannot be {value!r:.40}")
    return default if value is None else value


def _iterate_questions(location: SourceLocation, row: Any) -> Iterator[Question]:
    """`row` may be an entire file, an article, a paragraph or one question."""
    for key in ("data", "paragraphs"):
        if children := _get_field(location, row, key, list, ()):
            for child in children:
                yield from _iterate_questions(location, child)
        if children != ():
            return
    context = _get_field(location, row, "context", str)
    for entry in _get_field(location, row, "qas", list, [row]):
        yield _parse_question(location, entry, context)


def _parse_question(location: SourceLocation, entry: Any, context: str) -> Question:
    text = _get_field(location, entry, "question", str)
    question_id = str(_get_field(location, entry, "id", str | int, text))
    question_location = f"{location}, question {question_id!r:.60}"
    is_impossible = _get_field(question_location, entry, "is_impossible", bool, False)
    answers = [] if is_impossible else _get_field(question_location, entry, "answers", list | dict)
    if isinstance(answers, dict):  # columnar, as the datasets library saves them
        texts = _get_field(question_location, answers, "text", list)
        starts = _get_field(question_location, answers, "answer_start", list)
        answers = [
            {"text": answer_text, "answer_start": start} for answer_text, start in zip(texts, starts, strict=False)
        ]
        if len(texts) != len(starts):
            raise UserError(f"{question_location}: {len(texts)} answers have {len(starts)} starts")
    texts = [_get_field(question_location, answer, "text", str) for answer in answers]
    start = _get_field(question_location, answers[0], "answer_start", int) if answers else 0
    if texts and (start < 0 or not texts[0].strip() or not context.startswith(texts[0], start)):
        raise UserError(
            f"{question_location}: the answer {texts[0]!r:.60} does not stand at character {start} of its context"
        )
    return Question(question_id, text.strip(), context, texts, start)
