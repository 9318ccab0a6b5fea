"""The predicted memory and speed of one candidate."""

from dataclasses import dataclass
from typing import Any

from fivefold.config import ParallelConfig
from fivefold.planner import memory
from fivefold.planner.memory import MEMORY_BREAKDOWN_SCHEMA, MemoryBreakdown
from fivefold.planner.speed import TIME_BREAKDOWN_SCHEMA, TimeBreakdown, estimate_step_time
from fivefold.planner.workload import Candidate, Workload

_OVERHEAD_LABELS = {
    "recompute": "recomputation",
    "launch": "kernel launches",
    "tensor": "tp traffic",
    "context": "cp traffic",
    "expert": "ep traffic",
    "pipeline": "pp traffic",
    "bubble": "pipeline bubble",
    "data": "dp traffic",
    "optimizer": "optimizer",
    "stragglers": "slow nodes",
    "crowding": "full memory",
}
_MIN_OVERHEAD_FRACTION = 0.03  # of the step time; smaller overheads are not reported as the limit


@dataclass(frozen=True, repr=False)
class Estimate:
    workload: Workload
    candidate: Candidate
    memory: MemoryBreakdown
    seconds: TimeBreakdown

    @classmethod
    def from_candidate(
        cls, workload: Workload, candidate: Candidate, peak: MemoryBreakdown | None = None
    ) -> "Estimate":
        peak = peak or memory.estimate_peak_memory(workload, candidate)
        memory_utilization = memory.get_memory_utilization(workload, peak.total)
        return cls(workload, candidate, peak, estimate_step_time(workload, candidate, memory_utilization))

    @property
    def peak_bytes(self) -> int:
        """Tensor bytes on the rank that uses the most memory."""
        return self.memory.total

    @property
    def runtime_bytes(self) -> int:
        return memory.estimate_runtime_bytes(self.workload, self.peak_bytes)

    @property
    def capacity_bytes(self) -> int:
        return memory.get_capacity_bytes(self.workload)

    @property
    def memory_utilization(self) -> float:
        return memory.get_memory_utilization(self.workload, self.peak_bytes)

    @property
    def fits(self) -> bool:
        return self.memory_utilization <= 1 and memory.fits_host_memory(
            self.workload, self.candidate.layout, self.candidate
        )

    @property
    def step_s(self) -> float:
        return self.seconds.total

    @property
    def tokens_per_s(self) -> float:
        return self.workload.config.batch.global_size * self.workload.config.data.seq_len / self.step_s

    @property
    def tokens_per_s_per_device(self) -> float:
        return self.tokens_per_s / self.workload.world_size

    @property
    def mfu(self) -> float:
        return self.tokens_per_s_per_device * self.workload.flops_per_token / self.workload.peak_flops

    @property
    def limit(self) -> str:
        """The bottleneck: memory, the largest overhead, or compute if every overhead is small."""
        if not self.fits:
            return "memory"
        seconds, name = max((getattr(self.seconds, key), name) for key, name in _OVERHEAD_LABELS.items())
        return f"{name} ({seconds / self.step_s:.0%})" if seconds > _MIN_OVERHEAD_FRACTION * self.step_s else "compute"

    def get_days(self, tokens: float) -> float:
        return tokens / self.tokens_per_s / 86400

    def get_cost(self, tokens: float) -> float | None:
        price = self.workload.cluster.device.price_per_hour
        return None if price is None else self.get_days(tokens) * 24 * price * self.workload.world_size

    @property
    def overrides(self) -> list[str]:
        """The command-line overrides that make the run file use this candidate."""
        config = self.workload.config
        layout, micro_size, recompute = self.candidate
        changes = {}
        for key, value in layout:
            is_unchanged_default = value == getattr(config.parallel, key) == ParallelConfig.model_fields[key].default
            if key != "timeout_s" and not is_unchanged_default:
                changes[f"parallel.{key}"] = value
        changes["batch.micro_size"] = micro_size
        if recompute != "none" or config.recompute != "none":
            changes["recompute"] = recompute
        return [f"{key}={_format_yaml_scalar(value)}" for key, value in changes.items()]

    def to_dict(self) -> dict[str, Any]:
        metrics = {
            "fits": self.fits,
            "peak_bytes": self.peak_bytes,
            "runtime_bytes": self.runtime_bytes,
            "capacity_bytes": self.capacity_bytes,
            "step_s": self.step_s,
            "tokens_per_s": self.tokens_per_s,
            "tokens_per_s_per_device": self.tokens_per_s_per_device,
            "mfu": self.mfu,
            "limit": self.limit,
            "overrides": self.overrides,
        }
        settings = self.candidate.layout.model_dump(exclude={"timeout_s", "auto"})
        settings |= {"micro_size": self.candidate.micro_size, "recompute": self.candidate.recompute}
        breakdowns = {
            "memory": MEMORY_BREAKDOWN_SCHEMA.serialize(self.memory),
            "seconds": TIME_BREAKDOWN_SCHEMA.serialize(self.seconds),
        }
        return settings | metrics | breakdowns

    def __repr__(self) -> str:
        speed = f"tokens_per_s_per_device={self.tokens_per_s_per_device:.6g}"
        return f"Estimate({self.candidate}, {speed}, peak_bytes={self.peak_bytes}, fits={self.fits})"


def _format_yaml_scalar(value: Any) -> str:
    if type(value) in (int, str):
        return str(value)
    return {None: "null", True: "true", False: "false"}[value]
