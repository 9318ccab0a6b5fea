"""`fivefold doctor`: checks the machine and, under a launcher, the cluster. Each failed check suggests a fix."""

from fivefold.distributed.rank_info import read_launcher_rank_info
from fivefold.tools.doctor import machine_checks
from fivefold.tools.doctor.finding import Finding
from fivefold.utils.errors import UserError

__all__ = ["Finding", "run_diagnostics"]


def run_diagnostics() -> list[Finding]:
    """Under a launcher, rank 0 returns every rank's findings. Other ranks return only their own failure to join."""
    rank_info = read_launcher_rank_info()
    findings = machine_checks.check_software()
    if findings[-1].level == "error":  # without torch nothing else can be checked
        return findings
    findings += machine_checks.check_hardware() + machine_checks.check_storage()
    if rank_info is None or rank_info.world_size == 1:
        return [*findings, machine_checks.check_local_ranks()]

    from fivefold.tools.doctor import cluster_checks

    try:
        return cluster_checks.check_cluster(rank_info, findings)
    except UserError as error:
        fix = "start every rank, with one MASTER_ADDR and MASTER_PORT that all hosts can resolve and reach"
        return [*(findings if rank_info.rank == 0 else []), Finding("reachability", str(error), "error", fix)]
