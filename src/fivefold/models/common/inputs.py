"""The model's inputs for one micro-batch. Masks, rotary tables and dropout keys are computed once for all layers."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fivefold.data import IGNORE_INDEX
from fivefold.kernels.attention_mask import AttentionMask
from fivefold.kernels.compilation import fuse_kernel_on_cuda
from fivefold.kernels.dropout import DropoutSpec, hash_int32
from fivefold.kernels.norm import NormSavePolicy
from fivefold.kernels.rotary import compute_rotary_table
from fivefold.kernels.tile_sizes import get_head_row_count
from fivefold.kernels.uploads import StaticUploads, upload_array
from fivefold.models.common.architecture import Architecture, RotarySpec

_GOLDEN_RATIO_INCREMENT = -0x61C88647  # 2^32 divided by the golden ratio; its multiples are evenly distributed


def compute_dropout_site_keys(site: int | Tensor, indices: range, device: torch.device) -> Tensor:
    counter = torch.arange(indices.start, indices.stop, dtype=torch.int32, device=device)
    return hash_int32(hash_int32(counter + 1) + site)


@functools.lru_cache(4096)
def _get_host_site_keys(site: int, indices: range) -> np.ndarray:
    return compute_dropout_site_keys(site, indices, torch.device("cpu")).numpy()


@functools.cache  # never evicted, since a CUDA graph may hold the address
def _get_device_site_keys(site: int, indices: range, device: torch.device) -> Tensor:
    return upload_array(_get_host_site_keys(site, indices), device)


@fuse_kernel_on_cuda
def _make_attention_keys(token_keys: Tensor, head_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the dropout keys of the queries, [batch, heads, seq], and of the columns, [seq].

    The sum of a row key and a column key depends only on the query token and its distance from the key token, so it
    does not change when sequences are concatenated.
    """
    column_keys = (
        torch.arange(token_keys.shape[1], dtype=torch.int32, device=token_keys.device) * _GOLDEN_RATIO_INCREMENT
    )
    return hash_int32(token_keys[:, None] ^ head_keys[:, None]) - column_keys, column_keys


def _upload_mask(
    static_upload: Callable[..., Tensor],
    window: int | None,
    causal: bool,
    example: AttentionMask,
    make_array: Callable[[AttentionMask], np.ndarray],
) -> Tensor:
    return static_upload(lambda inputs: make_array(inputs.get_attention_mask(window, causal)), make_array(example))


@dataclass
class Batch:
    """Full sequences in host memory. Every array is [batch, seq], int64."""

    input_ids: np.ndarray
    targets: np.ndarray
    """The label of each token, or IGNORE_INDEX."""
    positions: np.ndarray
    """The token's index in its document."""
    sequence_indices: np.ndarray
    """The run-wide index of the token's source sequence; -1 for padding."""
    offsets: np.ndarray
    """The token's index in that sequence."""
    token_type_ids: np.ndarray | None = None
    """BERT's segment ids. None means 0 for every token."""
    position_ids: np.ndarray | None = None
    """Caller-supplied indices for the position embeddings, used instead of `positions`."""


class RecomputePolicy(NamedTuple):
    """The activations that the backward pass recomputes instead of saving."""

    norm: NormSavePolicy = "both"
    activation: bool = False
    attention: bool = False


SELECTIVE_RECOMPUTE = RecomputePolicy("input", activation=True, attention=True)


