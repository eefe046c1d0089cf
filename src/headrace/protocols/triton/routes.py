"""The routes under /v2, and the form of their errors."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec
from starlette.routing import Route

from headrace.checks import check_text
from headrace.errors import InvalidRequestError
from headrace.protocols.failures import UnsupportedError, plain_error
from headrace.protocols.http import Endpoint, Exchange, StreamFormat
from headrace.protocols.parsing import parse_body
from headrace.protocols.triton import control, metadata
from headrace.protocols.triton.inference import infer_and_count
from headrace.protocols.triton.metadata import DECOUPLED, SERVER_METADATA
from headrace.protocols.triton.request import InferRequest, read_request
from headrace.protocols.triton.tensors import INPUTS, Tensors
from headrace.registry import Registry
from headrace.sampling import RequestOutputKind

EVENTS = StreamFormat(b"text/event-stream; charset=utf-8", b"data: ", b"\n\n")
_MODEL = "/v2/models/{model:path}"  # a name from the hub holds a slash
_NAME_AND_VERSION = re.compile(r"(.*?)(?:/versions/(\d+))?", re.DOTALL)


class GenerateBody(msgspec.Struct):
    """Any other key is an input of the model if it names one, and otherwise a parameter."""

    text_input: str
    parameters: dict[str, Any] = {}


def health_routes(registry: Registry) -> list[Route]:
    paths = ("/v2/health/live", "/v2/health/ready", f"{_MODEL}/ready")
    return [Route(path, Endpoint(partial(_ready, registry), plain_error), methods=["GET"]) for path in paths]


def routes(registry: Registry) -> list[Route]:
    return [
        _route("POST", f"{_MODEL}/generate_stream", partial(_generate, registry, as_events=True), GenerateBody),
        _route("POST", f"{_MODEL}/generate", partial(_generate, registry, as_events=False), GenerateBody),
        _absent(f"{_MODEL}/infer", DECOUPLED),
        _route("GET", f"{_MODEL}/config", partial(_config, registry)),
        _route("GET", f"{_MODEL}/stats", partial(_statistics, registry)),
        _route("GET", "/v2/models/stats", partial(_statistics, registry)),
        _route("GET", _MODEL, partial(_metadata, registry)),
        _route("GET", "/v2", lambda exchange: exchange.reply(SERVER_METADATA)),
        _route("POST", "/v2/repository/index", partial(_index, registry)),
        _route("POST", "/v2/repository/models/{model:path}/load", partial(_load, registry)),
        _route("POST", "/v2/repository/models/{model:path}/unload", partial(_unload, registry)),
    ]


def _route(method: str, path: str, handler: Callable[[Exchange], Awaitable[None]], body: object = None) -> Route:
    return Route(path, Endpoint(handler, plain_error, body), methods=[method])


def _absent(path: str, reason: str) -> Route:
    return Route(path, Endpoint(partial(_refuse, reason), plain_error), methods=["POST"], include_in_schema=False)


def _named(exchange: Exchange) -> tuple[str, str]:
    match = _NAME_AND_VERSION.fullmatch(exchange.scope["path_params"].get("model", ""))
    assert match
    return match[1], match[2] or ""


async def _ready(registry: Registry, exchange: Exchange) -> None:
    if exchange.scope["path_params"]:
        ready = await metadata.is_model_ready(registry, *_named(exchange))
    else:
        ready = await metadata.is_server_ready(registry)
    await exchange.reply(status=200 if ready else 400)


async def _config(registry: Registry, exchange: Exchange) -> None:
    await registry.look_for(_named(exchange)[0])
    await exchange.reply(metadata.model_config(registry, *_named(exchange)))


async def _statistics(registry: Registry, exchange: Exchange) -> None:
    await exchange.reply(metadata.model_statistics(registry, *_named(exchange)))


async def _metadata(registry: Registry, exchange: Exchange) -> None:
    """A name may hold slashes, so a GET of a route that takes POST ends up here."""
    name, version = _named(exchange)
    if name.endswith(("/generate", "/generate_stream", "/infer")):
        await exchange.reply({"error": "this route takes POST"}, 405)
    else:
        await registry.look_for(name)
        await exchange.reply(metadata.model_metadata(registry, name, version))


async def _index(registry: Registry, exchange: Exchange) -> None:
    only_ready = await parse_body(exchange.body or b"{}", lambda fields: fields.get("ready") is True)
    await exchange.reply(await metadata.repository_index(registry, only_ready))


async def _load(registry: Registry, exchange: Exchange) -> None:
    has_parameters = await parse_body(exchange.body or b"{}", lambda fields: bool(fields.get("parameters")))
    await control.load(registry, exchange.scope["path_params"]["model"], has_parameters)
    await exchange.reply()


async def _unload(registry: Registry, exchange: Exchange) -> None:
    await control.unload(registry, exchange.scope["path_params"]["model"])
    await exchange.reply()


async def _refuse(reason: str, exchange: Exchange) -> None:
    raise UnsupportedError(reason)


async def _generate(registry: Registry, exchange: Exchange, as_events: bool) -> None:
    name, version = _named(exchange)
    model = exchange.hold(await registry.lease(metadata.check_named(name), version))
    request, request_id = await parse_body(exchange.body, partial(_read, model.llm.sampling_defaults))
    model.llm.check_admission(request.priority)
    head = {"model_name": name, "model_version": model.version}
    if request_id is not None:
        head = {"id": request_id} | head

    def body(tensors: Tensors) -> dict[str, Any]:
        return head | {name: elements[0] if len(elements) == 1 else elements for name, elements in tensors.items()}

    async def send_event(tensors: Tensors, _: bool) -> None:
        if not exchange.stream:  # only now, so that an error before the first response sets the status
            await exchange.start_stream(EVENTS)
        await exchange.write(EVENTS.event(body(tensors)))

    if as_events:
        await infer_and_count(registry, model, name, request, send_event, exchange.report_unenforced)
    else:
        request.params.output_kind = RequestOutputKind.FINAL_ONLY
        await infer_and_count(
            registry, model, name, request, lambda tensors, _: exchange.reply(body(tensors)), exchange.report_unenforced
        )


def _read(defaults: Mapping[str, Any], fields: dict[str, Any]) -> tuple[InferRequest, str | None]:
    inputs, parameters = _split(fields)
    if "id" in parameters:
        check_text("id", parameters["id"])
    request = read_request(inputs, parameters, defaults)
    if constraint := request.params.structured_outputs:
        constraint.strict = bool(constraint.strict)  # here a header can name what is left out
    return request, parameters.get("id")


def _split(fields: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """A key is an input if it names one, and otherwise a parameter, whether or not it stands inside `parameters`."""
    nested = fields.pop("parameters", {})
    if not isinstance(nested, dict):
        raise InvalidRequestError("parameters must be an object", "parameters")
    fields |= {name: value for name, value in nested.items() if value is not None}
    if isinstance(fields.get("sampling_parameters"), dict):
        fields["sampling_parameters"] = json.dumps(fields["sampling_parameters"])
    inputs = {name: value if isinstance(value, list) else [value] for name, value in fields.items() if name in INPUTS}
    return inputs, {name: value for name, value in fields.items() if name not in INPUTS}
