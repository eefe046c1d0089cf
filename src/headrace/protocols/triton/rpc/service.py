"""The RPCs of inference.GRPCInferenceService, and gRPC's own health check."""

from collections import defaultdict
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict

from headrace.errors import HeadraceError
from headrace.protocols import Json
from headrace.protocols.failures import UnsupportedError, to_failure
from headrace.protocols.triton import control, metadata
from headrace.protocols.triton.metadata import DECOUPLED, SERVER_METADATA
from headrace.protocols.triton.rpc.messages import SERVICE, ModelInferRequest, message_classes
from headrace.protocols.triton.rpc.room import SharedRoom
from headrace.protocols.triton.rpc.status import Context, abort
from headrace.protocols.triton.rpc.stream import InferStream
from headrace.registry import Registry
from headrace.tenants import current_tenant

_HEALTH = "grpc.health.v1.Health"
# Its responses, already encoded: they have one field, an enum.
_SERVING = b"\x08\x01"
_NOT_SERVING = b"\x08\x02"

HEALTH_METHODS = {
    f"/{_HEALTH}/Check",
    *(f"/{SERVICE.full_name}/{rpc}" for rpc in ("ServerLive", "ServerReady", "ModelReady")),
}
CHANGING_METHODS = {f"/{SERVICE.full_name}/{rpc}" for rpc in ("RepositoryModelLoad", "RepositoryModelUnload")}


def handlers(registry: Registry) -> list[grpc.GenericRpcHandler]:
    rooms: dict[str, SharedRoom] = defaultdict(SharedRoom)  # by tenant

    async def stream_infer(_: object, context: Context) -> None:
        await InferStream(registry, context, rooms[current_tenant.get().name]).run()

    async def check_health(*_: object) -> bytes:
        return _SERVING if await metadata.is_server_ready(registry) else _NOT_SERVING

    rpcs: dict[str, Any] = {
        rpc: grpc.unary_unary_rpc_method_handler(partial(_unary, registry, rpc), message_classes(rpc)[0].FromString)
        for rpc in SERVICE.methods_by_name
    }
    rpcs["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(stream_infer, ModelInferRequest.FromString)
    return [
        grpc.method_handlers_generic_handler(SERVICE.full_name, rpcs),
        grpc.method_handlers_generic_handler(_HEALTH, {"Check": grpc.unary_unary_rpc_method_handler(check_health)}),
    ]


async def _unary(registry: Registry, rpc: str, request: Any, context: Context) -> bytes:
    try:
        answer = await _answer(registry, rpc, request)
    except HeadraceError as error:
        await abort(context, to_failure(error))
    return bytes(ParseDict(answer, message_classes(rpc)[1](), ignore_unknown_fields=True).SerializeToString())


async def _answer(registry: Registry, rpc: str, request: Any) -> Json:
    match rpc:
        case "ServerLive":
            return {"live": await metadata.is_server_ready(registry)}
        case "ServerReady":
            return {"ready": await metadata.is_server_ready(registry)}
        case "ModelReady":
            return {"ready": await metadata.is_model_ready(registry, request.name, request.version)}
        case "ServerMetadata":
            return SERVER_METADATA
        case "ModelMetadata":
            return metadata.model_metadata(registry, request.name, request.version)
        case "ModelConfig":
            return {"config": metadata.model_config(registry, request.name, request.version)}
        case "ModelStatistics":
            return metadata.model_statistics(registry, request.name, request.version)
        case "RepositoryIndex":
            return {"models": await metadata.repository_index(registry, request.ready)}
        case "RepositoryModelLoad":
            await control.load(registry, request.model_name, bool(request.parameters))
            return {}
        case "RepositoryModelUnload":
            await control.unload(registry, request.model_name)
            return {}
    raise UnsupportedError(DECOUPLED)
