"""`fivefold.fuse`: runs the fused layers and loss inside a transformers model.

The model keeps its modules and parameters. Only two `forward` methods change, the base model's and a language model's.
Each falls back to transformers for a call that it cannot reproduce exactly.
"""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fivefold.config import RunConfig
from fivefold.data import IGNORE_INDEX
from fivefold.distributed.module_sharding.module_state import get_module_state
from fivefold.fusion import parameter_binding
from fivefold.fusion.compatibility import (
    FUSED_FORWARDS,
    ExpectedModelStructure,
    find_hook,
    find_incompatibility,
    has_custom_forward,
)
from fivefold.fusion.document_boundaries import find_document_starts, isolate_documents
from fivefold.fusion.fused_loss import compute_loss_sum
from fivefold.fusion.layer_graphs import LayerGraphs
from fivefold.fusion.lazy_logits import make_lazy_logits_output
from fivefold.fusion.unpadding import TokenUnpadder
from fivefold.kernels.fp8_matmul import Fp8MatmulBackend
from fivefold.kernels.fp8_scaling import Fp8Scaling, ScalingMode
from fivefold.models.common.inputs import SELECTIVE_RECOMPUTE, ModelInputs, RecomputePolicy
from fivefold.models.common.stacked_weight import StackedWeight, collect_weights
from fivefold.models.families import parse_architecture
from fivefold.models.transformer import Transformer
from fivefold.utils.errors import UserError

_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
# Arguments that do not change the fused result. The last four duplicate the boundaries in position_ids.
_HINT_ARGUMENTS = {
    "use_cache",
    "return_dict",
    "num_items_in_batch",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
}


def fuse[M: nn.Module](model: M, *, cuda_graphs: bool = True) -> M:
    """Makes a transformers model of a supported family train on the fused kernels, and returns it.

    With `cuda_graphs`, small micro-batches on a GPU replay the layers as CUDA graphs.
    """
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise UserError(f"fuse takes a transformers model, not {type(model).__name__}")
    pretrained_model: Any = model
    fusion = _Fusion(pretrained_model, cuda_graphs)
    if has_custom_forward(pretrained_model.base_model):
        _warn_unfused(f"{type(pretrained_model.base_model).__name__} has a custom forward method")
    else:
        _install_fusion(pretrained_model, fusion)
    return model


def _install_fusion(model: Any, fusion: "_Fusion") -> None:
    model.base_model._fusion = fusion
    _replace_forward(model.base_model, _Fusion.forward_base_model)
    if fusion.fuses_loss:
        _replace_forward(model, _Fusion.forward_with_loss)


def _warn_unfused(reason: str) -> None:
    warnings.warn(f"fivefold.fuse leaves this model to transformers' own code: {reason}.", stacklevel=1)


def fuse_submodules(module: nn.Module, config: RunConfig) -> dict[nn.Module, list[list[Tensor]]]:
    """Fuse the compatible transformers models in `module` for an engine, preserving all of their outputs.

    Return each fused model with the groups of parameters that its kernels read as one matrix.
    """
    fused = {}
    # A replay adds micro-batches' gradients in another order, and a resumed run would not replay its first ones.
    uses_graphs = config.cuda_graphs and not config.deterministic
    for model in _iterate_transformers_models(module):
        try:
            fusion = _Fusion(model, uses_graphs, uses_fp8=config.precision == "fp8")
        except UserError:
            continue
        replaced_model = model if fusion.fuses_loss else model.base_model
        if (
            has_custom_forward(model.base_model)
            or fusion.spec.find_modification(replaced_model)
            or find_hook(replaced_model)
        ):
            continue
        _install_fusion(model, fusion)
        fusion.computes_padding = True
        fusion.keeps_logits = True
        fusion.recompute = config.recompute
        stacks = (fusion._get_source_parameters(model, weight) for weight in collect_weights(fusion.fused_model.layers))
        fused[model] = [stack for stack in stacks if len(stack) > 1]
    return fused


def _iterate_transformers_models(module: Any) -> Iterator[Any]:
    """A user's subclass may override `forward`, so only the base model inside it is yielded."""
    if not (type(module).__module__.startswith("transformers.models.") and hasattr(module, "base_model")):
        for child in module.children():
            yield from _iterate_transformers_models(child)
        return
    yield module


