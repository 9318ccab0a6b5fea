"""Converts between a padded [batch, seq] layout and the flat list of tokens that must be computed."""

import numpy as np
import torch
from torch import Tensor

from fivefold.data import IGNORE_INDEX
from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.tile_sizes import get_token_alignment
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.inputs import Batch, ModelInputs, RecomputePolicy

_CPU_TOKEN_ALIGNMENT = 32  # the token count is rounded up to a multiple of this, to limit the number of shapes


class TokenUnpadder:
    """Every array is [batch, seq]. Only `is_token` can be attended to; padding with `needs_output` is also computed."""

    def __init__(
        self,
        is_token: np.ndarray,
        needs_output: np.ndarray | None = None,
        document_starts: np.ndarray | None = None,
        on_cpu: bool = True,
    ) -> None:
        """`document_starts` marks the first token of each packed document."""
        self.is_token = is_token
        self.document_starts = document_starts
        self.token_indices: np.ndarray | None = None
        """The flat index of each computed token: row by row, with padding last. None if there is no padding."""
        if not is_token.all():
            order = np.argsort(~is_token, axis=1, kind="stable") + is_token.shape[1] * np.arange(len(is_token))[:, None]
            is_computed = is_token if needs_output is None else is_token | needs_output
            self.token_indices = order[is_computed.flat[order]]
            alignment = _CPU_TOKEN_ALIGNMENT if on_cpu else get_token_alignment(len(self.token_indices), on_cpu)
            self.filler_count = -len(self.token_indices) % alignment if len(self.token_indices) else alignment

    def unpad_array(self, values: np.ndarray, fill_value: int = 0) -> np.ndarray:
        values = np.broadcast_to(values, self.is_token.shape)
        if self.token_indices is None:
            return values
        return np.pad(values.flat[self.token_indices], (0, self.filler_count), constant_values=fill_value)[None]

    def build_inputs(
        self,
        model: Architecture,
        device: torch.device,
        training: bool,
        recompute_policy: RecomputePolicy,
        **arrays: np.ndarray,
    ) -> ModelInputs:
        """`arrays` are fields of `Batch`. The dropout seed, if needed, is drawn from PyTorch's default generator."""
        sequence_indices = np.arange(len(self.is_token))[:, None]
        offsets = np.arange(self.is_token.shape[1])
        token_counts = self.is_token.cumsum(1)
        # For each column, the number of non-padding tokens in the earlier documents of its row.
        document_offsets = np.zeros_like(token_counts)
        if self.document_starts is not None:
            document_offsets = np.maximum.accumulate((token_counts - 1) * self.document_starts, axis=1)
        positions = (token_counts - 1 - document_offsets) * self.is_token
        fields: dict[str, np.ndarray] = {
            "input_ids": offsets,
            "targets": np.array(IGNORE_INDEX),
            "positions": positions,
            "sequence_indices": sequence_indices,
        }
        fill_values = {"targets": IGNORE_INDEX, "sequence_indices": -1}
        unpadded_fields = {}
        for name, values in (fields | arrays | {"offsets": offsets}).items():
            unpadded_fields[name] = self.unpad_array(values, fill_values.get(name, 0)).copy()
        has_dropout = training and any(rate for name, rate in vars(model).items() if name.endswith("_dropout"))
        seed = int(torch.randint(2**62, ())) if has_dropout else None
        inputs = ModelInputs(Batch(**unpadded_fields), device, seed, recompute_policy=recompute_policy)
        if self.token_indices is not None:
            for window in set(model.sliding_windows):
                if window or len(self.token_indices) > token_counts[:, -1].sum():
                    inputs.mask_cache[window] = self._build_attention_mask(
                        token_counts, document_offsets, window, model.is_causal
                    )
        return inputs

    def _build_attention_mask(
        self, token_counts: np.ndarray, document_offsets: np.ndarray, window: int | None, causal: bool
    ) -> AttentionMask:
        """`window` includes padding positions, and computed padding attends to its row's non-padding tokens."""
        assert self.token_indices is not None
        length = token_counts.shape[1]
        row_starts = np.searchsorted(self.token_indices // length, np.arange(len(token_counts)))[:, None]
        counts_before_window = np.pad(token_counts, ((0, 0), (min(window or length, length), 0)))[:, :length]
        padded_key_start = row_starts + np.maximum(counts_before_window, document_offsets)
        padded_key_stop = row_starts + (token_counts if causal else token_counts[:, -1:])
        # Filler rows get an empty key range.
        total_token_count = token_counts[:, -1].sum()
        key_start = self.unpad_array(padded_key_start, total_token_count)
        key_stop = self.unpad_array(padded_key_stop, total_token_count)
        return AttentionMask(key_start, key_stop, key_start.size)

    def unpad_tensor(self, x: Tensor) -> Tensor:
        """[batch, seq, hidden_size] -> [tokens, hidden_size]"""
        if self.token_indices is None:
            return x.flatten(0, 1)
        rows = x.flatten(0, 1).index_select(0, torch.from_numpy(self.token_indices).to(x.device))
        return torch.nn.functional.pad(rows, (0, 0, 0, self.filler_count))

    def pad_tensor(self, x: Tensor) -> Tensor:
        """The inverse of `unpad_tensor`, with zeros at the positions that were not computed."""
        if self.token_indices is not None:
            token_indices = torch.from_numpy(self.token_indices).to(x.device)
            x = x.new_zeros(self.is_token.size, x.shape[1]).index_copy(0, token_indices, x[: len(token_indices)])
        return x.view(*self.is_token.shape, -1)