@dataclass(eq=False)
class ModelInputs:
    batch: Batch
    device: torch.device
    seed: int | None = None
    """None in evaluation, which has no dropout."""
    aux_loss_scale: float = 0.0
    """The weight of one token in the experts' balance loss."""
    local_columns: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """The sequence positions that this rank computes."""
    residual_slice: slice = field(default_factory=lambda: slice(None))
    """The slice of the flattened local tokens whose residual stream this rank holds."""
    recompute_policy: RecomputePolicy = field(default_factory=RecomputePolicy)
    z_loss: float = 0.0
    label_scale: float = 0.0
    """The weight of one labelled token in the gradient."""
    static_upload: Callable[[Callable[["ModelInputs"], np.ndarray], np.ndarray], Tensor] | None = None
    """Set while a CUDA graph is captured: see `StaticUploads.add`."""
    mask_cache: dict[object, AttentionMask] = field(default_factory=dict)
    _tables: dict[int, Tensor] = field(default_factory=dict)
    _uploaded_byte_count: int = 0

    def to_device(self, array: np.ndarray) -> Tensor:
        if self.static_upload:
            raise RuntimeError(
                "a CUDA graph would keep this batch's array for all later batches: use ModelInputs.upload"
            )
        self._uploaded_byte_count += StaticUploads.get_padded_size(array.nbytes)
        return upload_array(array, self.device)

    def upload(self, make_array: Callable[["ModelInputs"], np.ndarray]) -> Tensor:
        """Return `make_array(self)` on the device. A CUDA graph calls it with the new batch before each replay."""
        array = make_array(self)
        return self.static_upload(make_array, array) if self.static_upload else self.to_device(array)

    def make_static(self, uploads: StaticUploads, micro_batch_index: int) -> "ModelInputs":
        """Return a copy without device tensors, for capturing a CUDA graph. Call it after an uncaptured pass."""
        static_upload = functools.partial(uploads.add, micro_batch_index)
        masks: dict[object, AttentionMask] = {
            window: replace(
                mask, upload=functools.partial(_upload_mask, static_upload, window, mask.causal), _ranges={}
            )
            for window, mask in self.mask_cache.items()
            if window is None or isinstance(window, int)  # the other entries are slices of these masks
        }
        return replace(self, static_upload=static_upload, mask_cache=masks, _tables={})

    @property
    def uploaded_byte_count(self) -> int:
        mask_byte_counts = [StaticUploads.get_padded_size(8 * mask.key_start.size) for mask in self.mask_cache.values()]
        return self._uploaded_byte_count + sum(mask_byte_counts)

    def get_signature(self, model: Architecture) -> Hashable:
        """Return the properties of the batch that determine which kernels run, and with which shapes."""
        sequence_count = len(self._host_membership[1]) if model.moe else None
        return self.get_layer_signature(model), self._head_row_count, sequence_count

    def get_layer_signature(self, model: Architecture) -> Hashable:
        masks = [self.get_attention_mask(window, model.is_causal) for window in dict.fromkeys(model.sliding_windows)]
        return self.batch.input_ids.shape, tuple((mask.is_unpacked, mask.positions is None) for mask in masks)

    def select_local_tokens(self, array: np.ndarray) -> np.ndarray:
        """[batch, seq] -> [tokens]"""
        return array[:, self.local_columns].reshape(-1)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self.batch.input_ids[:, self.local_columns].shape

    @functools.cached_property
    def input_ids(self) -> Tensor:
        return self.upload(lambda inputs: inputs.select_local_tokens(inputs.batch.input_ids))

    @functools.cached_property
    def positions(self) -> Tensor:
        return self.upload(ModelInputs._get_host_positions)

    def _get_host_positions(self) -> np.ndarray:
        position_ids = self.batch.position_ids
        return self.select_local_tokens(self.batch.positions if position_ids is None else position_ids)

    def get_offset_positions(self, pad_token_id: int) -> Tensor:
        """Return RoBERTa's position ids, which start at `pad_token_id` + 1 in each document."""
        if self.batch.position_ids is not None:
            return self.positions

        def make_array(inputs: ModelInputs) -> np.ndarray:
            is_token = inputs.batch.input_ids != pad_token_id
            token_counts = is_token.cumsum(1)
            document_starts = np.arange(is_token.shape[1]) - inputs.batch.positions
            document_offsets = np.take_along_axis(token_counts - is_token, document_starts, 1)
            return inputs.select_local_tokens((token_counts - document_offsets) * is_token + pad_token_id)

        return self.upload(make_array)

    def get_token_type_ids(self, type_vocab_size: int) -> Tensor:
        """Return the local token type ids. They are all 0 if `type_vocab_size` is 1."""

        def make_array(inputs: ModelInputs) -> np.ndarray:
            token_type_ids = inputs.batch.token_type_ids
            if token_type_ids is None or type_vocab_size == 1:
                token_type_ids = np.zeros_like(inputs.batch.input_ids)
            return inputs.select_local_tokens(token_type_ids)

        return self.upload(make_array)

    @functools.cached_property
    def labeled_rows(self) -> tuple[Tensor | None, Tensor]:
        """The indices of the local tokens that the head processes (None for all), and their targets."""
        if self._head_row_count == len(self._host_targets):
            return None, self.upload(lambda inputs: inputs._host_targets)
        rows = self.upload(lambda inputs: inputs._head_rows)
        return rows, self.upload(lambda inputs: inputs._host_targets[inputs._head_rows])

    @functools.cached_property
    def _host_targets(self) -> np.ndarray:
        return self.select_local_tokens(self.batch.targets)

    @functools.cached_property
    def _head_row_count(self) -> int:
        labeled_count = int(np.count_nonzero(self._host_targets != IGNORE_INDEX))
        return get_head_row_count(labeled_count, len(self._host_targets), self.device.type == "cpu")

    @functools.cached_property
    def _head_rows(self) -> np.ndarray:
        return np.argsort(self._host_targets == IGNORE_INDEX, kind="stable")[: self._head_row_count]

    def get_attention_mask(self, window: int | None, causal: bool = True) -> AttentionMask:
        """Return the mask of the full sequences, not only of the local tokens."""
        if window not in self.mask_cache:
            self.mask_cache[window] = AttentionMask.from_positions(self.batch.positions, window, causal)
        return self.mask_cache[window]

    def get_rotary_table(self, rotary: RotarySpec) -> Tensor:
        if id(rotary) not in self._tables:
            frequencies = self.upload(lambda _: np.array(rotary.frequencies))
            self._tables[id(rotary)] = compute_rotary_table(self.positions, frequencies, rotary.attention_factor)
        return self._tables[id(rotary)]

    @functools.cached_property
    def sequence_membership(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence index within this batch, and `aux_loss_scale` / length for each sequence.

        The weight is 0 for padding, and for the unused entries that round the sequence count up to a power of two.
        """
        membership = self.upload(lambda inputs: inputs._host_membership[0])
        return membership, self.upload(lambda inputs: inputs._host_membership[1])

    @functools.cached_property
    def _host_membership(self) -> tuple[np.ndarray, np.ndarray]:
        sequence_ids, membership, lengths = np.unique(
            self.batch.sequence_indices, return_inverse=True, return_counts=True
        )
        loss_weights = np.zeros(1 << (len(sequence_ids) - 1).bit_length(), np.float32)
        loss_weights[: len(sequence_ids)] = np.where(sequence_ids < 0, 0, self.aux_loss_scale / lengths)
        return self.select_local_tokens(membership.reshape(self.batch.input_ids.shape)), loss_weights

    @functools.cached_property
    def _host_token_keys(self) -> np.ndarray:
        assert self.seed is not None
        keys = torch.zeros((), dtype=torch.int32)
        for word in (np.array([self.seed]), self.batch.sequence_indices, self.batch.offsets):
            for half in (word, word >> 32):
                keys = hash_int32(keys + 1) ^ torch.from_numpy(half.astype(np.int32))
        return hash_int32(keys).numpy()

    @functools.cached_property
    def _token_keys(self) -> Tensor:
        """[batch, seq], for the full sequences."""
        return self.upload(lambda inputs: inputs._host_token_keys)

    @functools.cached_property
    def _local_token_keys(self) -> Tensor:
        if isinstance(self.local_columns, slice):
            return self._token_keys[:, self.local_columns].flatten()
        return self.upload(lambda inputs: inputs.select_local_tokens(inputs._host_token_keys))

    def _get_site_keys(self, site: int, indices: range) -> Tensor:
        if self.device.type == "cuda":
            return _get_device_site_keys(site, indices, self.device)
        return upload_array(_get_host_site_keys(site, indices), self.device)

    def get_residual_dropout(self, rate: float, site: int, hidden_size: int) -> DropoutSpec | None:
        """`site` is the id that distinguishes the model's dropout layers."""
        dropout = self.get_input_dropout(rate, site, range(hidden_size))
        return dropout and dropout._replace(row_keys=dropout.row_keys[self.residual_slice])

    def get_input_dropout(self, rate: float, site: int, columns: range) -> DropoutSpec | None:
        """Return the dropout of a matmul's input, for all local tokens and the local `columns`."""
        if not rate or self.seed is None:
            return None
        return DropoutSpec(rate, self._local_token_keys, self._get_site_keys(site, columns))

    def get_attention_dropout(self, rate: float, site: int, heads: range) -> DropoutSpec | None:
        """Return the attention dropout of the local `heads`, for the full sequences."""
        if not rate or self.seed is None:
            return None
        row_keys, column_keys = _make_attention_keys(self._token_keys, self._get_site_keys(site, heads))
        return DropoutSpec(rate, row_keys.mT, column_keys)
