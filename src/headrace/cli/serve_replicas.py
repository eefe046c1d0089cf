"""`serve` with replicas. This process keeps the socket and the gateway, and Ray runs the rest."""

import argparse
import re
import socket
from contextlib import ExitStack, suppress

from headrace.cli.announce import announce_model, announce_reach
from headrace.cli.model_flags import read_config, read_template
from headrace.cli.serve_flags import read_cors, read_host, read_keys, read_tls, read_url
from headrace.cluster.connection import connect, require_ray
from headrace.cluster.settings import Settings
from headrace.errors import ConfigError
from headrace.server.listener import listen


def serve_replicas(args: argparse.Namespace) -> None:
    _refuse_what_cannot_work(args)
    require_ray()
    tls = read_tls(args)
    tls_context = tls.context() if tls else None
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(read_host(args), args.port))
        url = read_url(args, listener)
        settings = _read_settings(args, url)
        cleanup.enter_context(connect(args.ray_address, settings.replicas * (settings.engine.threads or 1)))

        from headrace.cluster.gateway import Gateway
        from headrace.cluster.launch import launch
        from headrace.server.http_server import Drain, create_server

        # Named for our socket: should we be killed, our successor replaces the replicas that we leave on a cluster.
        name = f"headrace-{socket.gethostname()}-{listener.getsockname()[1]}"
        replicas = cleanup.enter_context(launch(settings, name, can_grow=bool(args.ray_address)))
        info = replicas.broadcast("info").results()[0]
        gateway = Gateway(replicas, settings, args.root_path)
        server = create_server(gateway, tls=tls_context, drain=Drain(args.shutdown_timeout, gateway.abort))
        announce_model(settings.names[0], url, info, settings.replicas)
        announce_reach(listener)
        with suppress(KeyboardInterrupt):
            server.run([listener])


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
        api_keys=read_keys(args),
        open_worker_routes=bool(args.open_worker_routes),
        cors=read_cors(args),
        fastchat=(args.controller_address, args.worker_address or url) if args.controller_address else None,
    )
