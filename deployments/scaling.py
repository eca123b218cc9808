"""Autoscaling on what limits an engine. Serve applies the bounds and the delays, and wakes a first replica."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

from braid.config import Autoscaling
from braid.protocol import EngineInfo, Stats


def demand(stats: Stats, info: EngineInfo, targets: Autoscaling) -> float:
    """How many replicas one engine's present work would keep at their targets."""
    return max(
        stats.kv_usage / targets.target_kv_usage,
        stats.context_usage / targets.target_kv_usage,
        stats.waiting_tokens / targets.target_waiting_tokens,
        (stats.running + stats.waiting) / info.max_num_seqs,
    )


def replicas_for_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    demands = (context.aggregated_metrics or {}).get("demand")
    if not demands:
        return context.target_num_replicas, {}
    return math.ceil(sum(demands.values()) - 1e-6), {}
