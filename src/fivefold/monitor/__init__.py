"""Training monitoring: quantiles of any module's tensors, instability signals, spike detection and rollback."""

from fivefold.monitor.quantiles import QuantileMonitor

__all__ = ["QuantileMonitor"]
