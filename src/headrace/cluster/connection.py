"""Starts a Ray for this machine alone, or joins a cluster. Ray reads its switches on import, so that comes late."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from headrace.backends.cpu.resources import usable_cores
from headrace.errors import ConfigError, HeadraceError

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, a new node then listens on 127.0.0.1, and nothing finds its own address by the route to 8.8.8.8.
    # A process that joins a cluster takes the address of the node that it runs on.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # only large request bodies pass through it; the default is 30% of the memory


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("fastapi")):  # the second comes with Ray's own extra for Serve
        raise ConfigError("replicas need Ray Serve: run `pip install '.[ray]'` in headrace's source folder")


@contextmanager
def connect(address: str | None, least_cpus: int = 1) -> Iterator[None]:
    """Without an address, starts a Ray that ends with the block, and counts at least `least_cpus`."""
    os.environ |= PRIVATE
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if address:
            _join(address)
        else:
            _start(max(usable_cores(), least_cpus))
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own there
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def _start(cpus: int) -> None:
    import ray

    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's processes warn of Ray's own calls
    # Even with the dashboard and usage reporting off, Ray starts the dashboard's process, whose one job is then to
    # ask the metadata addresses of three clouds where it runs. No setting prevents that.
    with patch("ray._private.node.Node.start_api_server"), _deaf_to_hangups():
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},  # on finding one, Ray would ask Google's metadata address about it
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
        except Exception as error:  # Ray raises this very class
            raise HeadraceError(f"Ray did not start: {_one_line(error)}") from None


@contextmanager
def _deaf_to_hangups() -> Iterator[None]:
    """The processes that start meanwhile inherit this, so a SIGHUP to our whole group only has us read our files."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise ConfigError(f"cannot join Ray at {address}: {_one_line(error)}") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
