"""Formats a plan as summary lines and table rows, for the terminal and the HTML report."""

from fivefold.models import cost
from fivefold.planner.cluster import GIB
from fivefold.planner.estimates import Estimate
from fivefold.planner.memory import MEMORY_BREAKDOWN_SCHEMA
from fivefold.planner.plans import Plan

SPEED_COLUMNS = ["tokens/s/device", "MFU %", "days", "cost $", "limited by"]
MEMORY_COLUMNS = [*MEMORY_BREAKDOWN_SCHEMA.keys.values(), "runtime", "total"]
COUNT_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


def _format_count(count: float) -> str:
    for suffix, unit in reversed(COUNT_SUFFIXES.items()):
        if count >= unit:
            return f"{count / unit:.3g}{suffix}"
    return f"{count:.3g}"


def format_summary(plan: Plan, tokens: float) -> list[str]:
    workload = plan.workload
    cluster = workload.cluster
    price = cluster.device.price_per_hour
    batch_size = workload.config.batch.global_size
    seq_len = workload.config.data.seq_len
    model_type = workload.architecture.hf_config["model_type"]
    parameter_count = cost.count_parameters(workload.architecture)
    device_noun = "rank" if cluster.is_cpu else "device"
    plural_suffix = "s" if workload.world_size > 1 else ""
    description = f" ({cluster.description})" if cluster.description else ""
    price_note = "" if price is None else f", and cost is at ${price:g} for a device-hour"
    return [
        f"{model_type}, {_format_count(parameter_count)} parameters, {workload.precision}; "
        f"{batch_size:,} x {seq_len:,} = {_format_count(batch_size * seq_len)} tokens a step; "
        f"{workload.world_size:,} {device_noun}{plural_suffix}.",
        f"Cluster {cluster.name}{description}: {cluster.basis}.",
        "Speeds are predictions. Memory is that of this trainer. "
        f"Days are for {_format_count(tokens)} tokens{price_note}.",
        f"{len(plan.layouts):,} of {len(plan.layouts) + plan.oversized_count:,} layouts fit.",
    ]


def format_speed_row(estimate: Estimate, tokens: float) -> list[object]:
    """Return the cells for `SPEED_COLUMNS`."""
    price = estimate.get_cost(tokens)
    price_cell: object = ""
    if price is not None:
        price_cell = round(price) if price >= 100 else round(price, 2)
    days = float(f"{estimate.get_days(tokens):.3g}")
    return [round(estimate.tokens_per_s_per_device), round(100 * estimate.mfu, 1), days, price_cell, estimate.limit]


def format_memory_row(estimate: Estimate) -> list[float]:
    """Return the cells for `MEMORY_COLUMNS`, in GiB."""
    byte_counts = [*estimate.memory, estimate.runtime_bytes]
    return [round(byte_count / GIB, 2) for byte_count in (*byte_counts, sum(byte_counts))]
