"""A fixed-shape batch: sequences are packed into rows of equal length, and the padding is masked."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fivefold.data import IGNORE_INDEX
from fivefold.data.packing import pack_best_fit
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.inputs import Batch, ModelInputs


class StaticBatch(NamedTuple):
    """All fields are int32 arrays of one shape.

    Padding tokens have position 0, so each attends only to itself and no attention row is fully masked.
    """

    input_ids: Any
    targets: Any
    positions: Any
    position_ids: Any
    token_type_ids: Any
    dropout_keys: Any
    is_token: Any


def get_sequence_lengths(batch: Batch) -> np.ndarray:
    offsets = batch.offsets[batch.sequence_indices >= 0]
    return np.diff(np.flatnonzero(offsets == 0), append=len(offsets))


def pack_static_batch(
    batch: Batch, architecture: Architecture, seed: int, row_count: int, row_length: int, min_micro_batches: int = 1
) -> tuple[StaticBatch, int]:
    """Return arrays of shape [micro-batches, row_count, row_length], and the number of non-empty micro-batches.

    There are at least `min_micro_batches` micro-batches. Short sequences share a row.
    """
    inputs = ModelInputs(batch, torch.device("cpu"), seed)
    is_token = batch.sequence_indices.ravel() >= 0
    lengths = get_sequence_lengths(batch)
    skipped_token_id = architecture.pad_token_id if architecture.positions_after_padding else None
    position_ids = inputs.positions if skipped_token_id is None else inputs.get_offset_positions(skipped_token_id)
    arrays = (
        batch.input_ids,
        batch.targets,
        batch.positions,
        position_ids,
        inputs.get_token_type_ids(architecture.type_vocab_size),
        inputs._token_keys,
    )
    destination_indices = (
        np.repeat(_compute_start_indices(lengths, row_length), lengths) + batch.offsets.ravel()[is_token]
    )
    used_micro_batch_count = int(destination_indices.max(initial=-1)) // (row_count * row_length) + 1
    packed = np.zeros(
        (len(StaticBatch._fields), max(used_micro_batch_count, min_micro_batches) * row_count * row_length), np.int32
    )
    packed[StaticBatch._fields.index("targets")] = IGNORE_INDEX
    packed[:, destination_indices] = [np.asarray(array).ravel()[is_token] for array in (*arrays, is_token)]
    return StaticBatch(*packed.reshape(len(packed), -1, row_count, row_length)), used_micro_batch_count


def _compute_start_indices(lengths: np.ndarray, row_length: int) -> np.ndarray:
    """Return each sequence's start index in the flattened rows. Packing the longest first minimizes the padding."""
    order = np.argsort(-lengths, kind="stable")
    row_ends = np.arange(len(lengths)) * row_length
    starts = np.empty_like(lengths)
    for sequence, row in zip(order, pack_best_fit(lengths[order], row_length), strict=True):
        starts[sequence] = row_ends[row]
        row_ends[row] += lengths[sequence]
    return starts
