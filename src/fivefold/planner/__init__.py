"""Predicts a run's memory and speed under any layout, from its run file, its config.json and a cluster file.

Nothing here imports torch except `microbenchmarks`, which times the `local` cluster in subprocesses.
"""

from fivefold.planner.estimates import Estimate
from fivefold.planner.plans import Plan, estimate, plan_layouts

__all__ = ["Estimate", "Plan", "estimate", "plan_layouts"]
