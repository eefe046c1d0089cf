"""The replicas as a deployment of Ray Serve."""

from dataclasses import replace

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from headrace.cluster.placement import Claim, claim
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings
from headrace.server.http_server import DRAIN_SECONDS

ROUTER = "headrace.cluster.router:PrefixRouter"

# Ray's default of 5 would starve the batches. The engine has the queue, and knows what to run next.
MOST_REQUESTS = 10_000
QUIET = {"log_level": "WARNING", "enable_access_log": False}


def claim_here(settings: Settings) -> Claim:
    """On the cluster that this process has joined."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return claim(settings.engine, settings.replicas, nodes)


def bind_replicas(settings: Settings, router: str = ROUTER) -> serve.Application:
    share = claim_here(settings)
    deployment = serve.deployment(
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=MOST_REQUESTS,
        request_router_config=RequestRouterConfig(request_router_class=router),
        health_check_period_s=1,  # three failures replace a replica, and its new requests wait until then
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=QUIET,
    )(Replica)
    return deployment.bind(replace(settings, engine=share.engine))
