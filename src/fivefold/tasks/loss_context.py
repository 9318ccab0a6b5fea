"""The argument of `Task.compute_loss`."""

import functools

import numpy as np
from torch import Tensor

from fivefold.data import IGNORE_INDEX
from fivefold.models.common.inputs import ModelInputs


class LossContext:
    """One micro-batch of whole sequences. It is the same on all of its tensor- and context-parallel ranks.

    A dimension named `labels` has one entry per labeled token, in the order of `input_ids[label_mask]`.
    """

    def __init__(self, inputs: ModelInputs) -> None:
        self._inputs = inputs
        self._host_label_mask = inputs.batch.targets != IGNORE_INDEX
        self.metrics: dict[str, Tensor] = {}

    @functools.cached_property
    def input_ids(self) -> Tensor:
        """[batch, seq]. A row can hold several documents, and ends in padding."""
        return self._upload_copy(self._inputs.batch.input_ids)

    @functools.cached_property
    def positions(self) -> Tensor:
        """[batch, seq]: each token's index in its document. 0 on padding."""
        return self._upload_copy(self._inputs.batch.positions)

    @functools.cached_property
    def label_mask(self) -> Tensor:
        """[batch, seq], bool."""
        return self._upload_copy(self._host_label_mask)

    @functools.cached_property
    def targets(self) -> Tensor:
        """[labels]: the token ID that each labeled position must predict."""
        return self._upload_copy(self._inputs.batch.targets[self._host_label_mask])

    @functools.cached_property
    def sequence_indices(self) -> Tensor:
        """[labels]: the index of each token's sequence in the data set."""
        return self._upload_copy(self._inputs.batch.sequence_indices[self._host_label_mask])

    @functools.cached_property
    def document_indices(self) -> Tensor:
        """[labels]: each token's document, numbered from 0 among the micro-batch's documents that have labels."""
        start_counts = np.cumsum(self._inputs.batch.positions == 0)
        _, indices = np.unique(start_counts[self._host_label_mask.flatten()], return_inverse=True)
        return self._upload_copy(indices)

    def get_hidden_states(self) -> Tensor:
        """Return the head's input, [labels, hidden_size], in fp32."""
        raise NotImplementedError

    def compute_logits(self) -> Tensor:
        """Return the logits over the whole vocabulary, [labels, vocab_size], in fp32."""
        raise NotImplementedError

    def compute_log_probs(self) -> Tensor:
        """Return the log-probability of each target, [labels], in fp32, without materializing the logits."""
        raise NotImplementedError

    def add_metric(self, name: str, values: Tensor) -> None:
        """Record one value per loss term. The logged metric is their mean over the global batch."""
        self.metrics[name] = values.detach()

    def _upload_copy(self, array: np.ndarray) -> Tensor:
        """On a CPU the tensor would otherwise alias the batch, which the backward pass still reads."""
        return self._inputs.to_device(array.copy())


class ReferenceLossContext(LossContext):
    """For one unsharded process, from the [tokens, ...] tensors of the reference model."""

    def __init__(self, inputs: ModelInputs, hidden_states: Tensor, logits: Tensor) -> None:
        super().__init__(inputs)
        self._hidden_states = hidden_states
        self._logits = logits

    def get_hidden_states(self) -> Tensor:
        return self._hidden_states[self.label_mask.flatten()]

    def compute_logits(self) -> Tensor:
        return self._logits[self.label_mask.flatten()]

    def compute_log_probs(self) -> Tensor:
        log_probs = self.compute_logits().double().log_softmax(1)
        return log_probs.gather(1, self.targets[:, None])[:, 0].to(self._logits.dtype)
