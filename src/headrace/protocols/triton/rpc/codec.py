"""Tensors to and from protobuf messages. Raw data is little-endian, and a text element follows its 4-byte length."""

import struct
from collections.abc import Mapping
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.protocols.triton.request import InferRequest, read_request
from headrace.protocols.triton.rpc.messages import ModelStreamInferResponse
from headrace.protocols.triton.tensors import INPUTS, OUTPUTS, Tensors

_FINAL = "triton_final_response"
_LENGTH = struct.Struct("<I")
_STRUCT_CODES = {"FP32": "f", "UINT32": "I"}


def decode_request(message: Any, defaults: Mapping[str, Any]) -> InferRequest:
    blobs = message.raw_input_contents or [None] * len(message.inputs)
    if len(blobs) != len(message.inputs):
        raise InvalidRequestError(f"raw_input_contents has {len(blobs)} entries for {len(message.inputs)} inputs")
    inputs = {tensor.name: _elements(tensor, blob) for tensor, blob in zip(message.inputs, blobs, strict=True)}
    parameters = {key: value for key, choice in message.parameters.items() for _, value in choice.ListFields()}
    return read_request(inputs, parameters, defaults, [output.name for output in message.outputs])


class ResponseEncoder:
    """Encodes the responses to one request."""

    def __init__(self, model_name: str, model_version: str, request_id: str) -> None:
        self._message = ModelStreamInferResponse()
        self._response = self._message.infer_response
        self._response.model_name = model_name
        self._response.model_version = model_version
        self._response.id = request_id
        self._response.parameters[_FINAL].bool_param = False

    def response(self, tensors: Tensors, final: bool) -> bytes:
        response = self._response
        if not response.outputs:  # every response has the same tensors, of the same sizes
            for name, elements in tensors.items():
                response.outputs.add(name=name, datatype=OUTPUTS[name].datatype, shape=[len(elements)])
        if final:
            response.parameters[_FINAL].bool_param = True
        response.raw_output_contents[:] = [_raw(OUTPUTS[name].datatype, elements) for name, elements in tensors.items()]
        return bytes(self._message.SerializeToString())

    def error(self, text: str) -> bytes:
        del self._response.outputs[:]
        self._message.error_message = text
        return self.response({}, final=True)


def _elements(tensor: Any, blob: bytes | None) -> list[Any]:
    name = tensor.name
    if name in INPUTS and tensor.datatype != INPUTS[name].datatype:
        raise InvalidRequestError(f"{name} must be {INPUTS[name].datatype}, not {tensor.datatype[:20]}", name)
    if tensor.datatype == "BYTES":
        return list(tensor.contents.bytes_contents) if blob is None else _texts(name, blob)
    return list(tensor.contents.bool_contents) if blob is None else list(map(bool, blob))


def _texts(name: str, blob: bytes) -> list[bytes]:
    """No input that we take holds several, so a long list is refused before it is unpacked."""
    if not blob:
        return []
    if len(blob) < _LENGTH.size or _LENGTH.unpack_from(blob)[0] != len(blob) - _LENGTH.size:
        raise InvalidRequestError(f"{name} must hold one element: a 4-byte length, and that many bytes", name)
    return [blob[_LENGTH.size :]]


def _raw(datatype: str, elements: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join([_LENGTH.pack(len(data)) + data for data in map(str.encode, elements)])
    return struct.pack(f"<{len(elements)}{_STRUCT_CODES[datatype]}", *elements)
