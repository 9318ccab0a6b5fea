"""The RMS of each parameter, of its gradient and of its update: the signals that apply to any model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from fivefold.backends.base_engine import BaseEngine
from fivefold.config import MonitorConfig
from fivefold.distributed.bucket import Bucket, LocalSlice
from fivefold.distributed.collectives import start_all_reduce
from fivefold.distributed.module_sharding.sharding_units import find_repeated_blocks
from fivefold.monitor.quantiles import QuantileMonitor
from fivefold.optim.update_kernels import compute_sum_of_squares

_PARAMETER_ROW, _GRADIENT_ROW, _UPDATE_ROW = range(3)


class TensorNormCollector(ExitStack):
    """Inside `with`, records the squared norm of each optimizer update."""

    def __init__(self, engine: BaseEngine) -> None:
        super().__init__()
        self.base_engine = engine
        self.primary_slices: dict[Bucket, list[LocalSlice]] = defaultdict(list)
        for bucket, local_slice in engine.state.iterate_primary_slices():
            self.primary_slices[bucket].append(local_slice)
        self.squared_update_norms: list[tuple[str, Tensor]] = []
        self.has_gradients = False
        self.initial_update_count = engine.optimizer.update_count

    def __enter__(self) -> Self:
        self.base_engine.optimizer.update_callback = self._record_update
        self.callback(setattr, self.base_engine.optimizer, "update_callback", None)
        return self

    def _record_update(self, bucket: Bucket, span: slice, update: Tensor) -> None:
        for local_slice in self.primary_slices[bucket]:
            start = max(local_slice.span.start, span.start)
            stop = min(local_slice.span.stop, span.stop)
            if start < stop:
                squared_norm = compute_sum_of_squares(update[start - span.start : stop - span.start])
                self.squared_update_norms.append((local_slice.spec.name, squared_norm))

    def compute_squared_norms(self) -> Tensor:
        """Returns this rank's partial sums of the squared norms, as [parameter | gradient | update, tensor index]."""
        column_by_name = {name: column for column, name in enumerate(self.base_engine.model.parameter_specs)}
        partial_sums = [(_UPDATE_ROW, name, value) for name, value in self.squared_update_norms]
        for bucket, local_slices in self.primary_slices.items():
            for spec, span in local_slices:
                partial_sums.append((_PARAMETER_ROW, spec.name, compute_sum_of_squares(bucket.master[span])))
                if self.has_gradients and not spec.is_frozen:
                    partial_sums.append((_GRADIENT_ROW, spec.name, compute_sum_of_squares(bucket.gradient[span])))
        column_count = len(column_by_name)
        squared_norms = torch.zeros(3, column_count, dtype=torch.float64, device=self.base_engine.state.device)
        if partial_sums:
            device = squared_norms.device
            flat_indices = [row * column_count + column_by_name[name] for row, name, _ in partial_sums]
            values = [value.to(device) for _, _, value in partial_sums]
            squared_norms.view(-1).index_add_(0, torch.tensor(flat_indices, device=device), torch.stack(values))
        return squared_norms

    def compute_rms_by_tensor(self, squared_norms: Tensor, gradient_scale: float) -> dict[str, Any]:
        """`squared_norms` is the result of `compute_squared_norms`, summed over all ranks and in host memory."""
        specs = self.base_engine.model.parameter_specs
        was_updated = self.base_engine.optimizer.update_count > self.initial_update_count
        element_counts = torch.tensor([math.prod(spec.full_shape) for spec in specs.values()])
        rms_rows = (squared_norms / element_counts).sqrt().tolist()
        param_rms, grad_rms, update_rms = (dict(zip(specs, row, strict=True)) for row in rms_rows)
        trainable_names = [name for name, spec in specs.items() if not spec.is_frozen]
        return {
            "grad_rms": {name: grad_rms[name] / gradient_scale for name in trainable_names if self.has_gradients},
            "update_rms": {name: update_rms[name] for name in trainable_names if was_updated},
            "param_rms": param_rms,
        }


class ModuleProbe:
    """`SignalProbe` for an arbitrary module: the RMS signals, and the quantiles of each block's input and output."""

    def __init__(self, engine: BaseEngine, config: MonitorConfig) -> None:
        self.engine = engine
        self.config = config

    @contextmanager
    def sample_step(self) -> Iterator[dict[str, Any]]:
        """The signals are filled in when the block ends."""
        signals: dict[str, Any] = {}
        with self.sample_norms(signals), self.sample_quantiles(signals):
            yield signals

    @contextmanager
    def sample_norms(self, signals: dict[str, Any]) -> Iterator[None]:
        with TensorNormCollector(self.engine) as collector:
            yield
        signals |= self._reduce_signals(collector)

    @contextmanager
    def sample_quantiles(self, signals: dict[str, Any]) -> Iterator[None]:
        module = self.engine.model.module
        config = self.config
        if not config.quantiles:
            yield
            return
        blocks = set(find_repeated_blocks(module) or module.children()) or {module}
        names = [name for name, child in module.named_modules() if child in blocks]
        with QuantileMonitor(module, config.quantiles, config.transforms, names, gradients=False) as monitor:
            yield
        non_finite_counts = monitor.non_finite()
        signals["quantiles"] = {
            name: {
                kind: format_quantile_signal(quantiles, non_finite_counts[name][kind])
                for kind, quantiles in quantiles_by_kind.items()
            }
            for name, quantiles_by_kind in monitor.results().items()
        }

    def measure_unsampled_step(self, batches: object = None) -> dict[str, Any]:
        """Measures the RMS signals. Call it between an unsampled step's backward pass and its update."""
        return self._reduce_signals(TensorNormCollector(self.engine))

    def _reduce_signals(self, collector: TensorNormCollector) -> dict[str, Any]:
        world = self.engine.mesh.world
        collector.has_gradients = True
        squared_norms = start_all_reduce(collector.compute_squared_norms(), world).wait()
        with world.wait_context:
            signals = collector.compute_rms_by_tensor(squared_norms.cpu(), self.engine.gradient_scale)
        return {key: values for key, values in signals.items() if values}


def format_quantile_signal(quantiles: dict[float, float], non_finite: int) -> dict[str, float]:
    return {str(level): value for level, value in quantiles.items()} | {"non_finite": non_finite}
