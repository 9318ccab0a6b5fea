"""Document boundaries of packed rows, from `position_ids` and an optional two-dimensional `attention_mask`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fivefold.utils.errors import UserError


def find_document_starts(position_ids: np.ndarray, is_token: np.ndarray) -> np.ndarray:
    """Marks each token whose position does not exceed that of the previous token. Padding is ignored."""
    positions = np.broadcast_to(position_ids, is_token.shape)
    previous_indices = _find_previous_token_indices(is_token)
    previous_positions = np.take_along_axis(positions, previous_indices, axis=1)
    return is_token & (previous_indices >= 0) & (positions <= previous_positions)


def _find_previous_token_indices(is_token: np.ndarray) -> np.ndarray:
    """For each column, the index of the nearest token to its left, or -1."""
    indices = np.where(is_token, np.arange(is_token.shape[1]), -1)
    shifted_indices = np.pad(indices[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    return np.maximum.accumulate(shifted_indices, axis=1)


def isolate_documents(arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Returns equivalent `arguments` with which transformers separates packed documents; None if nothing is packed.

    transformers does that only in a call with no `attention_mask` and no cache. Padding therefore becomes documents
    of one token each.
    """
    position_ids = arguments.get("position_ids")
    mask = arguments.get("attention_mask")
    if not isinstance(position_ids, Tensor) or position_ids.ndim != 2 or position_ids.shape[1] < 2:
        return None
    if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 2):
        return None  # a caller-supplied mask defines the document boundaries
    positions = position_ids.cpu().numpy()
    # With a cache, the mask covers earlier tokens too.
    is_token = np.ones(positions.shape, bool) if mask is None else (mask[:, -positions.shape[1] :] != 0).cpu().numpy()
    positions, is_token = np.broadcast_arrays(positions, is_token)
    starts = find_document_starts(positions, is_token)
    if not starts.any():
        return None
    if arguments.keys() & {"cache", "past_key_values"}:  # the name depends on the version of transformers
        raise UserError("position_ids holds packed documents, which cannot be separated in a call with a cache")

    continues_document = is_token & ~starts & (_find_previous_token_indices(is_token) >= 0)
    follows_token = is_token[:, :-1] & (np.diff(positions) == 1)
    if mask is not None and (continues_document[:, 1:] & ~follows_token).any():
        raise UserError(
            "position_ids holds packed documents, and one has padding or a gap in its positions. transformers' own "
            "code, which runs this call, cannot separate those: pass a four-dimensional attention_mask"
        )
    first_positions = np.take_along_axis(positions, is_token.argmax(axis=1, keepdims=True), axis=1)
    positions = np.where(is_token, positions, first_positions)
    isolated = arguments | {"position_ids": torch.from_numpy(positions).to(position_ids.device), "use_cache": False}
    isolated.pop("attention_mask", None)
    return isolated
