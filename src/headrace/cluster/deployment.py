"""The replicas as a deployment of Ray Serve."""

from dataclasses import replace

from ray import serve
from ray.serve.config import RequestRouterConfig

from headrace.cluster.placement import Claim
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings
from headrace.server.http_server import DRAIN_SECONDS

# Ray's default of 5 would starve the batches. The engine has the queue, and knows what to run next.
MOST_REQUESTS = 10_000
QUIET = {"log_level": "WARNING", "enable_access_log": False}
_ROUTER = "headrace.cluster.router:PrefixRouter"


def bind_replicas(settings: Settings, share: Claim) -> serve.Application:
    deployment = serve.deployment(
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        max_ongoing_requests=MOST_REQUESTS,
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),  # type: ignore[arg-type]
        max_constructor_retry_count=1,  # a model that does not load is reported at once; replacements keep trying
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=QUIET,
    )(Replica)
    return deployment.bind(replace(settings, engine=share.engine))
