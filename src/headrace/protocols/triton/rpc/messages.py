"""The messages of inference.proto, in a pool of their own: in protobuf's default one they clash with tritonclient's."""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_pool = descriptor_pool.DescriptorPool()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "inference.binpb").read_bytes()).file[0])

SERVICE = _pool.FindServiceByName("inference.GRPCInferenceService")


def message_classes(rpc: str) -> tuple[Any, Any]:
    """Of the RPC's request, and of its response."""
    method = SERVICE.methods_by_name[rpc]
    return message_factory.GetMessageClass(method.input_type), message_factory.GetMessageClass(method.output_type)


ModelInferRequest, ModelStreamInferResponse = message_classes("ModelStreamInfer")
ConfigFile: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("inference.ConfigFile"))