def _replace_forward(module: Any, fused_forward: Callable[..., Any]) -> None:
    original_forward = type(module).forward

    @functools.wraps(original_forward)  # the Trainer reads the signature to choose a data set's columns
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        fusion = self.base_model._fusion
        if fusion.architecture.vocab_size != self.config.vocab_size:  # the embeddings have been resized
            fusion.bind_model(self)
        call_arguments = dict(zip(parameter_names, arguments, strict=False)) | keywords
        call_arguments = {key: value for key, value in call_arguments.items() if value is not None}
        if not fusion.is_bypassed and (output := fused_forward(fusion, self, call_arguments)) is not None:
            return output if call_arguments.get("return_dict", self.config.return_dict) else output.to_tuple()
        if self is self.base_model:
            isolated = isolate_documents(call_arguments) if fusion.architecture.is_causal else None
            if isolated is None:
                return original_forward(self, *arguments, **keywords)
            return original_forward(self, **isolated)
        # Labels on padding need the values that transformers computes there.
        fusion.is_bypassed = "labels" in call_arguments and fusion.has_labels_on_padding(call_arguments)
        try:
            return original_forward(self, *arguments, **keywords)
        finally:
            fusion.is_bypassed = False

    parameter_names = list(inspect.signature(original_forward).parameters)[1:]
    uncompiled_forward = torch.compiler.disable(forward)
    FUSED_FORWARDS.add(uncompiled_forward)
    module.forward = MethodType(uncompiled_forward, module)


def _check_index_range(name: str, indices: np.ndarray, size: int) -> None:
    """Raise UserError for an index outside [0, `size`). A `size` of 0 means that the model has no such embedding."""
    if not size:
        return
    invalid_indices = indices[(indices < 0) | (indices >= size)]
    if len(invalid_indices):
        raise UserError(f"{name} holds {invalid_indices[0]}, and the model takes 0 to {size - 1}")


