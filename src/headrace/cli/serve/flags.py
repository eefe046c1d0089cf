"""The flags of `serve` that are about the server and not about the model."""

import argparse
import json
import math
import os
import re
import socket
from contextlib import suppress
from typing import get_args
from urllib.parse import urlsplit

from headrace.cli.flags.classifier import add_classifier_flags, share
from headrace.cli.flags.model import read_size
from headrace.durations import keep_alive_seconds
from headrace.errors import ConfigError
from headrace.server.access import Access, members_from
from headrace.server.listener import address_of, ip_of
from headrace.server.reporting import LogFormat, Reporting, routes_in
from headrace.server.tls import Tls
from headrace.tenants.roster import Member, Roster
from headrace.text_files import at_home


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help="0.0.0.0 lets other machines in (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add("--root-path", type=_root_path, default="", metavar="PATH", help="the prefix under which a proxy shows it")
    add(
        "--shutdown-timeout",
        type=_seconds,
        default=10,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM or Ctrl-C (default: %(default)s)",
    )
    add(
        "--enable-force-include-usage",
        action=argparse.BooleanOptionalAction,
        help="put usage in every chunk of OpenAI's streams, whatever the client asks for",
    )

    group = parser.add_argument_group("many models")
    add_model_names_flag(group)
    add = group.add_argument
    add("--models-dir", type=at_home, metavar="DIR", help="with no MODEL, also serve the models in this folder")
    add("--memory-budget", type=_budget, metavar="SIZE", help="for all models, such as 12G (default: the free memory)")
    add(
        "--keep-alive",
        type=_duration,
        metavar="TIME",
        help="how long an idle model stays, if it was loaded on demand (default: OLLAMA_KEEP_ALIVE, or 5m)",
    )

    add = parser.add_argument_group("classifiers").add_argument
    add(
        "--classifier",
        action="append",
        metavar="NAME=EXAMPLES",
        help="learn from this file, and serve it as NAME; may be repeated",
    )
    add_classifier_flags(add)
    add("--fallback-below", type=share, default=0.0, metavar="P", help="below this confidence, ask the first MODEL")

    add = parser.add_argument_group("monitoring").add_argument
    add("--access-log", choices=get_args(LogFormat), default="off", help="a line a request, on stdout (default: off)")
    add("--disable-access-log-for-endpoints", default="", metavar="ROUTES", help="leave out, as in /health,/metrics")
    add("--otlp-traces-endpoint", metavar="URL", help="send a span for each request to this OpenTelemetry receiver")

    add = parser.add_argument_group("access").add_argument
    add(
        "--api-key",
        nargs="+",
        action="extend",
        type=_key,
        metavar="KEY",
        help="require one of these; each is a tenant, and the first the operator (default: VLLM_API_KEY)",
    )
    add("--tenants", type=at_home, metavar="FILE", help="in place of that: named keys, with shares and quotas")
    add("--open-metrics", action=argparse.BooleanOptionalAction, help="/metrics needs no key")
    add(
        "--allowed-hosts",
        action="extend",
        type=_strings,
        metavar="JSON",
        help="a proxy's names for this server, such as llm.example or *.example",
    )
    add("--allowed-origins", action="extend", type=_strings, metavar="JSON", help="web pages that may call; * is all")
    for name in ("methods", "headers"):
        add(
            f"--allowed-{name}",
            action="extend",
            type=_strings,
            metavar="JSON",
            help="what they may send (default: all)",
        )
    add("--allow-credentials", action=argparse.BooleanOptionalAction, help="let pages send cookies")
    add("--ssl-certfile", type=at_home, metavar="FILE", help="serve HTTP and gRPC over TLS with this PEM certificate")
    add("--ssl-keyfile", type=at_home, metavar="FILE", help="its key, without a password")
    add("--ssl-ca-certs", type=at_home, metavar="FILE", help="who may sign clients' certificates")
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        metavar="N",
        help="2 requires a certificate of every client; 1 checks one that an HTTP client offers",
    )
    add("--ssl-ciphers", metavar="LIST", help="in OpenSSL's form; not with --grpc-port")

    add = parser.add_argument_group("Triton and FastChat").add_argument
    add("--grpc-port", type=int, metavar="PORT", help="also serve Triton's gRPC API")
    add("--model-repository", type=at_home, metavar="DIR", help="serve a Triton repository's models, in place of MODEL")
    add("--controller-address", type=_url, metavar="URL", help="register with this FastChat controller")
    add("--worker-address", type=_url, metavar="URL", help="where FastChat reaches this server (default: its own URL)")
    add("--open-worker-routes", action=argparse.BooleanOptionalAction, help="FastChat's routes need no key")

    add = parser.add_argument_group("replicas").add_argument
    add("--data-parallel-size", "-dp", type=int, default=1, metavar="N", help="copies of the model (default: 1)")
    add("--ray-address", metavar="HOST:PORT", help="put them on this Ray cluster, or 'auto' (default: a local Ray)")


