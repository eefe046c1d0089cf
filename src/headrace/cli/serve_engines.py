"""`serve` without replicas: this process is the front of one engine, or of those of a Triton repository."""

import argparse
from contextlib import ExitStack
from functools import partial

from headrace.cli.announce import start_line
from headrace.cli.model_flags import load_model
from headrace.cli.serve_flags import read_host
from headrace.errors import ConfigError
from headrace.llm.async_llm import AsyncLLM
from headrace.registry import Model, Registry
from headrace.server import monitor
from headrace.server.app import create_app
from headrace.server.http_server import Companion, Service
from headrace.server.listener import address_of, listen
from headrace.server.tls import Certificates
from headrace.tenants.roster import Roster


def load_engines(
    args: argparse.Namespace, url: str, roster: Roster, certificates: Certificates | None, cleanup: ExitStack
) -> tuple[Service, list[str]]:
    """Blocks until all have loaded. Also gives a line about each."""
    grpc_address = _check_grpc_port(args)
    engines = cleanup.enter_context(ExitStack())
    registry = _load_repository(args, engines) if args.model_repository else _load_one(args, engines)
    registry.force_include_usage = bool(args.enable_force_include_usage)
    monitor.log_load(registry)

    companions: list[Companion] = [monitor.watch_engines(registry)]
    if grpc_address:
        from headrace.server.grpc_server import serve_grpc

        companions.append(serve_grpc(registry, grpc_address, roster, certificates))
    if args.controller_address:
        from headrace.protocols.fastchat.heartbeat import heartbeat

        companions.append(heartbeat(registry, args.controller_address, args.worker_address or url))

    start_lines = [start_line(registry.name_of(llm), url, llm.info) for llm in registry.engines]
    service = Service(create_app(registry), companions, abort=engines.close, pin=partial(_pin, registry))
    return service, start_lines


async def _pin(registry: Registry, texts: list[str]) -> None:
    """No engine's pins change unless all can."""
    changes = [await llm.prepare_pins(texts) for llm in registry.engines]
    for change in changes:
        change()


def _check_grpc_port(args: argparse.Namespace) -> str | None:
    """gRPC opens its port only once the model has loaded, and a busy one should be reported before."""
    if args.grpc_port is None:
        return None
    with listen(read_host(args), args.grpc_port) as probe:
        return address_of(probe)


def _load_one(args: argparse.Namespace, cleanup: ExitStack) -> Registry:
    llm = load_model(args)
    cleanup.callback(llm.shutdown)
    return Registry([Model(llm, args.served_model_name or [llm.config.model])])


def _load_repository(args: argparse.Namespace, cleanup: ExitStack) -> Registry:
    """Models with the same settings share an engine. `--served-model-name` gives the first more names."""
    from headrace.protocols.triton.repository import naming, read_repository

    if args.model or args.model_flag:
        raise ConfigError("give MODEL or --model-repository, not both")
    engines: dict[str, AsyncLLM] = {}
    models = []
    for found in read_repository(args.model_repository):
        settings = repr(sorted(found.engine_args.items()))
        if settings not in engines:
            with naming(found.file):
                engines[settings] = load_model(args, found.engine_args)
            cleanup.callback(engines[settings].shutdown)
        models.append(Model(engines[settings], [found.name], found.version))
    registry = Registry(models)
    first = registry.find()
    first.names = list(dict.fromkeys([*(args.served_model_name or ()), *first.names]))
    return registry
