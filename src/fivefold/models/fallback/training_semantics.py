"""The config keys of a fallback model that affect its loss and which documents may share a batch."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fivefold.utils.errors import UserError

_BALANCE_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_Z_LOSS_KEY = "z_loss_coefficient"
_LOSS_KEY = re.compile(r"(aux|z|balanc[a-z]*)_loss|loss_(coef|weight|alpha|lambda|scaling)")
_EXPERT_PARAMETER = re.compile(r"expert|router|moe")


def iterate_settings(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields every key and value, including those of nested sections such as DBRX's `ffn_config`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from iterate_settings(value)
        else:
            yield str(key), value


def freeze_other_modalities(module: Any) -> None:
    """Text gives a vision or audio tower no gradient, so training would only shrink it by weight decay."""
    config = module.config
    text_config = getattr(config, "text_config", None)
    other_configs = [getattr(config, key, None) for key in ("vision_config", "audio_config")]
    other_types = {type(other_config) for other_config in other_configs if other_config is not None}
    for child in module.modules():
        if type(getattr(child, "config", None)) in other_types:
            child.requires_grad_(False)
    if text_config is None:
        return
    # Projectors lie outside both the towers and the language model.
    text_modules = [child for child in module.modules() if type(getattr(child, "config", None)) is type(text_config)]
    if text_modules:
        text_modules.append(module.get_output_embeddings())
        text_parameters = {parameter for child in text_modules if child is not None for parameter in child.parameters()}
        for parameter in set(module.parameters()) - text_parameters:
            parameter.requires_grad_(False)


def _has_learned_routers(module: nn.Module) -> bool:
    if not any(_EXPERT_PARAMETER.search(name) for name, _ in module.named_parameters()):
        return False
    # Experts may also be routed by a fixed table, as in the first layers of DeepSeek-V4.
    recorder = (getattr(module, "_can_record_outputs", None) or {}).get("router_logits")
    router_class = getattr(recorder, "target_class", None)
    return router_class is None or any(isinstance(child, router_class) for child in module.modules())


class AuxiliaryLosses:
    """The loss terms that a config enables in addition to the cross-entropy."""

    def __init__(self, module: Any) -> None:
        self._config = module.config.get_text_config()
        weights = {
            key: value
            for key, value in iterate_settings(self._config.to_dict())
            if _LOSS_KEY.search(key) and type(value) in (int, float) and value
        }
        self.z_loss_weight = weights.pop(_Z_LOSS_KEY, 0.0)
        if not _has_learned_routers(module):
            # The dense variant of a mixture family keeps its router settings.
            weights = {key: value for key, value in weights.items() if not re.search(r"router|moe|aux", key)}
        self._balance_key = next((key for key in _BALANCE_KEYS if key in weights), "")
        self.balance_weight = weights.pop(self._balance_key, 0.0)
        self._unsupported_keys = list(weights)

    def check_supported(self) -> None:
        if self._unsupported_keys:
            raise self._make_unsupported_error(self._unsupported_keys[0])

    def compute_balance_loss(self, output: Any) -> Tensor:
        """The unweighted balance loss of one document, from the output of a pass with `output_router_logits`."""
        if isinstance(getattr(output, "aux_loss", None), Tensor):
            return output.aux_loss
        router_logits = getattr(output, "router_logits", None)
        top_k = getattr(self._config, "num_experts_per_tok", None)
        if not router_logits or not isinstance(top_k, int):
            raise self._make_unsupported_error(self._balance_key)
        return _compute_switch_loss(router_logits, top_k)

    def _make_unsupported_error(self, key: str) -> UserError:
        return UserError(
            f"the model's config.json sets {key}, a loss term that is not implemented for {self._config.model_type}. "
            f"To train without it, set model.overrides.{key}: 0"
        )


def _compute_switch_loss(router_logits: Sequence[Tensor], top_k: int) -> Tensor:
    """num_experts x sum(selection frequency x mean probability) over all layers, as transformers defines it."""
    num_experts = router_logits[0].shape[-1]
    probabilities = torch.cat([logits.reshape(-1, num_experts) for logits in router_logits]).float().softmax(-1)
    selected = probabilities.topk(top_k).indices
    frequencies = torch.bincount(selected.flatten(), minlength=num_experts) / len(probabilities)
    return num_experts * (frequencies * probabilities.mean(0)).sum()


class LengthDependentRope:
    """longrope and dynamic rope take their frequencies from a batch's longest row, and dynamic rope caches them."""

    def __init__(self, module: Any) -> None:
        config = module.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        sections = [section for section in rope.values() if isinstance(section, dict)] or [rope]
        rope_types = [section.get("rope_type") or "default" for section in sections]
        self._thresholds = [
            section["original_max_position_embeddings"]
            for section, rope_type in zip(sections, rope_types, strict=True)
            if rope_type == "longrope" or "long_mscale" in section
        ]
        self._dynamic_threshold = None
        self._initial_states: list[tuple[nn.Module, dict[str, Any]]] = []
        if any("dynamic" in rope_type for rope_type in rope_types):
            self._dynamic_threshold = config.max_position_embeddings
            rotary_modules = (child for child in module.modules() if hasattr(child, "max_seq_len_cached"))
            self._initial_states = [(child, _copy_state(vars(child))) for child in rotary_modules]

    def has_same_frequencies(self, length: int, other_length: int) -> bool:
        if self._dynamic_threshold is not None and max(length, other_length) > self._dynamic_threshold:
            return length == other_length
        return all((length > threshold) == (other_length > threshold) for threshold in self._thresholds)

    def reset_cache(self) -> None:
        """Discards the frequencies that earlier forward passes cached."""
        for child, state in self._initial_states:
            vars(child).clear()
            vars(child).update(_copy_state(state))


def _copy_state(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"_buffers": dict(state["_buffers"])}
