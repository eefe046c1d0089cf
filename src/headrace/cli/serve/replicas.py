"""`serve` with replicas. This process keeps the socket and the gateway, and Ray runs the rest."""

import argparse
import re
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

from headrace.cli.flags.model import read_pins
from headrace.cli.serve.announce import start_line
from headrace.cli.serve.models import Wishes
from headrace.cluster.connection import connect, require_ray
from headrace.cluster.settings import Settings
from headrace.errors import ConfigError
from headrace.registry import Model
from headrace.registry.model import Adapter
from headrace.server.http_server import HttpServer, Service


def load_replicas(
    args: argparse.Namespace, server: HttpServer, url: str, cleanup: ExitStack
) -> tuple[Service, list[str]]:
    """Blocks until all have loaded. Also gives a line about them."""
    _refuse_what_cannot_work(args)
    model, *adapters = _only_model(args)
    slot = model.slot
    require_ray()
    settings = _read_settings(args, model, adapters, url)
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
    reloads = {"pins": lambda: server.run(pins.replace(read_pins(slot.pin_files)))} if slot.pin_files else {}
    service = Service(gateway, [pins.repeating()], gateway.abort, reloads)
    return service, [start_line(settings.names[0], url, info, settings.replicas)]


def _refuse_what_cannot_work(args: argparse.Namespace) -> None:
    if args.grpc_port is not None:
        raise ConfigError("--grpc-port cannot go with replicas: only HTTP reaches them, Triton's routes included")
    if args.classifier:
        raise ConfigError("--classifier cannot go with replicas: start a server for it, or several behind a proxy")
    if args.model_repository:
        raise ConfigError("--model-repository cannot go with replicas: they serve one model, so give it as MODEL")
    if args.memory_budget:
        raise ConfigError("--memory-budget cannot go with replicas: --engine-memory-bytes bounds each of them")
    if args.ray_address and not re.fullmatch(r"auto|[^/]+:\d{1,5}", args.ray_address):  # Ray Client cannot stream
        raise ConfigError(f"--ray-address takes the head's HOST:PORT or 'auto', not {args.ray_address!r}")


def _only_model(args: argparse.Namespace) -> list[Model]:
    """It comes first, and then its adapters."""
    wishes = Wishes(args.argv)
    if len(wishes.named) != 1:
        raise ConfigError("replicas serve one model: name exactly one, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return wishes.models()


def _read_settings(args: argparse.Namespace, model: Model, adapters: list[Model], url: str) -> Settings:
    return Settings(
        engine=model.slot.config,
        replicas=args.data_parallel_size,
        names=list(model.names),
        adapters=[(each.names[0], each.attachment.source) for each in adapters if isinstance(each.attachment, Adapter)],
        chat_template=model.slot.chat_template,
        force_include_usage=bool(args.enable_force_include_usage),
        fastchat=(args.controller_address, args.worker_address or url) if args.controller_address else None,
    )
