"""Associates a loss with the forward passes that produced it, to weight it by their label counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from fivefold.data import IGNORE_INDEX
from fivefold.distributed.module_sharding.on_demand import iterate_tensors
from fivefold.fusion.lazy_logits import register_logits_callback
from fivefold.utils.errors import UserError


@dataclass(frozen=True, eq=False)
class ForwardPass:
    label_count: int | None
    update_count: int
    """The optimizer updates that the engine had made before this pass."""
    loss_divisor: int | None = None
    """The call's `num_items_in_batch`, by which transformers divides the summed loss."""


class ForwardPassTracker:
    """Records each pass on the autograd nodes of its outputs, so a record lives exactly as long as its graph."""

    def __init__(self) -> None:
        self._metadata_key = object()  # a graph may run through several engines

    def record_pass(self, output: Any, forward_pass: ForwardPass) -> None:
        for tensor in iterate_tensors(output):
            self._mark_tensor(forward_pass, tensor)
        register_logits_callback(output, partial(self._mark_tensor, forward_pass))

    def _mark_tensor(self, forward_pass: ForwardPass, tensor: Tensor) -> None:
        # An in-place operation on a view continues the graph of its base.
        for aliased_tensor in (tensor, tensor._base):
            if aliased_tensor is not None and aliased_tensor.grad_fn is not None:
                metadata: Any = aliased_tensor.grad_fn.metadata
                metadata[self._metadata_key] = forward_pass

    def find_passes(self, loss: Tensor) -> set[ForwardPass]:
        """The passes whose outputs `loss` is computed from. The search does not continue into them."""
        passes: set[ForwardPass] = set()
        visited_nodes = set()
        pending_nodes: list[Any] = [loss.grad_fn]
        while pending_nodes:
            node = pending_nodes.pop()
            if node is None or node in visited_nodes:
                continue
            visited_nodes.add(node)
            if forward_pass := node.metadata.get(self._metadata_key):
                passes.add(forward_pass)
            else:
                pending_nodes.extend(next_node for next_node, _ in node.next_functions)
        return passes


def sum_label_counts(passes: set[ForwardPass]) -> int | None:
    for forward_pass in passes:
        label_count, divisor = forward_pass.label_count, forward_pass.loss_divisor
        if label_count is not None and divisor not in (None, label_count):
            raise UserError(
                f"the model was called with num_items_in_batch={divisor}, so its loss is not the mean over its "
                f"{label_count} labels. Omit num_items_in_batch: the engine averages over the step's labels"
            )
    counts = [forward_pass.label_count for forward_pass in passes if forward_pass.label_count is not None]
    return sum(counts) if counts else None


def count_labels(model: nn.Module, keywords: Mapping[str, Any]) -> int | None:
    """The number of tokens in the loss of a transformers language model; None for any other call."""
    labels = keywords.get("labels")
    config = getattr(model, "config", None)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point() or config is None:
        return None
    if isinstance(shifted_labels := keywords.get("shift_labels"), Tensor):
        return int((shifted_labels != IGNORE_INDEX).sum())
    is_causal = any(name in cls.__name__ for cls in type(model).__mro__ for name in ("CausalLM", "LMHeadModel"))
    is_causal |= "ConditionalGeneration" in type(model).__name__ and not config.is_encoder_decoder
    return int((labels[:, int(is_causal) :] != IGNORE_INDEX).sum())
