"""One of Triton's requests: its inputs, and the responses that it is owed."""

import asyncio
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from headrace.protocols.triton.backend.sender import Sender
from headrace.protocols.triton.request import InferRequest, read_request
from headrace.protocols.triton.tensors import OUTPUTS, Tensors

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_DTYPES = {"FP32": np.float32, "UINT32": np.uint32}


class Responder:
    """Make it inside `execute`: afterwards only the request's response sender may be used."""

    def __init__(self, request: Any, sender: Sender) -> None:
        self.response_sender = request.get_response_sender()
        self._inputs = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
        self._parameters = request.parameters()
        self._sender = sender
        self._ended = False

    def read(self, defaults: Mapping[str, Any]) -> InferRequest:
        return read_request(self._inputs, json.loads(self._parameters), defaults)

    def async_send(self, tensors: Tensors, final: bool) -> "asyncio.Future[None]":
        """Never blocks. A request that awaits this has one response on its way, and what follows merges."""
        # Built here, with those of the other streams: between two sends, this code would run with cold caches.
        response = pb_utils.InferenceResponse([_tensor(name, elements) for name, elements in tensors.items()])
        if final:
            self._end()
        return self._sender.call(partial(self.response_sender.send, response, _FINAL if final else 0))

    def fail(self, message: str, code: str) -> None:
        """Triton is owed the final flag exactly once, so this does nothing after the last response."""
        if not self._ended:
            self._end()
            error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
            response = pb_utils.InferenceResponse(error=error)
            self._sender.call(partial(self.response_sender.send, response, _FINAL))

    def _end(self) -> None:
        self._ended = True
        self._sender.unwatch(self.response_sender)


def _tensor(name: str, elements: list[Any]) -> Any:
    if (datatype := OUTPUTS[name].datatype) == "BYTES":
        return pb_utils.Tensor(name, np.array([text.encode() for text in elements], dtype=object))
    return pb_utils.Tensor(name, np.array(elements, dtype=_DTYPES[datatype]))
