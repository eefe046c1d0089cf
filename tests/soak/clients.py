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

from tests.soak.routes import GRPC
from tests.soak.traffic import LEAVING_A_STREAM, STALLING, Manner

DONE = "[DONE]"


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
        self.reply = Reply()
        self._unread = b""
        self.parser = httptools.HttpResponseParser(self)

    def on_message_begin(self):
        assert not self.reply.whole, "a second response"

    def on_header(self, name, value):
        self.reply.status = self.parser.get_status_code()
        self.reply.headers[name.lower()] = value

    def on_body(self, data):
        *lines, self._unread = re.split(b"[\n\0]", self._unread + data)
        for line in lines:
            if not line or line.startswith(b"event: "):  # its data has the name too
                continue
            text = line.removeprefix(b"data: ").decode()
            self.reply.events.append(DONE if text == DONE else json.loads(text))

    def on_message_complete(self):
        self.on_body(b"\n")
        self.reply.whole = True


class Clients:
    """Use it in `async with`."""

    def __init__(self, port, grpc_port):
        options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # the second keeps the window small
        self._port = port
        self._channel = grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}", options)

    async def __aenter__(self):
        await self._channel.channel_ready()
        return self

    async def __aexit__(self, *_):
        await self._channel.close()

    def send(self, request):
        return _over_grpc(self._channel, request) if request.route.path == GRPC else _over_http(self._port, request)


async def _over_http(port, request):
    loop = asyncio.get_running_loop()
    manner = request.manner
    response = _Response()
    body = request.body if isinstance(request.body, bytes) else json.dumps(request.body).encode()
    head = (
        f"POST {request.route.path.format(model=request.model.name)} HTTP/1.1\r\n"
        f"host: localhost\r\nconnection: close\r\nauthorization: Bearer {request.tenant}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    data = head.encode() + body

    async def receive():
        arrived = await loop.sock_recv(connection, 1 << 16)
        response.parser.feed_data(arrived)
        return arrived

    with socket.socket() as connection:
        connection.setblocking(False)
        if manner in STALLING:  # small segments keep the server's send buffer small too
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        if request.resets:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, data[: -len(body) // 2] if manner is Manner.LEAVES_UNSENT else data)
        await _behave(request, response.reply, receive)
    return response.reply


async def _over_grpc(channel, request):
    reply = Reply()
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    call = stub.ModelStreamInfer(metadata=[("authorization", f"Bearer {request.tenant}")])

    async def receive():
        message = await call.read()
        if message is grpc.aio.EOF:
            reply.whole = True
        else:
            reply.events.append(_event(message))
        return not reply.whole

    try:
        await call.write(_message(request.model.name, request.body))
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
    if request.manner in (*STALLING, *LEAVING_A_STREAM):
        while more and not any(event == DONE or any(request.route.said(event)) for event in reply.events):
            more = await receive()  # until the first token, after which it can no longer be refused
        await asyncio.sleep(request.pause)
    while more and request.manner not in LEAVING_A_STREAM:
        more = await receive()


def _message(model, body):
    message = service_pb2.ModelInferRequest(model_name=model)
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
