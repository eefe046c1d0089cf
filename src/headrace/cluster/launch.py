"""Runs replicas for as long as a gateway in this process needs them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from headrace import errors
from headrace.cluster.deployment import QUIET, ROUTER, bind_replicas, claim_here
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings


def check_gpus(settings: Settings) -> None:
    """For a Ray that cannot grow, where the replicas would wait for ever."""
    each, found = claim_here(settings).gpus, int(ray.cluster_resources().get("GPU", 0))
    if each * settings.replicas > found:
        raise errors.ConfigError(
            f"data_parallel_size {settings.replicas} with tensor_parallel_size {each} needs "
            f"{each * settings.replicas} GPUs, but Ray finds {found}"
        )


@contextmanager
def launch(settings: Settings, name: str, router: str = ROUTER) -> Iterator[DeploymentHandle[Replica]]:
    """Blocks until all have loaded. Replaces an application of the same name."""
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    try:
        try:
            replicas = serve.run(bind_replicas(settings, router), name=name, route_prefix=None)
        except RuntimeError as error:
            raise _cause(str(error)) from None
        yield replicas
    finally:
        serve.delete(name)


def _cause(report: str) -> errors.HeadraceError:
    """Ray reports a failed start as the text of a traceback."""
    if ours := re.findall(r"^headrace\.errors\.(\w+): (.*)", report, re.MULTILINE):
        kind, message = ours[-1]
        error: errors.HeadraceError = getattr(errors, kind)(message)
        return error
    return errors.HeadraceError(f"the replicas did not start: {report.strip().splitlines()[-1]}")
