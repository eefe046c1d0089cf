"""Clients that behave as their request says. They read only when they mean to, so a stall reaches the server."""

import asyncio
import json
import re
import socket
import struct
from dataclasses import dataclass, field

import grpc
import httptools
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.soak.traffic import Manner

DONE = "[DONE]"
_STALLING = (Manner.STALLS, Manner.STALLS_AND_LEAVES)
_LEAVING = (Manner.LEAVES, Manner.STALLS_AND_LEAVES)


@dataclass
class Reply:
    """What a client saw."""

    status: int | None = None  # of HTTP
    headers: dict[bytes, bytes] = field(default_factory=dict)
    events: list = field(default_factory=list)
    whole: bool = False  # the transport ended it properly


class _Response:
    """httptools calls the `on_` methods."""

    def __init__(self):
        self.reply, self._unread = Reply(), b""
        self.parser = httptools.HttpResponseParser(self)

    def on_message_begin(self):
        assert not self.reply.whole, "a second response"

    def on_header(self, name, value):
        self.reply.status = self.parser.get_status_code()
        self.reply.headers[name.lower()] = value

    def on_body(self, data):
        *lines, self._unread = re.split(b"[\n\0]", self._unread + data)
        for line in filter(None, lines):
            text = line.removeprefix(b"data: ").decode()
            self.reply.events.append(DONE if text == DONE else json.loads(text))

    def on_message_complete(self):
        self.on_body(b"\n")
        self.reply.whole = True


async def over_http(port, request):
    loop, manner, response = asyncio.get_running_loop(), request.manner, _Response()
    body = request.body if isinstance(request.body, bytes) else json.dumps(request.body).encode()
    head = (
        f"POST {request.route.path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        "content-type: application/json\r\n"
    )
    data = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body

    async def receive():
        arrived = await loop.sock_recv(connection, 1 << 16)
        response.parser.feed_data(arrived)
        return arrived

    with socket.socket() as connection:
        connection.setblocking(False)
        if manner in _STALLING:  # small segments keep the server's send buffer small too
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        if request.resets:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, data[: -len(body) // 2] if manner is Manner.LEAVES_UNSENT else data)
        await _behave(request, response.reply, receive)
    return response.reply


async def over_grpc(channel, request):
    reply = Reply()
    call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer()

    async def receive():
        message = await call.read()
        if message is grpc.aio.EOF:
            reply.whole = True
        else:
            reply.events.append(_event(message))
        return not reply.whole

    try:
        await call.write(_message(request.body))
        await call.done_writing()
        await _behave(request, reply, receive)
    finally:
        call.cancel()
    return reply


async def _behave(request, reply, receive):
    """`receive` adds to the reply, and is false at its end."""
    if request.manner in (Manner.LEAVES_UNSENT, Manner.LEAVES_UNANSWERED):
        await asyncio.sleep(request.pause)
        return
    more = True
    while more and not reply.events:
        more = await receive()
    if request.manner is not Manner.READS:
        await asyncio.sleep(request.pause)
    while more and request.manner not in _LEAVING:
        more = await receive()


def _message(body):
    message = service_pb2.ModelInferRequest(model_name="test")
    for name, value in body.items():
        if isinstance(value, bool):
            message.inputs.add(name=name, datatype="BOOL", shape=[1]).contents.bool_contents.append(value)
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            message.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(text.encode())
    return message


def _event(message):
    """In the form of Triton's HTTP events."""
    if message.error_message:
        return {"error": message.error_message}
    response = message.infer_response
    tensors = zip(response.outputs, response.raw_output_contents, strict=True)
    final = response.parameters["triton_final_response"].bool_param
    return {tensor.name: data[4:].decode() for tensor, data in tensors} | {"final": final}
