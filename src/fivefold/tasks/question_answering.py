"""`task: question_answering`: extractive answers from a span head, scored by SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fivefold.config import RunConfig
from fivefold.data import IGNORE_INDEX, FiniteSequenceDataset, QuestionWindows
from fivefold.data.squad import Question
from fivefold.models.common.architecture import Architecture
from fivefold.models.families.encoder import set_model_class
from fivefold.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from fivefold.models.common.inputs import ModelInputs

_PUNCTUATION_REMOVAL_TABLE = str.maketrans("", "", string.punctuation)


class QuestionAnsweringTask(Task):
    row_format = "question_answering"
    supports_packing = False

    def configure_architecture(self, architecture: Architecture) -> Architecture:
        return replace(
            set_model_class(architecture, "ForQuestionAnswering"), head_type="span", tie_word_embeddings=False
        )

    def build_scorer(self, config: RunConfig, dataset: FiniteSequenceDataset, sequence_count: int) -> "AnswerCollector":
        sources = [source for source in dataset.corpora if isinstance(source, QuestionWindows)]
        return AnswerCollector(sources, sequence_count, config.data.max_answer_tokens)


TASK = QuestionAnsweringTask()


class AnswerCollector:
    """Finds the best span of each window. Each rank records the windows of its own micro-batches."""

    def __init__(self, sources: Sequence[QuestionWindows], window_count: int, max_answer_tokens: int) -> None:
        """Only the first `window_count` windows of the concatenated `sources` are scored."""
        windows = [(source.questions[window.question_index], window) for source in sources for window in source.windows]
        self.windows = windows[:window_count]
        self.allows_no_answer = any(not question.answers for source in sources for question in source.questions)
        self.max_answer_tokens = max_answer_tokens
        self.best_spans = np.zeros((len(self.windows), 4))
        """Per window: the best span's score, its start and end character offsets, and the no-answer score."""

    def record_logits(self, inputs: "ModelInputs", logits: "Tensor") -> None:
        values = logits.cpu().numpy()
        for window_start in np.flatnonzero(inputs.batch.targets != IGNORE_INDEX):
            window_index = inputs.batch.sequence_indices.flat[window_start]
            _, (_, context, context_offset) = self.windows[window_index]
            self.best_spans[window_index] = -np.inf, 0, 0, values[window_start].sum()
            if not len(context):
                continue
            context_start = window_start + context_offset
            start_logits, end_logits = values[context_start : context_start + len(context)].T
            max_length = min(self.max_answer_tokens, len(end_logits))
            padded_end_logits = np.append(end_logits, [-np.inf] * (max_length - 1))
            end_windows = np.lib.stride_tricks.sliding_window_view(padded_end_logits, max_length)
            scores = start_logits[:, None] + end_windows  # [start index, end index - start index]
            start_index, end_offset = np.unravel_index(scores.argmax(), scores.shape)
            end_index = min(int(start_index + end_offset), len(context) - 1)
            best_score = scores[start_index, end_offset]
            self.best_spans[window_index, :3] = best_score, context[start_index, 1], context[end_index, 2]

    def compute_scores(self, sum_over_ranks: Callable[[np.ndarray], None]) -> dict[str, Any]:
        sum_over_ranks(self.best_spans)
        predictions = self.get_predictions()
        exact_match, f1 = compute_squad_scores(predictions)
        answers = {question.id: text for question, text in predictions}
        return {"exact_match": exact_match, "f1": f1, "answers": answers}

    def get_predictions(self) -> list[tuple[Question, str]]:
        """Return each question's best span over its windows. In SQuAD 2.0 it is "" if all no-answer scores beat it."""
        questions = [question for question, _ in self.windows]
        first_window_indices = []
        for index, question in enumerate(questions):
            if index == 0 or question is not questions[index - 1]:
                first_window_indices.append(index)
        spans_by_question = np.split(self.best_spans, first_window_indices[1:])
        predictions = []
        for window_index, spans in zip(first_window_indices, spans_by_question, strict=True):
            question = questions[window_index]
            score, start, end, _ = spans[spans[:, 0].argmax()]
            has_no_answer = self.allows_no_answer and spans[:, 3].min() > score
            predictions.append((question, "" if has_no_answer else question.context[int(start) : int(end)]))
        return predictions


def compute_squad_scores(predictions: Sequence[tuple[Question, str]]) -> tuple[float, float]:
    """Return exact match and F1, in percent. Each question is scored against its best-matching reference answer."""
    totals = np.zeros(2)
    for question, prediction in predictions:
        references = [words for words in map(_normalize_answer, question.answers) if words] or [[]]
        totals += np.max(
            [_score_answer(_normalize_answer(prediction), reference_words) for reference_words in references], 0
        )
    exact_match, f1 = (100 * totals / len(predictions)).tolist()
    return exact_match, f1


def _normalize_answer(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION_REMOVAL_TABLE)).split()


def _score_answer(predicted_words: list[str], reference_words: list[str]) -> tuple[float, float]:
    if predicted_words == reference_words:
        return 1, 1
    common_word_count = (Counter(predicted_words) & Counter(reference_words)).total()
    return 0, 2 * common_word_count / (len(predicted_words) + len(reference_words))