class _Fusion:
    def __init__(self, model: Any, uses_graphs: bool, uses_fp8: bool = False) -> None:
        self.uses_graphs = uses_graphs
        self.uses_fp8 = uses_fp8
        class_name = type(model).__name__
        is_custom = has_custom_forward(model)
        self.fuses_loss = class_name.endswith(("ForCausalLM", "ForMaskedLM", "LMHeadModel")) and not is_custom
        # A span head's softmax runs over the padding too, and a custom head may read it.
        self.computes_padding = class_name.endswith("ForQuestionAnswering") or is_custom
        self.is_bypassed = False
        self.keeps_logits = False
        self.recompute = "none"
        self.bind_model(model)

    def bind_model(self, model: Any) -> None:
        self.architecture = parse_architecture(model.config.to_dict())
        self.fused_model = Transformer(self.architecture)
        self.graphs: LayerGraphs | None = None
        if self.uses_graphs:
            self.graphs = LayerGraphs(self.fused_model.layers, self.architecture, self.uses_fp8)
        self.fp8_scaling: Fp8Scaling | None = None
        self.prefix = f"{self.architecture.module_names.base_prefix}."
        output = self.fused_model.output
        units: list[nn.Module] = [self.fused_model.embedding, *self.fused_model.layers]
        if output.norm:
            units.append(output.norm)
        try:
            for unit in units:
                for weight in collect_weights(unit):
                    self._get_source_parameters(model, weight)
        except AttributeError as error:
            raise UserError(f"this {type(model).__name__} is not laid out as fuse expects: {error}") from None
        self.spec = ExpectedModelStructure(model, includes_head=self.fuses_loss)

    def _get_source_parameters(self, model: Any, weight: StackedWeight) -> list[Tensor]:
        names = list(dict.fromkeys(part.name for part in weight.specs))
        if self.architecture.moe:  # in memory, transformers also stacks the experts, under different names
            names = [name.replace("block_sparse_moe", "mlp") for name in names]
            if weight.specs[0].expert_index is not None:
                stacked_name = "down_proj" if weight.specs[0].tp_split == "columns" else "gate_up_proj"
                names = [f"{names[0].partition('.experts.')[0]}.experts.{stacked_name}"]
        is_in_base_model = names[0].startswith(self.prefix)
        root = model.base_model if is_in_base_model else model
        return [functools.reduce(getattr, name.removeprefix(self.prefix).split("."), root) for name in names]

    def _can_fuse_call(self, model: Any, call_arguments: dict[str, Any], *handled_keys: str) -> bool:
        config = model.config
        mask = call_arguments.get("attention_mask")
        input_ids = call_arguments.get("input_ids")
        for key in call_arguments.keys() - {*_TOKEN_ARGUMENTS, *_HINT_ARGUMENTS, *handled_keys}:
            value = call_arguments[key]
            if not (isinstance(value, int) and value == 0):
                return False
        output_flags = ("output_attentions", "output_hidden_states", "output_router_logits")
        if any(call_arguments.get(key, getattr(config, key, False)) for key in output_flags):
            return False
        if input_ids is None or input_ids.ndim != 2 or not input_ids.numel():
            return False
        if self.architecture.is_causal:
            uses_cache = call_arguments.get("use_cache", getattr(config, "use_cache", False))
            if (uses_cache and not model.training) or "token_type_ids" in call_arguments:
                return False
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != input_ids.shape):
            return False
        if reason := find_incompatibility(model, self.spec):
            _warn_unfused(reason)
        return not reason

    def has_labels_on_padding(self, call_arguments: dict[str, Any]) -> bool:
        mask = call_arguments.get("attention_mask")
        labels = call_arguments["labels"]
        if not isinstance(mask, Tensor) or mask.shape != labels.shape:
            return False
        is_labeled = self._get_targets(labels) != IGNORE_INDEX
        return bool(is_labeled[mask.cpu().numpy() == 0].any())

    def _get_targets(self, labels: Tensor) -> np.ndarray:
        targets = labels.cpu().numpy()
        if not self.architecture.is_causal:
            return targets
        return np.pad(targets[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX)

    def _run_layers(
        self, model: Any, call_arguments: dict[str, Any], targets: np.ndarray | None
    ) -> tuple[TokenUnpadder, ModelInputs, Tensor]:
        input_ids, mask, positions, token_type_ids = (
            call_arguments[key].cpu().numpy() if key in call_arguments else None for key in _TOKEN_ARGUMENTS
        )
        assert input_ids is not None
        architecture = self.architecture
        document_starts = None
        if positions is not None and architecture.is_causal:
            if mask is None:  # transformers' rule for the boundaries of packed documents
                document_starts = np.broadcast_to(np.diff(positions, prepend=-2) != 1, input_ids.shape)
            else:
                document_starts = find_document_starts(positions, mask != 0)
        if positions is None and architecture.positions_after_padding:
            is_not_pad_token = input_ids != architecture.pad_token_id
            positions = is_not_pad_token.cumsum(1) * is_not_pad_token + architecture.pad_token_id
        if positions is None:
            positions = np.arange(input_ids.shape[1])

        arrays = {"input_ids": input_ids, "position_ids": positions}
        _check_index_range("input_ids", input_ids, architecture.vocab_size)
        if targets is not None:
            arrays["targets"] = targets
            _check_index_range("labels", targets[targets != IGNORE_INDEX], architecture.vocab_size)
        _check_index_range("positions", positions, architecture.num_learned_positions)
        if token_type_ids is not None:
            arrays["token_type_ids"] = token_type_ids
            _check_index_range("token_type_ids", token_type_ids, architecture.type_vocab_size)

        needs_output = np.array(self.computes_padding) if targets is None else targets != IGNORE_INDEX
        sources = functools.partial(self._get_source_parameters, model)
        embedding_weight = sources(self.fused_model.embedding.token_embedding)[0]
        is_token = np.ones(input_ids.shape, bool) if mask is None else mask != 0
        unpadder = TokenUnpadder(is_token, needs_output, document_starts, embedding_weight.is_cpu)
        recompute_policy = SELECTIVE_RECOMPUTE if self.recompute == "selective" else RecomputePolicy()
        inputs = unpadder.build_inputs(
            architecture, embedding_weight.device, model.training, recompute_policy, **arrays
        )
        dtype = parameter_binding.get_compute_dtype(embedding_weight)
        x = parameter_binding.call_with_parameters(
            self.fused_model.embedding, sources, embedding_weight.dtype, None, inputs
        )
        is_checkpointed = model.training and any(
            vars(module).get("gradient_checkpointing") for module in model.modules()
        )
        on_demand = getattr(get_module_state(embedding_weight), "on_demand", None)
        recomputes = is_checkpointed or self.recompute == "full"
        if self.uses_fp8:
            self._set_fp8_mode(ScalingMode.CURRENT if model.training else ScalingMode.OFF, embedding_weight.device)
        can_replay = model.training and not recomputes and not on_demand
        if self.graphs and can_replay and (replayed := self.graphs.run(x, inputs, sources, dtype)) is not None:
            return unpadder, inputs, replayed
        for layer in self.fused_model.layers:
            run_layer = functools.partial(parameter_binding.call_with_parameters, layer, sources, dtype)
            if recomputes:
                run_layer = functools.partial(torch.utils.checkpoint.checkpoint, run_layer, use_reentrant=False)
            x = on_demand.call_unit(layer, run_layer, x, inputs) if on_demand else run_layer(x, inputs)
        return unpadder, inputs, x

    def _set_fp8_mode(self, mode: ScalingMode, device: torch.device) -> None:
        """Use current scaling: the user's step cannot be repeated after a delayed scale saturates."""
        if self.fp8_scaling is None:
            matrices = [
                weight for weight in collect_weights(self.fused_model.layers) if weight.specs[0].is_hidden_matrix
            ]
            self.fp8_scaling = Fp8Scaling([weight.specs[0].name for weight in matrices], device, caches_weights=False)
            for index, weight in enumerate(matrices):
                vars(weight)["matmul_backend"] = Fp8MatmulBackend(self.fp8_scaling, index)
        self.fp8_scaling.mode = mode

    def forward_base_model(self, base_model: Any, call_arguments: dict[str, Any]) -> Any:
        from transformers import modeling_outputs as outputs

        if not self._can_fuse_call(base_model, call_arguments):
            return None
        unpadder, _, x = self._run_layers(base_model, call_arguments, None)
        dtype = base_model.get_input_embeddings().weight.dtype
        if norm := self.fused_model.output.norm:
            x = parameter_binding.call_with_parameters(
                norm, functools.partial(self._get_source_parameters, base_model), dtype, x
            )
        hidden = unpadder.pad_tensor(x.to(dtype))
        if self.architecture.moe:
            return outputs.MoeModelOutputWithPast(last_hidden_state=hidden)
        if not hasattr(base_model, "pooler"):
            return outputs.BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden)
        pooled = None if base_model.pooler is None else base_model.pooler(hidden)
        return outputs.BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=hidden, pooler_output=pooled)

    def forward_with_loss(self, model: Any, call_arguments: dict[str, Any]) -> Any:
        """Compute the training loss without logits. With `keeps_logits`, the output computes them on first access."""
        from transformers import modeling_outputs as outputs

        if not (model.training and "labels" in call_arguments and self._can_fuse_call(model, call_arguments, "labels")):
            return None
        if call_arguments["labels"].shape != call_arguments["input_ids"].shape or "_loss_function" in vars(model):
            return None
        targets = self._get_targets(call_arguments["labels"])
        head = model.get_output_embeddings()
        unpadder, inputs, residual = self._run_layers(model, call_arguments, targets)
        x = parameter_binding.call_with_parameters(
            self.fused_model.output,
            functools.partial(self._get_source_parameters, model),
            parameter_binding.get_compute_dtype(head.weight),
            residual,
            inputs,
        )
        # transformers' masked models do not take the Trainer's count of labels.
        label_count = call_arguments.get("num_items_in_batch") if self.architecture.is_causal else None
        stacked_view = parameter_binding.get_stacked_view([head.weight], tuple(head.weight.shape))
        head_weight = head.weight if stacked_view is None else stacked_view
        loss_sum = compute_loss_sum(x, head_weight, head.bias, inputs.labeled_rows[1])
        if label_count is None:
            label_count = int((targets != IGNORE_INDEX).sum())
        loss = loss_sum / label_count
        output_class = outputs.CausalLMOutputWithPast if self.architecture.is_causal else outputs.MaskedLMOutput
        if not self.keeps_logits:
            return output_class(loss=loss)
        return make_lazy_logits_output(
            output_class, loss, self._make_logits_function(model, unpadder, inputs, residual)
        )

    def _make_logits_function(
        self, model: Any, unpadder: TokenUnpadder, inputs: ModelInputs, x: Tensor
    ) -> Callable[[], Tensor]:
        """The function uses copies of the head's weights, which may be updated or resharded before it is called."""
        head = model.get_output_embeddings()
        is_grad_enabled = torch.is_grad_enabled()
        source_copies = {}
        for weight in collect_weights(self.fused_model.output):
            source_copies[weight] = [source.clone() for source in self._get_source_parameters(model, weight)]
        head_weight = head.weight.clone()
        head_bias = None if head.bias is None else head.bias.clone()
        dtype = parameter_binding.get_compute_dtype(head_weight)

        def compute_logits() -> Tensor:
            batch = dataclasses.replace(inputs.batch, targets=np.zeros_like(inputs.batch.targets))
            with torch.set_grad_enabled(is_grad_enabled):
                hidden = parameter_binding.call_with_parameters(
                    self.fused_model.output, source_copies.__getitem__, dtype, x, ModelInputs(batch, x.device)
                )
                bias = None if head_bias is None else head_bias.to(dtype)
                logits = nn.functional.linear(hidden.to(dtype), head_weight.to(dtype), bias)
                return unpadder.pad_tensor(logits)

        return compute_logits
