"""Starts a Ray for this machine alone, or joins a cluster. Ray reads its switches on import, so that comes late."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from headrace.backends.cpu.resources import usable_cores
from headrace.errors import ConfigError

_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too: the node's address is 127.0.0.1
_OBJECT_STORE_BYTES = 256 << 20  # only large request bodies pass through it; the default is 30% of the memory


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("fastapi")):  # the second comes with Ray's own extra for Serve
        raise ConfigError("replicas need Ray Serve: run `pip install 'headrace[ray]'`")


@contextmanager
def connect(address: str | None, least_cpus: int = 1) -> Iterator[None]:
    """Without an address, starts a Ray that ends with the block, and counts at least `least_cpus`."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0"} | ({} if address else _LOOPBACK)
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        _join(address) if address else _start(max(usable_cores(), least_cpus))
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own there
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def _start(cpus: int) -> None:
    import ray

    # Even with the dashboard and usage reporting off, Ray starts the dashboard's process, whose one job is then to
    # ask the metadata addresses of three clouds where it runs. No setting prevents that.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ConfigError(f"cannot join Ray at {address}: {' '.join(str(error).split())}") from None
