"""GET /openapi.json, made from the routes and the types of their bodies."""

from collections.abc import Sequence

import msgspec
from starlette.routing import Route

from headrace import __version__
from headrace.protocols import Json
from headrace.protocols.http import Endpoint

_RESPONSES = {
    "200": {"description": "The answer, whole or as a stream."},
    "default": {"description": "An error, in the form of the route's protocol."},
}


def describe(routes: Sequence[Route]) -> Json:
    offered = [route for route in routes if route.include_in_schema]
    types = list(dict.fromkeys(filter(None, map(_request_type, offered))))
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    bodies = dict(zip(types, schemas, strict=True))

    paths: dict[str, Json] = {}
    for route in offered:
        operations = paths.setdefault(route.path_format, {})
        for method in sorted((route.methods or set()) - {"HEAD"}):
            operations[method.lower()] = _operation(route, bodies.get(_request_type(route)))
    return {
        "openapi": "3.1.0",
        "info": {"title": "headrace", "version": __version__},
        "servers": [{"url": "."}],  # beside this document, under whatever prefix a proxy shows it
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _request_type(route: Route) -> object:
    return route.endpoint.request_type if isinstance(route.endpoint, Endpoint) else None


def _operation(route: Route, body: Json | None) -> Json:
    operation: Json = {"responses": _RESPONSES}
    if route.param_convertors:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ]
    if body:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return operation
