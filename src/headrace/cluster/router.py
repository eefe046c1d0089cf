"""Prefix affinity as a request router of Ray Serve. It runs in the gateway's process."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from headrace.cluster.affinity import Affinity
from headrace.cluster.wire import Request


class PrefixRouter(RequestRouter):
    queue_len_response_deadline_s = 1.0  # a replica that delivers many streams often misses the default of 0.1

    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True  # or Ray would spin while the replica does not answer
        request: Request = pending_request.args[0]
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if request.holder in replicas:  # once it has ended, any other can say that the response is lost
            return [[replicas[request.holder]]]
        # Ray forgets the load of a replica that has had no request for a while; its next request brings it back.
        loads = {name: self.replica_queue_len_cache.get(each.replica_id) or 0 for name, each in replicas.items()}
        chosen = self._affinity.choose(request.blocks, loads, request.avoid, request.tenant.name)
        return [[replicas[chosen]]]
