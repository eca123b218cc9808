"""Serve's request router. The ingress ranks the replicas (see `fleet`), and this follows that ranking."""

import time

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

PATIENCE_S = 1.0  # A replica that is slow to answer Serve's probe is still worth more than a cold cache.


class PreferenceRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        by_id = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        ranked = [[by_id[name]] for name in pending_request.kwargs.get("prefer", ()) if name in by_id]
        if ranked and time.time() - pending_request.created_at < PATIENCE_S:
            return ranked[:1]
        return [*ranked, candidate_replicas]
