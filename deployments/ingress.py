"""The deployment behind the HTTP port. It joins the API's routes to the fleet."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from braid.api.app import create_app
from braid.api.observability.request_log import RequestCounts, RequestLog
from braid.config import Config
from braid.deployments import haproxy, metrics
from braid.deployments.failover import Failover
from braid.deployments.http_metrics import IngressCounts
from braid.deployments.liveness import end_if_frozen
from braid.deployments.replica_client import ReplicaClient
from braid.deployments.wire import model_version_of
from braid.logs import log_to_stderr
from braid.protocol import EngineInfo, Output, Profile, Request, ResetPrefixCache
from braid.recording import Recorder

log = logging.getLogger(__name__)

LAST_EVENTS_S = 3.0  # How long clients have to read the error that ends their streams.


class Ingress:
    """Implements `api.backend.Backend`."""

    async def __init__(self, config: Config, replicas: DeploymentHandle[Any], recording_key: bytes) -> None:  # type: ignore[misc]
        log_to_stderr("ingress", config.log_level)
        self._request_log = RequestLog(config)
        self._ingresses = IngressCounts(self._request_log.counts)
        self._config = config
        self._recorder = Recorder(config.recording_dir, recording_key) if config.recording_dir else None
        self._client = ReplicaClient(config, replicas, model_version_of(serve.get_replica_context().app_name, config))
        self._failover = Failover(config, self._client)
        await haproxy.configure_proxies()
        self._proxy_task = asyncio.create_task(haproxy.keep_proxies_configured())
        await self._client.await_handover()

    def __serve_build_asgi_app__(self) -> Any:
        app = create_app(self._config, self, self._request_log, behind_serve=True)
        end_if_frozen("the ingress")  # Only now, since a download of the tokenizer blocks the loop.
        return app

    def admission(self, sequences: int) -> AbstractContextManager[Callable[[], None]]:
        return self._failover.admission(sequences)

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        outputs = self._failover.generate(request)
        return self._recorder.watch(request, outputs) if self._recorder else outputs

    async def info(self) -> EngineInfo:
        if self._client.info is None:
            await self._client.await_replica()
        assert self._client.info is not None
        return self._client.info

    async def healthy(self) -> bool:
        """A fleet that may scale to zero can serve without a replica, once it has had one."""
        may_be_empty = self._config.autoscaling.min_replicas == 0 and self._client.info is not None
        return bool(self._client.fleet.live) or may_be_empty

    def idle_s(self) -> float:
        return self._client.fleet.idle_s

    async def metrics(self, key_name: str | None) -> bytes:
        statuses = [member.status for member in self._client.fleet.live.values()]
        counts = await self._ingresses.counts()
        return await asyncio.to_thread(metrics.render, self._config.model_names[0], statuses, counts, key_name)

    async def request_counts(self) -> tuple[str, RequestCounts]:
        """For whichever ingress is being scraped."""
        return self._ingresses.own_counts()

    async def shut_down(self) -> None:
        """End every open request with an error that its client can read. `braid serve` calls it before it exits."""
        self._client.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_EVENTS_S):
                while self._request_log.open_requests:
                    await asyncio.sleep(0.02)
        await asyncio.to_thread(self._request_log.close)

    async def control(self, command: ResetPrefixCache | Profile) -> None:
        await self._client.control(command)

    async def reconfigure(self, user_config: object) -> None:
        """Without this, Serve would stop every ingress of a config that has a `user_config`."""
        log.error("user_config is ignored: settings go under args")

    async def check_health(self) -> None:
        self._client.check()
