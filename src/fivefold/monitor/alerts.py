"""Alerts on precursors of divergence, each naming a layer and a remedy (Wortsman et al., arXiv 2309.14322)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fivefold.config import RunConfig
from fivefold.config.registries import OPTIMIZERS
from fivefold.models.transformer import Transformer
from fivefold.utils.record_schema import RecordSchema

_MAX_LOG_Z_DRIFT = 10.0
_MIN_ATTENTION_ENTROPY = 0.05  # nats, averaged over a layer
_MIN_GRAD_RMS_TO_EPS_RATIO = 3.0
_MAX_EXPERT_LOAD_FACTOR = 4.0  # relative to a uniform load
_ALERT_CLOSE_SEVERITY = 0.7

AlertCheck = tuple[str, float, str]
"""(kind, severity, message). The severity is 1 at the alert threshold."""


@dataclass
class AlertState:
    """Saved with each checkpoint. An alert fires once, and stays open until its severity is below the close level."""

    open_alerts: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Maps an alert's kind to the step at which it fired and its message."""
    first_log_z: float | None = None

    def check_signals(
        self, step: int, log_z: float, signals: Mapping[str, Any], config: RunConfig, model: Transformer
    ) -> Iterator[tuple[str, str]]:
        """Yields the kind and message of each new alert."""
        checks = [*self._check_log_z(log_z, config, model), *_check_sampled_signals(signals, config, model)]
        for kind, severity, message in checks:
            if severity > 1 and kind not in self.open_alerts:
                self.open_alerts[kind] = step, message
                yield kind, message
            elif severity < _ALERT_CLOSE_SEVERITY:
                self.open_alerts.pop(kind, None)

    def _check_log_z(self, log_z: float, config: RunConfig, model: Transformer) -> Iterator[AlertCheck]:
        if not math.isfinite(log_z):
            return
        if self.first_log_z is None:  # a pretrained model may be stable with log Z far from zero
            self.first_log_z = log_z
        drift = abs(log_z) - max(abs(self.first_log_z), math.log(model.architecture.vocab_size))
        remedy = f"Raise z_loss above {config.z_loss:g}" if config.z_loss else "Set z_loss: 1e-4"
        symptom = (
            f"The log Z of {model.architecture.module_names.head} has drifted "
            f"from {self.first_log_z:.1f} to {log_z:.1f}"
        )
        yield "log_z", drift / _MAX_LOG_Z_DRIFT, f"{symptom}, so the output logits are diverging. {remedy}."


ALERT_STATE_SCHEMA = RecordSchema(AlertState, {"open_alerts": "opened", "first_log_z": "first_log_z"})


def _sort_signal_values(signals: Mapping[str, Any], kind: str) -> list[tuple[float, str]]:
    """Returns ascending (value, layer or tensor name) pairs, without NaNs. A list is reduced to its maximum."""
    pairs = []
    for name, signal in signals.get(kind, {}).items():
        value = max(signal) if isinstance(signal, list) else signal
        if not math.isnan(value):
            pairs.append((value, name))
    return sorted(pairs)


def _check_sampled_signals(signals: Mapping[str, Any], config: RunConfig, model: Transformer) -> Iterator[AlertCheck]:
    yield from _check_attention(signals, config, model)
    yield from _check_grad_rms(signals, config, model)
    yield from _check_expert_load(signals, model)


def _check_attention(signals: Mapping[str, Any], config: RunConfig, model: Transformer) -> Iterator[AlertCheck]:
    can_add_qk_norm = model.architecture and not model.architecture.qk_norm
    remedy = "Set model.qk_norm: true, or lower optimizer.lr" if can_add_qk_norm else "Lower optimizer.lr"
    if logits := _sort_signal_values(signals, "attention_logit"):
        logit, layer = logits[-1]
        message = f"The largest attention logit, in {layer}, is {logit:,.0f}. Loss suffers near 1,000. {remedy}."
        yield "attention_logit", logit / config.monitor.max_attention_logit, message
    if entropies := _sort_signal_values(signals, "attention_entropy"):
        entropy, layer = entropies[0]
        message = f"Attention in {layer} has collapsed onto single tokens: its entropy is {entropy:.2g}. {remedy}."
        yield "attention_entropy", _MIN_ATTENTION_ENTROPY / max(entropy, 1e-9), message


def _check_grad_rms(signals: Mapping[str, Any], config: RunConfig, model: Transformer) -> Iterator[AlertCheck]:
    """Checks the smallest nonzero gradient RMS among the matrices whose update depends on `optimizer.eps`."""
    optimizer = config.optimizer

    def is_sensitive_to_eps(name: str) -> bool:
        spec = model.parameter_specs[name]
        is_matrix = len(spec.full_shape) > 1  # the gradient of some biases is only rounding error
        return is_matrix and "exp_avg_sq" in OPTIMIZERS[optimizer.name](optimizer).get_state_keys(spec)

    for rms, name in _sort_signal_values(signals, "grad_rms"):
        if rms and is_sensitive_to_eps(name):
            symptom = f"The gradient RMS of {name} is {rms:.1e}, so an epsilon of {optimizer.eps:g} damps its updates"
            severity = _MIN_GRAD_RMS_TO_EPS_RATIO * optimizer.eps / rms
            yield "grad_rms", severity, f"{symptom}. Lower optimizer.eps, to 1e-15 for example."
            return


def _check_expert_load(signals: Mapping[str, Any], model: Transformer) -> Iterator[AlertCheck]:
    moe = model.architecture.moe if model.architecture else None
    if not moe or moe.num_experts_per_token >= moe.num_experts:
        return
    uniform_load = 1 / moe.num_experts
    max_possible_load = 1 / moe.num_experts_per_token
    if loads := _sort_signal_values(signals, "expert_load"):
        load, layer = loads[-1]
        expert = signals["expert_load"][layer].index(load)
        symptom = f"Expert {expert} of {layer} takes {load:.0%} of the load, where {uniform_load:.0%} would be even"
        allowed_excess = min((_MAX_EXPERT_LOAD_FACTOR - 1) * uniform_load, 0.95 * (max_possible_load - uniform_load))
        severity = (load - uniform_load) / allowed_excess
        yield "expert_load", severity, f"{symptom}. Raise model.overrides.router_aux_loss_coef."
