"""Binds the Ingress and the Replica, with settings that suit long streams. A `deployments:` block overrides them."""

import secrets
from typing import Any

from pydantic import ValidationError
from ray import serve

from braid.config import Config, ConfigError
from braid.deployments.ingress import Ingress
from braid.deployments.replica import Replica
from braid.placement import bundles, cluster

COMMON: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "max_ongoing_requests": 1 << 16,  # The ingress bounds the queue, and each engine orders its own by priority.
    "health_check_period_s": 2,  # Also how soon a replica that has exited is replaced.
    "graceful_shutdown_timeout_s": 600,
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": {"enable_access_log": False},
}


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` are the fields of `Config`. This may run on any node, so it touches neither GPUs nor weights."""
    nodes = cluster.nodes()
    try:
        config = bundles.choose_device(Config.model_validate(args), nodes)
    except ValidationError as error:  # Its own message would repeat the arguments, API key included.
        faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise ConfigError("bad args: " + "; ".join(faults)) from None
    scaling = config.autoscaling
    replica = serve.deployment(
        Replica,
        placement_group_bundles=[bundles.bundle(config)] * config.tensor_parallel_size,
        placement_group_strategy=bundles.strategy(config, nodes),
        request_router_config={"request_router_class": "braid.deployments.router:PreferenceRouter"},
        autoscaling_config={
            "policy": {"policy_function": "braid.deployments:replicas_for_demand"},
            "min_replicas": scaling.min_replicas,
            "initial_replicas": None if scaling.min_replicas else 1,  # So that a bad checkpoint fails the deployment.
            "max_replicas": scaling.max_replicas,
            "upscale_delay_s": scaling.upscale_delay_s,
            "downscale_delay_s": scaling.downscale_delay_s,
            "metrics_interval_s": 1,
            "look_back_period_s": 5,
        },
        **COMMON,
    )
    ingress = serve.deployment(serve.ingress()(Ingress), max_surge_percent=100, **COMMON)
    recording_key = secrets.token_bytes(32)  # One for all ingresses, so that their digests agree. It is never written.
    return ingress.bind(config, replica.bind(config), recording_key)
