"""The reference model without data-dependent branches, data-dependent shapes or device-to-host reads."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fivefold.backends.xla.static_batch import StaticBatch
from fivefold.data import IGNORE_INDEX
from fivefold.models.common.architecture import RotarySpec
from fivefold.models.common.blocks import Projection
from fivefold.models.common.inputs import Batch, ModelInputs, compute_dropout_site_keys
from fivefold.models.common.parameter_spec import ParameterSpec
from fivefold.models.reference_model import ReferenceModel
from fivefold.models.transformer import Transformer, TransformerBlock

ActivationSharding = Literal["residual", "tokens", "features"]
"""The sharding of a [tokens, features] array: like the residual stream, by dp only, or by dp with features by tp."""


class StaticInputs(ModelInputs):
    """Inputs whose tensors are already on the device. `pack_static_batch` has done the host-side preprocessing."""

    def __init__(self, tokens: StaticBatch, training: bool, dropout_sites: Mapping[int, Tensor] | None = None) -> None:
        """`dropout_sites` remaps dropout site IDs, so that one layer's program can run another layer."""
        batch = Batch(
            tokens.input_ids,
            tokens.targets,
            tokens.positions,
            tokens.is_token - 1,
            tokens.positions,
            None,
            tokens.position_ids,
        )
        super().__init__(batch, tokens.input_ids.device, 0 if training else None)
        self.tokens = tokens
        self._token_keys = tokens.dropout_keys
        self.dropout_sites = dropout_sites or {}

    def to_device(self, array: Any) -> Tensor:
        return array

    def get_token_type_ids(self, count: int) -> Tensor:
        return self.tokens.token_type_ids.flatten()

    def _get_site_keys(self, site: Any, indices: range) -> Tensor:
        return compute_dropout_site_keys(self.dropout_sites.get(site, site), indices, self.device)


def precompute_rotary_table(model: Transformer, length: int) -> Tensor:
    """Compute the table for all positions on the host, because the angles need fp64, which TPUs lack."""
    rotary = model.architecture.rotary
    if not rotary:
        return torch.zeros(())
    return ReferenceModel(model, {})._get_rotary_table(rotary, torch.arange(length), torch.float32)


class StaticModel(ReferenceModel):
    """`get_parameter` returns a spec's tensor as the model uses it. `constrain_sharding` annotates an activation."""

    def __init__(
        self,
        model: Transformer,
        get_parameter: Callable[[ParameterSpec], Tensor],
        rotary_table: Tensor,
        constrain_sharding: Callable[[Tensor, ActivationSharding], Tensor] = lambda x, _: x,
    ) -> None:
        super().__init__(model, {})
        self._read_parameter = get_parameter
        self.rotary_table = rotary_table
        self.constrain_sharding = constrain_sharding

    def run_layer_with_qk(self, inputs: ModelInputs, x: Tensor, index: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A layer's output, and its queries and keys if its attention is built in."""
        layer = self.model.layers[index]
        assert isinstance(layer, TransformerBlock)
        output, _ = self.run_layer(layer, self.constrain_sharding(x, "residual"), inputs)
        query_and_key = self._query_and_key if self.architecture.has_builtin_attention(index) else ()
        return self.constrain_sharding(output, "residual"), query_and_key

    def compute_loss_sums(self, inputs: StaticInputs, x: Tensor) -> Tensor:
        """Return [loss, log Z, (log Z)^2], summed over the labelled tokens."""
        logits = self.compute_logits(self.constrain_sharding(x, "tokens"), inputs)
        targets = inputs.tokens.targets.flatten()
        logits = self.constrain_sharding(logits, "features").float()
        log_z = logits.logsumexp(1)
        token_ids = torch.arange(logits.shape[1], device=x.device)
        # Unlike a gather, a masked sum can be sharded over tp.
        target_logits = torch.where(token_ids == targets[:, None], logits, 0.0).sum(1)
        per_token_terms = torch.stack([log_z - target_logits, log_z, log_z.square()])
        return torch.where(targets != IGNORE_INDEX, per_token_terms, 0.0).sum(1)

    def compute_attention_signals(self, inputs: StaticInputs, q: Tensor, k: Tensor, index: int) -> Tensor:
        """Return [maximum logit, entropy summed over queries and averaged over heads], excluding padding queries."""
        logits = self.compute_attention_logits(index, q, k, inputs).float()
        is_token = inputs.tokens.is_token[:, None] > 0
        entropy = logits.logsumexp(3) - (logits.softmax(3) * logits.masked_fill(logits == -torch.inf, 0.0)).sum(3)
        max_logit = torch.where(is_token, logits.amax(3), -torch.inf).amax()
        return torch.stack([max_logit, torch.where(is_token, entropy, 0.0).sum() / self.architecture.num_heads])

    def compute_attention_logits(self, layer: int, q: Tensor, k: Tensor, inputs: ModelInputs) -> Tensor:
        self._query_and_key = q, k
        return super().compute_attention_logits(layer, q, k, inputs)

    def _get_parameter(self, spec: ParameterSpec) -> Tensor:
        return self._read_parameter(spec)

    def _apply_projections(self, projection: Projection, x: Tensor, inputs: ModelInputs) -> list[Tensor]:
        shardings_by_tp_split: dict[object, tuple[ActivationSharding, ActivationSharding]] = {
            "rows": ("tokens", "features"),
            "columns": ("features", "residual"),
        }
        input_sharding, output_sharding = shardings_by_tp_split.get(
            projection.weight.specs[0].tp_split, ("tokens", "tokens")
        )
        outputs = super()._apply_projections(projection, self.constrain_sharding(x, input_sharding), inputs)
        return [self.constrain_sharding(y, output_sharding) for y in outputs]

    def _get_rotary_table(self, rotary: RotarySpec, positions: Tensor, dtype: torch.dtype) -> Tensor:
        return self.rotary_table[:, positions]
