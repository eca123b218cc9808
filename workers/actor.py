"""A rank in a Ray actor. Ray calls only place it and start it: steps travel over ZeroMQ."""

import asyncio
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from braid.config import Config
from braid.placement.bundles import bundle
from braid.placement.cluster import own_location
from braid.placement.ranks import Location, RankPlacement, wants_all_gpus_visible
from braid.workers.channel import ChannelAddress
from braid.workers.rank import run_rank
from braid.workers.supervisor import EngineError, RankLauncher


class RankWorker:
    def location(self) -> Location:
        return own_location()

    def run(self, config: Config, placement: RankPlacement, supervisor: ChannelAddress) -> None:
        run_rank(config, placement, supervisor)


async def spawn(
    config: Config, replica: str, namespace: str | None = None
) -> tuple[list[Location], list[RankLauncher]]:
    """One actor in each bundle of the caller's placement group. They die with the caller."""
    group = ray.util.get_current_placement_group()
    assert group is not None, "a replica runs in a placement group"
    env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} if wants_all_gpus_visible(config) else {}
    actors: list[Any] = [
        ray.remote(RankWorker)
        .options(
            name=f"replica {replica}, bundle {index}",  # Its rank depends on the device that it is given.
            namespace=namespace,
            num_cpus=0,
            num_gpus=bundle(config).get("GPU", 0),
            runtime_env={"env_vars": env},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        .remote()
        for index in range(config.rank_processes)
    ]
    try:
        async with asyncio.timeout(config.startup_timeout_s):
            locations = await asyncio.gather(*(actor.location.remote() for actor in actors))
    except TimeoutError:
        raise EngineError(
            f"Ray did not start every rank in {config.startup_timeout_s:g} s (startup_timeout_s)"
        ) from None
    return locations, [partial(_run, actor, replica) for actor in actors]


def replicas_with_ranks(namespace: str) -> set[str]:
    """The replicas whose actors were spawned in that namespace and have not ended. This asks Ray's head."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"].partition(",")[0] for actor in actors if actor["namespace"] == namespace}


async def _run(actor: Any, replica: str, config: Config, placement: RankPlacement, supervisor: ChannelAddress) -> str:
    try:
        run = actor.run.options(name=f"rank {placement.rank} of replica {replica}")
        await run.remote(config, placement, supervisor)
        return "its step loop ended"
    except RayError as error:
        return f"its process or node is gone ({type(error).__name__})"
    finally:
        ray.kill(actor)
