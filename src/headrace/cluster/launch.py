"""Runs replicas for as long as a gateway in this process needs them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from headrace import errors
from headrace.cluster.deployment import QUIET, bind_replicas
from headrace.cluster.placement import claim
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings


@contextmanager
def launch(settings: Settings, name: str, *, can_grow: bool) -> Iterator[DeploymentHandle[Replica]]:
    """Blocks until all have loaded; on a cluster that `can_grow` they wait for room. Replaces a namesake."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    share = claim(settings.engine, settings.replicas, nodes)
    needed = share.gpus * settings.replicas
    found = int(sum(node.get("GPU", 0) for node in nodes))
    if needed > found and not can_grow:
        raise errors.ConfigError(
            f"data_parallel_size {settings.replicas} with tensor_parallel_size {share.gpus} needs {needed} GPUs, "
            f"but Ray finds {found}"
        )
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)  # Ray resets the level
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    try:
        try:
            replicas = serve.run(bind_replicas(settings, share), name=name, route_prefix=None)
        except RuntimeError as error:
            raise _cause(name, error) from None
        yield replicas
    finally:
        serve.delete(name)


def _cause(name: str, error: RuntimeError) -> errors.HeadraceError:
    """Ray reports a failed start as the text of a traceback, in the error or in the deployment's status."""
    application = serve.status().applications.get(name)
    deployments = application.deployments.values() if application else ()
    report = "\n".join([str(error), *(each.message for each in deployments)])
    ours = re.findall(r"^headrace\.errors\.\w+: (.*)", report, re.MULTILINE)
    if ours:
        return errors.HeadraceError(ours[-1])
    return errors.HeadraceError(f"the replicas did not start: {report.strip().splitlines()[-1]}")
