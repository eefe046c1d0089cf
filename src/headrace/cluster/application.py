"""The application for `serve deploy` and KubeRay: `import_path: headrace.cluster.application:build`."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.cluster.deployment import MOST_REQUESTS, QUIET, bind_replicas
from headrace.cluster.gateway import Gateway
from headrace.cluster.loopback import keep_to_loopback
from headrace.cluster.placement import claim
from headrace.cluster.replica import Replica
from headrace.cluster.settings import Settings
from headrace.errors import ConfigError
from headrace.server.access import Access, members_from
from headrace.server.paths import under_root
from headrace.server.reception import Reception
from headrace.server.reporting import LogFormat, Reporting, routes_in
from headrace.settings.engine_args import engine_config
from headrace.tenants import current_tenant
from headrace.tenants.roster import Roster

_TEXTS = ("model", "revision", "served_model_name", "api_key", "chat_template")  # even where they look like numbers


class _ServerArguments(msgspec.Struct):
    data_parallel_size: int = 1
    served_model_name: str | list[str] = []
    chat_template: str | None = None
    api_key: str | list[str] | msgspec.UnsetType = msgspec.UNSET
    tenants: str | None = None  # a file's path, on the node that builds the application
    open_worker_routes: bool = False
    open_metrics: bool = False
    allowed_hosts: str | list[str] | None = None
    allowed_origins: str | list[str] | None = None
    enable_force_include_usage: bool = False
    access_log: LogFormat = "off"
    disable_access_log_for_endpoints: str = ""
    otlp_traces_endpoint: str | None = None


def build(args: Mapping[str, Any]) -> serve.Application:
    settings, access = read_settings(args)
    reporting = _read_reporting(args)
    # This runs before the workers of a new cluster have joined, so what they have cannot decide.
    share = claim(settings.engine, settings.replicas, nodes=[])
    if not share.gpus and settings.engine.threads is None:
        raise ConfigError("say what each replica takes: `device: cuda`, or `threads: N` for N CPUs")
    ingress = serve.deployment(
        ray_actor_options={"num_cpus": 0},  # the replicas may have claimed them all
        max_ongoing_requests=MOST_REQUESTS * settings.replicas,
        logging_config=QUIET,
    )(Ingress)
    return ingress.bind(bind_replicas(settings, share), settings.replicas, access, reporting, secrets.token_hex(8))


def read_settings(args: Mapping[str, Any]) -> tuple[Settings, Access]:
    """`args` are the engine's settings and a few of the server's, named as in Python or as flags."""
    given, server = _parse(args)
    engine = engine_config({name: value for name, value in given.items() if name not in server.__struct_fields__})
    if server.chat_template is not None and "{{" not in server.chat_template:
        raise ConfigError("chat_template must be the text of a Jinja template")
    settings = Settings(
        engine=engine,
        replicas=server.data_parallel_size,
        names=_listed(server.served_model_name) or [engine.model],
        chat_template=server.chat_template,
        force_include_usage=server.enable_force_include_usage,
    )
    return settings, _read_access(server)


def _parse(args: Mapping[str, Any]) -> tuple[dict[str, Any], _ServerArguments]:
    given = {name.replace("-", "_"): value for name, value in args.items()}
    given |= {name: _value(text) for name, text in given.items() if isinstance(text, str) and name not in _TEXTS}
    try:
        return given, msgspec.convert(given, _ServerArguments)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a setting is wrong: {error}") from None


def _read_reporting(args: Mapping[str, Any]) -> Reporting:
    _, server = _parse(args)
    return Reporting(
        access_log=server.access_log,
        unlogged_routes=routes_in(server.disable_access_log_for_endpoints),
        traces_endpoint=server.otlp_traces_endpoint,
    )


def _read_access(server: _ServerArguments) -> Access:
    if server.api_key is msgspec.UNSET:
        keys = []
    else:
        keys = _listed(server.api_key)
        if not keys or not all(key.strip() for key in keys):
            raise ConfigError("api_key cannot be empty")
    return Access(
        roster=Roster(members_from(keys, server.tenants)),
        open_worker_routes=server.open_worker_routes,
        open_metrics=server.open_metrics,
        hosts=None if server.allowed_hosts is None else _listed(server.allowed_hosts),
        origins=None if server.allowed_origins is None else _listed(server.allowed_origins),
    )


def _value(text: str) -> object:
    """`serve run` gives every argument as text."""
    with suppress(ValueError):
        return json.loads(text)
    return text


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


class Ingress:
    """The gateway, behind Ray's HTTP proxy."""

    def __init__(
        self, replicas: DeploymentHandle[Replica], count: int, access: Access, reporting: Reporting, build_id: str
    ) -> None:
        keep_to_loopback()
        self._gateway = Gateway(replicas, count)
        self._build_id = build_id
        reporting.start()
        self._app = Reception(self._pass_on, access, proxy_echoes_id=True)

    async def __call__(self, _: Request) -> Response:
        return _Delegated(self._app)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        """During an update, old replicas serve new keys too. A new key must not inherit an old one's cache."""
        tenant = current_tenant.get()
        current_tenant.set(tenant._replace(name=f"{tenant.name}@{self._build_id}"))
        await self._gateway(scope, receive, send)


class _Delegated(Response):
    """Ray Serve runs a response as an ASGI app, so this one can read the request and stream the reply."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route_prefix = scope.get("root_path", "")
        await under_root(route_prefix, self._app)(scope, receive, send)
