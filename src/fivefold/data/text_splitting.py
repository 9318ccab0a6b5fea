"""Splits a long text into segments that, tokenized separately, give the same ids as the full text.

A tokenizer may treat the start of its input specially (SentencePiece adds a space), so each segment after the first
overlaps the previous one, and the ids of the overlap are discarded. A split point is at the end of a word, and only
where no token of the vocabulary could span it and the text after it changes no id before it.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from fivefold.data.tokenizer import ByteTokenizer, Tokenizer

SEGMENT_CHARACTERS = 1 << 13  # `tokenizers` is slower on longer texts, and splitting costs more on shorter ones
CONTEXT_CHARACTERS = 128  # on each side of a split point; longer than any token or special token
_WORD_END = re.compile(r"(?<=\w)\W")
_MAX_SPLIT_ATTEMPTS = 16


def split_text(
    blocks: Iterable[str], tokenizer: Tokenizer, segment_size: int = SEGMENT_CHARACTERS
) -> Iterator[tuple[str, int, bool]]:
    """Yield each segment, the number of its leading ids to discard, and whether it is the last segment."""
    text = ""
    overlap_token_count = 0
    search_start = segment_size + CONTEXT_CHARACTERS
    for block in blocks:
        text += block
        segment_start = 0
        while search_start + 2 * CONTEXT_CHARACTERS <= len(text):
            search_end = min(search_start + segment_size, len(text) - CONTEXT_CHARACTERS)
            if split_point := _find_split_point(text, search_start, search_end, tokenizer):
                split_offset, next_overlap_token_count = split_point
                yield text[segment_start:split_offset], overlap_token_count, False
                segment_start = split_offset - CONTEXT_CHARACTERS
                overlap_token_count = next_overlap_token_count
                search_start = split_offset + segment_size
            else:
                search_start = search_end
        text = text[segment_start:]
        search_start -= segment_start
    yield text, overlap_token_count, True


def _find_split_point(text: str, start: int, end: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Return a safe character offset between `start` and `end`, and the token count of the overlap before it."""
    if isinstance(tokenizer, ByteTokenizer):  # every offset is safe, even in text with no words
        return start, len(text[start - CONTEXT_CHARACTERS : start].encode())
    for match in islice(_WORD_END.finditer(text, start, end), _MAX_SPLIT_ATTEMPTS):
        offset = match.start()
        context_start = offset - CONTEXT_CHARACTERS
        overlap_ids = tokenizer.encode_without_special_tokens([text[context_start:offset]])[0]
        context_ids = tokenizer.encode_without_special_tokens([text[context_start : offset + CONTEXT_CHARACTERS]])[0]
        token_count = len(overlap_ids)
        if (
            0 < token_count < len(context_ids)
            and np.array_equal(overlap_ids, context_ids[:token_count])
            and not tokenizer.can_merge_across(*context_ids[token_count - 1 : token_count + 1])
        ):
            return offset, token_count
    return None