def add_model_names_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="names to answer to; with several models, one for each (default: MODEL)",
    )


def read_host(args: argparse.Namespace) -> str:
    return "127.0.0.1" if args.host is None else str(args.host)


def read_members(args: argparse.Namespace) -> list[Member]:
    members = members_from(args.api_key, args.tenants)
    if members and args.controller_address and not args.open_worker_routes:
        raise ConfigError("FastChat sends no API key: add --open-worker-routes to let anyone call the worker's routes")
    return members


def read_access(args: argparse.Namespace, listener: socket.socket) -> Access:
    return Access(
        roster=Roster(read_members(args)),
        open_worker_routes=bool(args.open_worker_routes),
        open_metrics=bool(args.open_metrics),
        hosts=_read_allowed_hosts(args, listener),
        origins=args.allowed_origins,
        methods=["*"] if args.allowed_methods is None else args.allowed_methods,
        headers=["*"] if args.allowed_headers is None else args.allowed_headers,
        credentials=bool(args.allow_credentials),
    )


def _read_allowed_hosts(args: argparse.Namespace, listener: socket.socket) -> list[str]:
    if args.allowed_hosts is None and not ip_of(listener).is_loopback:
        return ["*"]  # we cannot know the names that other machines have for this one
    own_names = [name for name in (args.host, args.worker_address) if name]
    return [*own_names, *(args.allowed_hosts or ())]


def read_reporting(args: argparse.Namespace) -> Reporting:
    return Reporting(
        access_log=args.access_log,
        unlogged_routes=routes_in(args.disable_access_log_for_endpoints),
        traces_endpoint=args.otlp_traces_endpoint,
    )


def read_connection_keep_alive(default: int) -> int:
    text = os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "").strip()
    if not text:
        return default
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ConfigError(f"VLLM_HTTP_TIMEOUT_KEEP_ALIVE must be a whole number of seconds, not {text!r}")
    return int(text)


def read_model_keep_alive(args: argparse.Namespace, default: float) -> float:
    if args.keep_alive is not None:
        return float(args.keep_alive)
    try:
        return keep_alive_seconds(os.environ.get("OLLAMA_KEEP_ALIVE", "").strip() or default)
    except ValueError as error:
        raise ConfigError(f"OLLAMA_KEEP_ALIVE: {error}") from None


def read_tls(args: argparse.Namespace) -> Tls | None:
    if args.ssl_certfile is None:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(args, name):
                raise ConfigError(f"--{name.replace('_', '-')} needs --ssl-certfile")
        return None
    if args.ssl_ciphers and args.grpc_port is not None:
        raise ConfigError("--ssl-ciphers cannot go with --grpc-port: gRPC chooses its own")
    keyfile = args.ssl_keyfile or args.ssl_certfile
    return Tls(args.ssl_certfile, keyfile, args.ssl_ca_certs, args.ssl_cert_reqs or 0, args.ssl_ciphers)


def read_url(args: argparse.Namespace, listener: socket.socket) -> str:
    """Of this server. Raises if FastChat would be told an address that it cannot call."""
    if args.controller_address and not args.worker_address and ip_of(listener).is_unspecified:
        raise ConfigError(f"with --host {args.host}, give --worker-address: the URL at which FastChat reaches us")
    return f"{'https' if args.ssl_certfile else 'http'}://{address_of(listener)}"


def _key(text: str) -> str:
    if not text.strip():  # as from an unset shell variable
        raise argparse.ArgumentTypeError("a key cannot be empty")
    return text


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _duration(text: str) -> float:
    try:
        return keep_alive_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _budget(text: str) -> int | None:
    size = read_size(text)
    if size == 0:
        raise argparse.ArgumentTypeError("no model fits in 0 bytes")
    return size


def _strings(text: str) -> list[str]:
    """A JSON list, or one plain item."""
    if not text.lstrip().startswith(("[", '"')):
        return [text]
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        items = [value] if isinstance(value, str) else value
        if all(isinstance(item, str) for item in items):
            return items
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list of strings")


def _root_path(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://localhost:21001")
    return text.rstrip("/")
