"""Serve a model over HTTP. The server's modules are imported late, so that the engine is loading meanwhile."""

import argparse
import gc
import signal
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from headrace.cli.announce import announce_model, announce_reach
from headrace.cli.model_flags import add_model_flags, load_model
from headrace.cli.serve_flags import add_server_flags, read_cors, read_host, read_keys, read_tls, read_url
from headrace.errors import ConfigError
from headrace.server.listener import address_of, listen, raise_file_limit

if TYPE_CHECKING:
    from headrace.llm.async_llm import AsyncLLM
    from headrace.registry import Registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # while loading; then the server takes over, and drains
    raise_file_limit()
    if args.data_parallel_size != 1 or args.ray_address:
        from headrace.cli.serve_replicas import serve_replicas

        serve_replicas(args)
        return
    keys, tls, host = read_keys(args), read_tls(args), read_host(args)
    tls_context = tls.context() if tls else None
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(host, args.port))
        url = read_url(args, listener)
        if args.grpc_port is not None:
            with listen(host, args.grpc_port) as probe:  # gRPC opens its own, but only once the model has loaded
                grpc_address = address_of(probe)
        engines = cleanup.enter_context(ExitStack())
        registry = _load_repository(args, engines) if args.model_repository else _load_one(args, engines)

        from headrace.server import monitor
        from headrace.server.app import create_app
        from headrace.server.http_server import Companion, Drain, create_server

        companions: list[Companion] = [monitor.watch_engines(registry)]
        if args.grpc_port is not None:
            from headrace.server.grpc_server import serve_grpc

            companions.append(serve_grpc(registry, grpc_address, keys, tls))
        if args.controller_address:
            from headrace.protocols.fastchat.heartbeat import heartbeat

            companions.append(heartbeat(registry, args.controller_address, args.worker_address or url))
        app = create_app(
            registry,
            keys,
            open_worker_routes=args.open_worker_routes,
            cors=read_cors(args),
            root_path=args.root_path,
        )
        server = create_server(app, companions, tls_context, Drain(args.shutdown_timeout, engines.close))
        monitor.log_load(registry.find().llm)
        gc.freeze()  # what exists now stays for good, so the collector need not walk it between tokens
        for llm in registry.engines:
            announce_model(next(model.names[0] for model in registry.models if model.llm is llm), url, llm.info)
        announce_reach(listener)
        with suppress(KeyboardInterrupt):  # before the server has set its own handler
            server.run([listener])


def _load_one(args: argparse.Namespace, cleanup: ExitStack) -> "Registry":
    llm = load_model(args)
    cleanup.callback(llm.shutdown)

    from headrace.registry import Model, Registry

    return Registry([Model(llm, args.served_model_name or [llm.config.model])])


def _load_repository(args: argparse.Namespace, cleanup: ExitStack) -> "Registry":
    """Models with the same settings share an engine. `--served-model-name` gives the first more names."""
    from headrace.protocols.triton.repository import naming, read_repository
    from headrace.registry import Model, Registry

    if args.model or args.model_flag:
        raise ConfigError("give MODEL or --model-repository, not both")
    engines: dict[str, AsyncLLM] = {}
    models = []
    for found in read_repository(args.model_repository):
        if (settings := repr(sorted(found.engine_args.items()))) not in engines:
            with naming(found.file):
                engines[settings] = load_model(args, found.engine_args)
            cleanup.callback(engines[settings].shutdown)
        models.append(Model(engines[settings], [found.name], found.version))
    registry = Registry(models)
    first = registry.find()
    first.names = list(dict.fromkeys([*(args.served_model_name or ()), *first.names]))
    return registry
