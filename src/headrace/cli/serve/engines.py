"""`serve` without replicas: this process is the front of the registry's engines."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from headrace.cli.flags.model import read_pins
from headrace.cli.serve.announce import start_lines
from headrace.cli.serve.classifiers import check_fallbacks, classifier_lines
from headrace.cli.serve.flags import read_host, read_model_keep_alive
from headrace.cli.serve.models import Wishes
from headrace.errors import ConfigError
from headrace.registry import Loader, Model, Registry
from headrace.registry.budget import Budget
from headrace.registry.loader import KEEP_ALIVE_SECONDS
from headrace.registry.reload import read_again
from headrace.server import monitor
from headrace.server.app import create_app
from headrace.server.http_server import Companion, HttpServer, Service
from headrace.server.listener import address_of, listen
from headrace.server.tls import Certificates
from headrace.tenants.roster import Roster


def load_engines(
    args: argparse.Namespace,
    server: HttpServer,
    url: str,
    roster: Roster,
    certificates: Certificates | None,
    cleanup: ExitStack,
) -> tuple[Service, list[str]]:
    """Blocks until the named models have loaded, as far as they fit. Also gives a line about each."""
    grpc_address = _check_grpc_port(args)
    wishes = Wishes(args.argv)
    loader = Loader(Budget(args.memory_budget), read_model_keep_alive(args, KEEP_ALIVE_SECONDS))
    cleanup.callback(loader.close)
    registry = Registry(wishes.models(), loader, wishes.machine(), bool(args.enable_force_include_usage))
    server.run(registry.start())
    server.run(check_fallbacks(registry))
    monitor.log_load(registry)
    registry.read_wanted = partial(_wanted_now, wishes, args.argv)

    companions: list[Companion] = []
    if grpc_address:
        from headrace.server.grpc_server import serve_grpc

        companions.append(serve_grpc(registry, grpc_address, roster, certificates))
    if args.controller_address:
        from headrace.protocols.fastchat.heartbeat import heartbeat

        companions.append(heartbeat(registry, args.controller_address, args.worker_address or url))

    reloads = {"models": lambda: server.run(read_again(registry))}
    if args.config or args.pin_prompt:
        reloads["pins"] = partial(_read_pins_again, registry, server)
    lines = start_lines(registry, url) + classifier_lines(registry)
    return Service(create_app(registry), companions, loader.close, reloads), lines


def _wanted_now(at_start: Wishes, argv: Sequence[str]) -> list[Model]:
    wishes = Wishes(argv)
    if wishes.serves_machine != at_start.serves_machine:
        raise ConfigError("--config: going from named models to the machine's, or back, takes a restart")
    return wishes.models()


def _read_pins_again(registry: Registry, server: HttpServer) -> None:
    files = {tuple(slot.pin_files) for slot in registry.slots}
    server.run(_pin(registry, {paths: read_pins(paths) for paths in files}))


async def _pin(registry: Registry, texts: dict[Sequence[str], list[str]]) -> None:
    """No engine's pins change unless all can. `texts` are by the files that hold them."""
    slots = [*registry.slots, registry.machine.pattern] if registry.machine else registry.slots
    wanted = {slot: texts.get(tuple(slot.pin_files), []) for slot in slots}
    changed = [slot for slot in slots if wanted[slot] != (slot.config.pin_prompt or [])]
    changes = [await slot.llm.prepare_pins(wanted[slot]) for slot in changed if slot.llm]
    for change in changes:
        change()
    for slot in changed:
        slot.config = replace(slot.config, pin_prompt=wanted[slot] or None)


def _check_grpc_port(args: argparse.Namespace) -> str | None:
    """gRPC opens its port only once the model has loaded, and a busy one should be reported before."""
    if args.grpc_port is None:
        return None
    with listen(read_host(args), args.grpc_port) as probe:
        return address_of(probe)
