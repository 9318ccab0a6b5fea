"""The modules after the last layer: the final norm, and the heads for token and answer span losses."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fivefold.data import IGNORE_INDEX, decode_spans
from fivefold.kernels.activation import apply_activation
from fivefold.kernels.gradient_sinks import accumulate_weight_grad
from fivefold.kernels.head_loss import compute_head_loss
from fivefold.kernels.linear import apply_linear
from fivefold.kernels.norm import ResidualBranch, add_residual
from fivefold.models.common.architecture import Architecture
from fivefold.models.common.blocks import Norm, Projection
from fivefold.models.common.inputs import ModelInputs
from fivefold.models.common.parallel_hooks import ParallelHooks
from fivefold.models.common.stacked_weight import StackedWeight, get_weight_value, make_matrix_spec, make_vector_spec


class OutputBlock(nn.Module):
    """Maps the residual stream to the head's input. For a token head, it selects only the labeled tokens."""

    def __init__(self, model: Architecture, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.architecture = model
        self.parallel_hooks = parallel_hooks
        names = model.module_names
        is_masked_lm = model.head_type == "masked_token"
        self.norm = Norm(model, names.final_norm) if names.final_norm else None
        transform_spec = make_matrix_spec(
            names.transform, model.hidden_size, model.hidden_size, init_std=model.init_std
        )
        self.transform = Projection([transform_spec], has_bias=True) if is_masked_lm else None
        self.transform_norm = Norm(model, names.transform_norm) if is_masked_lm else None
        self.dropout_site = 3 * model.num_layers + 1

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        x = self.norm(x) if self.norm else x
        if self.architecture.head_type == "span":
            dropout = inputs.get_residual_dropout(
                self.architecture.span_dropout, self.dropout_site, self.architecture.hidden_size
            )
            x = add_residual(None, ResidualBranch(x, None, dropout)) if dropout else x.float()
            return self.parallel_hooks.gather_tokens(x)
        x = self.parallel_hooks.gather_tokens(x)
        row_indices, _ = inputs.labeled_rows
        x = x if row_indices is None else x.index_select(0, row_indices)
        if self.transform and self.transform_norm:
            weight = self.transform.weight.value
            x = apply_linear(x.to(weight.dtype), weight, get_weight_value(self.transform.bias))
            x = apply_activation(x, self.architecture.activation, False)
            x = self.transform_norm(x.float())
        return x


class TokenHead(nn.Module):
    def __init__(self, model: Architecture, weight: StackedWeight, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.weight = weight
        self.parallel_hooks = parallel_hooks
        name = model.module_names.head_bias
        self.bias = StackedWeight([make_vector_spec(name, model.vocab_size, tp_split="vocabulary")]) if name else None

    def forward(self, x: Tensor, inputs: ModelInputs, scale: float | Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the sums [loss, log Z] and, unless `scale` is None, the gradient of `scale` * loss for `x`."""
        _, targets = inputs.labeled_rows
        is_labeled = targets != IGNORE_INDEX
        row_weights = None if scale is None else is_labeled.float() * scale
        losses, log_z, dx = compute_head_loss(
            x.detach(),
            self.weight.value,
            targets,
            row_weights,
            self.parallel_hooks.vocabulary_shard,
            inputs.z_loss,
            get_weight_value(self.bias),
        )
        return torch.where(is_labeled, torch.stack([losses, log_z]), 0).sum(1, dtype=torch.float64), dx


class SpanHead(nn.Module):
    """Computes a start logit and an end logit per token. Each has a softmax over the tokens of its window."""

    def __init__(self, model: Architecture, parallel_hooks: ParallelHooks) -> None:
        super().__init__()
        self.parallel_hooks = parallel_hooks
        self.projection = Projection(
            [make_matrix_spec(model.module_names.span_head, 2, model.hidden_size, init_std=model.init_std)],
            has_bias=True,
        )
        self.logits_callback: Callable[[ModelInputs, Tensor], None] | None = None
        """Receives the logits of the full sequences, [batch * seq, 2]."""

    def forward(self, x: Tensor, inputs: ModelInputs, scale: float | None) -> tuple[Tensor, Tensor | None]:
        """Return the same as `TokenHead.forward`. A window's loss is the mean of its start loss and end loss."""
        batch = inputs.batch
        weight = self.projection.weight.value
        bias = get_weight_value(self.projection.bias)
        assert bias is not None
        x = x.detach()
        fp32_weight = weight.detach().float()
        host_local_indices = inputs.select_local_tokens(np.arange(batch.input_ids.size).reshape(batch.input_ids.shape))
        local_indices = inputs.to_device(host_local_indices)
        local_logits = torch.addmm(bias.detach().float(), x, fp32_weight.T)
        logits = x.new_zeros(batch.input_ids.size, 2).index_copy_(0, local_indices, local_logits)
        logits = self.parallel_hooks.sum_over_sequence(logits)
        if self.logits_callback:
            self.logits_callback(inputs, logits)

        window_starts = np.flatnonzero(batch.targets != IGNORE_INDEX)
        window_stops = inputs.get_attention_mask(None, causal=False).key_stop.flat[window_starts]
        lengths = window_stops - window_starts % batch.input_ids.shape[1]
        columns = np.arange(lengths.max(initial=1))
        # [windows, max_length]
        window_indices = inputs.to_device(window_starts[:, None] + np.minimum(columns, lengths[:, None] - 1))
        is_padding = inputs.to_device(columns >= lengths[:, None])[..., None]
        window_logits = logits[window_indices].double().masked_fill(is_padding, -torch.inf)
        log_z = window_logits.logsumexp(1, keepdim=True)
        answers = inputs.to_device(decode_spans(batch.targets.flat[window_starts]))[:, None]
        terms = torch.stack([log_z - window_logits.gather(1, answers), log_z]).mean((2, 3))
        loss_sums = (terms * inputs.to_device(np.isin(window_starts, host_local_indices))).sum(1)
        if scale is None:
            return loss_sums, None

        logit_grads = (window_logits - log_z).exp() * (1 + 2 * inputs.z_loss * log_z)
        logit_grads.scatter_add_(1, answers, -torch.ones_like(log_z))
        d_logits = logit_grads.new_zeros(logits.shape)
        d_logits = d_logits.index_add_(0, window_indices.flatten(), logit_grads.flatten(0, 1))[local_indices]
        d_logits *= scale / 2 / self.parallel_hooks.replica_count
        accumulate_weight_grad(weight, d_logits.float().T @ x)
        accumulate_weight_grad(bias, d_logits.sum(0).float())
        return loss_sums, d_logits.float() @ fp32_weight
