"""The RPCs of inference.GRPCInferenceService, and gRPC's own health check."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from headrace.errors import HeadraceError
from headrace.protocols.failures import UnsupportedError
from headrace.protocols.triton.catalog import DECOUPLED, FIXED_MODELS, SERVER_METADATA, Catalog, Json
from headrace.protocols.triton.rpc.messages import SERVICE, ModelInferRequest, message_classes
from headrace.protocols.triton.rpc.status import Context, abort
from headrace.protocols.triton.rpc.stream import InferStream

_HEALTH = "grpc.health.v1.Health"
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"  # its response, whose one field is that enum

HEALTH_METHODS = {
    f"/{_HEALTH}/Check",
    *(f"/{SERVICE.full_name}/{rpc}" for rpc in ("ServerLive", "ServerReady", "ModelReady")),
}


def handlers(catalog: Catalog) -> list[grpc.GenericRpcHandler]:
    async def stream_infer(messages: AsyncIterator[Any], context: Context) -> None:
        await InferStream(catalog, context).run(messages)

    async def check_health(*_: object) -> bytes:
        return _SERVING if await catalog.is_ready() else _NOT_SERVING

    rpcs: dict[str, Any] = {
        rpc: grpc.unary_unary_rpc_method_handler(partial(_unary, catalog, rpc), message_classes(rpc)[0].FromString)
        for rpc in SERVICE.methods_by_name
    }
    rpcs["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(stream_infer, ModelInferRequest.FromString)
    return [
        grpc.method_handlers_generic_handler(SERVICE.full_name, rpcs),
        grpc.method_handlers_generic_handler(_HEALTH, {"Check": grpc.unary_unary_rpc_method_handler(check_health)}),
    ]


async def _unary(catalog: Catalog, rpc: str, request: Any, context: Context) -> bytes:
    try:
        answer = await _answer(catalog, rpc, request)
    except HeadraceError as error:
        await abort(context, error)
    return bytes(ParseDict(answer, message_classes(rpc)[1](), ignore_unknown_fields=True).SerializeToString())


async def _answer(catalog: Catalog, rpc: str, request: Any) -> Json:
    match rpc:
        case "ServerLive":
            return {"live": await catalog.is_ready()}
        case "ServerReady":
            return {"ready": await catalog.is_ready()}
        case "ModelReady":
            return {"ready": await catalog.is_ready(request.name, request.version)}
        case "ServerMetadata":
            return SERVER_METADATA
        case "ModelMetadata":
            return catalog.metadata(request.name, request.version)
        case "ModelConfig":
            return {"config": catalog.config(request.name, request.version)}
        case "ModelStatistics":
            return catalog.statistics(request.name, request.version)
        case "RepositoryIndex":
            return {"models": await catalog.index(request.ready)}
    raise UnsupportedError(DECOUPLED if rpc == "ModelInfer" else FIXED_MODELS)
