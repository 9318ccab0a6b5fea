"""`SignalProbe` for the XLA backend. The step's program computes the signals, so sampling causes no compilation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fivefold.backends.xla.xla_backend import XlaBackend
from fivefold.models.common.inputs import Batch
from fivefold.monitor.probe import Signals


class XlaProbe:
    def __init__(self, engine: XlaBackend) -> None:
        self.engine = engine

    @contextmanager
    def sample_step(self) -> Iterator[Signals]:
        signals: Signals = {}
        self.engine.is_sampling = True
        try:
            yield signals
        finally:
            self.engine.is_sampling = False
        signals |= self._collect_signals()

    def measure_unsampled_step(self, batches: Sequence[Batch]) -> Signals:
        """Reruns an anomalous step with sampling enabled. Its first run has not changed any state."""
        with self.sample_step() as signals:
            self.engine.run_step()
        return signals

    def _collect_signals(self) -> Signals:
        step_output = self.engine.step_output
        model = self.engine.model
        assert step_output
        squared_norms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))  # [parameter, gradient, update]
        stacked_specs = (spec for _, stack in sorted(self.engine.state.stacks.items()) for spec in stack)
        for spec, partial_sums in zip(stacked_specs, step_output.squared_norms.T, strict=True):
            squared_norms[spec.name] += partial_sums
        rms = {
            name: np.sqrt(squared_norms[name] / math.prod(spec.full_shape)).tolist()
            for name, spec in model.parameter_specs.items()
        }
        trainable_names = [name for name, spec in model.parameter_specs.items() if not spec.is_frozen]
        layer_names = [model.architecture.module_names.layer.format(index) for index in range(len(model.layers))]
        attention = dict(zip(layer_names, step_output.attention_signals.tolist(), strict=True))
        for index, layer_name in enumerate(layer_names):
            if not model.architecture.has_builtin_attention(index):
                del attention[layer_name]
        signals = {
            "attention_logit": {layer: max_logit for layer, (max_logit, _) in attention.items()},
            "attention_entropy": {layer: entropy for layer, (_, entropy) in attention.items()},
            "grad_rms": {name: rms[name][1] for name in trainable_names},
            "update_rms": {name: rms[name][2] for name in trainable_names if step_output.was_updated},
            "param_rms": {name: values[0] for name, values in rms.items()},
        }
        return {kind: values for kind, values in signals.items() if values}
