"""Collective checks of a job's ranks: reachability, matching environments, bandwidth and stragglers."""

import dataclasses
import socket
import statistics
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist

from fivefold.distributed.layout import ParallelLayout
from fivefold.distributed.mesh import DeviceMesh
from fivefold.distributed.process_group import init_distributed_context
from fivefold.distributed.rank_info import RankInfo
from fivefold.planner.cluster import find_cluster_for_device
from fivefold.planner.microbenchmarks import DTYPES, measure_link, measure_matmul_flops
from fivefold.tools.doctor.finding import Finding, make_finding
from fivefold.training.hardware import choose_precision

_TIMEOUT_S = 60
_MIN_RELATIVE_FLOPS = 0.8  # as a fraction of the median rank's FLOP/s
_DEFAULT_MIN_GB_S = 0.1  # slightly below 1 Gb/s Ethernet


class RankReport(NamedTuple):
    host: str
    device: str
    flops: float
    findings: list[Finding]


def check_cluster(rank_info: RankInfo, local_findings: list[Finding]) -> list[Finding]:
    world_size = rank_info.world_size
    with init_distributed_context(rank_info, world_size, "auto", _TIMEOUT_S) as context:
        assert context is not None
        device = context.device
        world = DeviceMesh(ParallelLayout(dp=world_size), 1, context.wait_context).world
        link = measure_link(device, world)
        device_name = "CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
        flops = measure_matmul_flops(device, DTYPES[choose_precision("auto", device)], 0.5)
        local_report = RankReport(socket.gethostname(), device_name, flops, local_findings)
        reports = [local_report] * world_size
        with context.wait_context:
            dist.gather_object(local_report, reports if rank_info.rank == 0 else None, 0)
    if rank_info.rank != 0:
        return []
    return analyze_rank_reports(reports, link["link_gb_s"], link["link_us"] * (world_size - 1))


def analyze_rank_reports(reports: list[RankReport], gb_s: float, latency_us: float) -> list[Finding]:
    first_report_by_host = {report.host: report for report in reversed(reports)}
    host_count = len(first_report_by_host)
    findings = list(reports[0].findings)
    for host, report in sorted(first_report_by_host.items()):
        for finding in report.findings:
            if finding.level != "ok" and finding not in reports[0].findings:
                findings.append(dataclasses.replace(finding, detail=f"on {host}: {finding.detail}"))
    return [
        *findings,
        Finding("reachability", f"all {len(reports)} ranks joined, from {host_count} host(s)"),
        _check_environments(reports),
        _check_bandwidth(reports, host_count, gb_s, latency_us),
        _check_slowest_rank(reports),
    ]


def _check_environments(reports: list[RankReport]) -> Finding:
    ranks_by_environment = defaultdict[str, list[int]](list)
    for rank, report in enumerate(reports):
        versions = []
        for finding in report.findings:
            if finding.check in ("python", "torch"):
                versions.append(f"{finding.check} {finding.detail.split()[0]}")
        ranks_by_environment[", ".join([*versions, report.device])].append(rank)
    detail = "; ".join(
        f"{environment} on {len(ranks)} rank(s) from {ranks[0]}" for environment, ranks in ranks_by_environment.items()
    )
    fix = "use one environment and one kind of device"
    return make_finding("agreement", detail, len(ranks_by_environment) == 1, fix)


def _check_bandwidth(reports: list[RankReport], host_count: int, gb_s: float, latency_us: float) -> Finding:
    min_gb_s = _DEFAULT_MIN_GB_S
    if cluster := find_cluster_for_device(reports[0].device):
        nominal_gb_s = cluster.node.link_gb_s if host_count == 1 else cluster.network.gb_s * len(reports) / host_count
        min_gb_s = nominal_gb_s / 4
    fix = "set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to the fast interface; NCCL_DEBUG=INFO shows what NCCL uses"
    detail = f"all-gather at {gb_s:,.2f} GB/s for each rank, with a latency of {latency_us:,.0f} us"
    return make_finding("bandwidth", detail, gb_s >= min_gb_s, fix)


def _check_slowest_rank(reports: list[RankReport]) -> Finding:
    rank, slowest = min(enumerate(reports), key=lambda item: item[1].flops)
    relative_flops = slowest.flops / statistics.median_high(report.flops for report in reports)
    detail = f"rank {rank} on {slowest.host}: {slowest.flops / 1e9:,.0f} GFLOP/s, {relative_flops:.0%} of the median"
    fix = f"every step waits for it: look for other programs, a power cap or heat on {slowest.host}, or leave it out"
    return make_finding("slowest rank", detail, relative_flops >= _MIN_RELATIVE_FLOPS, fix)
