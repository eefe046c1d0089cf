"""`serve` with replicas. This process keeps the socket and the gateway, and Ray runs the rest."""

import argparse
import re
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

from headrace.cli.announce import start_line
from headrace.cli.model_flags import read_config, read_template
from headrace.cluster.connection import connect, require_ray
from headrace.cluster.settings import Settings
from headrace.errors import ConfigError
from headrace.server.http_server import Service


def load_replicas(args: argparse.Namespace, url: str, cleanup: ExitStack) -> tuple[Service, list[str]]:
    """Blocks until all have loaded. Also gives a line about them."""
    _refuse_what_cannot_work(args)
    require_ray()
    settings = _read_settings(args, url)
    least_cpus = settings.replicas * (settings.engine.threads or 1)
    cleanup.enter_context(connect(args.ray_address, least_cpus))

    # These import Ray, which must first see the switches that `connect` sets.
    from headrace.cluster.gateway import Gateway
    from headrace.cluster.launch import launch
    from headrace.cluster.pins import ReplicaPins

    # Named for our socket: should we be killed, our successor replaces the replicas that we leave on a cluster.
    name = f"headrace-{socket.gethostname()}-{urlsplit(url).port}"
    replicas = cleanup.enter_context(launch(settings, name, can_grow=bool(args.ray_address)))
    info = replicas.broadcast("info").results()[0]
    gateway = Gateway(replicas, settings.replicas)
    pins = ReplicaPins(replicas)
    service = Service(gateway, [pins.repeating()], abort=gateway.abort, pin=pins.replace)
    return service, [start_line(settings.names[0], url, info, settings.replicas)]


def _refuse_what_cannot_work(args: argparse.Namespace) -> None:
    if args.grpc_port is not None:
        raise ConfigError("--grpc-port cannot go with replicas: only HTTP reaches them, Triton's routes included")
    if args.model_repository:
        raise ConfigError("--model-repository cannot go with replicas: they serve one model, so give it as MODEL")
    if args.ray_address and not re.fullmatch(r"auto|[^/]+:\d{1,5}", args.ray_address):  # Ray Client cannot stream
        raise ConfigError(f"--ray-address takes the head's HOST:PORT or 'auto', not {args.ray_address!r}")


def _read_settings(args: argparse.Namespace, url: str) -> Settings:
    engine = read_config(args)
    return Settings(
        engine=engine,
        replicas=args.data_parallel_size,
        names=args.served_model_name or [engine.model],
        chat_template=None if args.chat_template is None else read_template(args.chat_template),
        force_include_usage=bool(args.enable_force_include_usage),
        fastchat=(args.controller_address, args.worker_address or url) if args.controller_address else None,
    )
