"""Serve models over HTTP. The server's modules are imported late, so that a wrong flag is reported at once."""

import argparse
import gc
import logging
import signal
import socket
from contextlib import ExitStack
from typing import TYPE_CHECKING

from headrace.cli.flags.model import add_model_flags
from headrace.cli.serve.announce import ONLY_THIS_MACHINE
from headrace.cli.serve.flags import (
    add_server_flags,
    read_access,
    read_connection_keep_alive,
    read_host,
    read_members,
    read_reporting,
    read_tls,
    read_url,
)
from headrace.cli.serve.signals import draining_on_signals, exiting_on_sigterm
from headrace.server.access import Access
from headrace.server.listener import ip_of, listen, raise_file_limit
from headrace.server.log_relay import relay_output
from headrace.server.reloader import Reloader
from headrace.server.tls import Certificates

if TYPE_CHECKING:
    from headrace.server.http_server import HttpServer

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    add_model_flags(parser, several=True)


def run(args: argparse.Namespace) -> None:
    reloader = Reloader()
    signal.signal(signal.SIGHUP, lambda *_: reloader.ask())
    relay_output(terminals=False)
    raise_file_limit()
    with ExitStack() as cleanup, exiting_on_sigterm():
        listener = cleanup.enter_context(listen(read_host(args), args.port))
        url = read_url(args, listener)
        on_loopback = ip_of(listener).is_loopback
        access = read_access(args, listener)
        read_reporting(args).start()
        tls = read_tls(args)
        certificates = Certificates(tls) if tls else None
        server = cleanup.enter_context(_create_server(args, listener, access, certificates))
        if args.tenants:
            reloader.add("tenants", lambda: access.roster.replace(read_members(args)))
        if certificates:
            reloader.add("certificates", certificates.reload)

        if args.data_parallel_size != 1 or args.ray_address:
            from headrace.cli.serve.replicas import load_replicas

            service, start_lines = load_replicas(args, server, url, cleanup)
        else:
            from headrace.cli.serve.engines import load_engines

            service, start_lines = load_engines(args, server, url, access.roster, certificates, cleanup)

        relay_output(terminals=True)
        gc.freeze()  # what exists now stays for good, so the collector need not walk it between tokens
        server.open(service)
        for what, reload in service.reloads.items():
            reloader.add(what, reload)
        with draining_on_signals(server.stop):
            for line in start_lines:
                logger.info(line)
            if on_loopback:
                logger.info(ONLY_THIS_MACHINE)
            server.wait()


def _create_server(
    args: argparse.Namespace, listener: socket.socket, access: Access, certificates: Certificates | None
) -> "HttpServer":
    from headrace.server.http_server import KEEP_ALIVE_SECONDS, HttpServer, HttpSettings

    settings = HttpSettings(
        access=access,
        root_path=args.root_path,
        tls=certificates.context if certificates else None,
        keep_alive_seconds=read_connection_keep_alive(KEEP_ALIVE_SECONDS),
        drain_seconds=args.shutdown_timeout,
    )
    return HttpServer(listener, settings)
