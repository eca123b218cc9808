"""Binds the Ingress and the Replica, with settings that suit long streams. A `deployments:` block overrides them."""

import secrets
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from braid.config import Config, ConfigError
from braid.deployments.ingress import Ingress
from braid.deployments.replica import Replica
from braid.deployments.update import check_update, pin_for_cluster
from braid.placement import bundles, cluster

COMMON: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},
    "max_ongoing_requests": 1 << 16,  # The ingress bounds the queue, and each engine orders its own by priority.
    "health_check_period_s": 2,  # Also how soon a replica that has exited is replaced.
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": {"enable_access_log": False},
}


class RefusedConfig(ConfigError, RayServeException):
    """Serve reports its own kind of error plainly and at once. Any other it retries, and shows as a traceback."""


def build_app(args: dict[str, Any]) -> serve.Application:
    """`args` are the fields of `Config`. This may run on any node, so it touches neither GPUs nor weights."""
    try:
        config = pin_for_cluster(bundles.choose_device(Config.checked(**args), cluster.nodes()))
        check_update(config)
    except ConfigError as error:
        raise RefusedConfig(str(error)) from None
    return bind(config)


def bind(config: Config) -> serve.Application:
    nodes = cluster.nodes()
    scaling = config.autoscaling
    replica = serve.deployment(
        Replica,
        placement_group_bundles=[bundles.bundle(config)] * config.rank_processes,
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
        graceful_shutdown_timeout_s=600,  # What is still open then resumes on another replica.
        **COMMON,
    )
    ingress = serve.deployment(  # Its streams end with it, so it drains for longer than any should last.
        serve.ingress()(Ingress), max_surge_percent=100, graceful_shutdown_timeout_s=3600, **COMMON
    )
    recording_key = secrets.token_bytes(32)  # One for all ingresses, so that their digests agree. It is never written.
    return ingress.bind(config, replica.bind(config), recording_key)
