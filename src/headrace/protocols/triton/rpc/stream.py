"""ModelStreamInfer: one stream that carries many requests at once."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from typing import Any

import grpc

from headrace.errors import OverloadedError
from headrace.metrics.visit import Visit
from headrace.protocols.failures import Failure, to_failure
from headrace.protocols.triton.inference import infer_and_count
from headrace.protocols.triton.metadata import check_named
from headrace.protocols.triton.request import InferRequest
from headrace.protocols.triton.rpc.codec import ResponseEncoder, decode_request
from headrace.protocols.triton.rpc.room import SharedRoom, StreamRoom, answer_bytes, message_bytes
from headrace.protocols.triton.rpc.status import Context, abort, address_of
from headrace.protocols.triton.tensors import Tensors
from headrace.receipt import note_failure, note_model
from headrace.registry import Model, Registry
from headrace.tenants import current_tenant
from headrace.tenants.caller import current_caller

_ROUTE = "/inference.GRPCInferenceService/ModelStreamInfer"
_REFUSED_TEXT_CHARACTERS = 256  # of the id and the names of a request for which there is no room
_KEY_WITHDRAWN = Failure(401, "Unauthorized")


class InferStream:
    def __init__(self, registry: Registry, context: Context, shared: SharedRoom) -> None:
        self._registry = registry
        self._context = context
        self._client = address_of(context)
        self._errors_end_it = dict(context.invocation_metadata() or ()).get("triton_grpc_error") == "true"
        self._running: set[asyncio.Task[None]] = set()
        self._room = StreamRoom(shared)
        self._turn = asyncio.Lock()  # gRPC takes one write at a time
        self._is_withdrawn = False
        self._fatal: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Returns once the client has closed its side and all is answered. If it cancels, so does every request."""
        reader: asyncio.Future[Any] = asyncio.create_task(self._read())
        try:
            await asyncio.wait([reader, self._fatal], return_when=asyncio.FIRST_COMPLETED)
            if self._fatal.done():
                async with self._turn:
                    await abort(self._context, self._fatal.result())
            reader.result()
            if self._is_withdrawn:
                await abort(self._context, _KEY_WITHDRAWN)
        finally:
            for task in (reader, *self._running):
                task.cancel()

    async def _read(self) -> None:
        """A stream that is full is not read, which holds its client back."""
        while await self._read_one():
            await self._room.wait_for_room()
        await asyncio.gather(*self._running)

    async def _read_one(self) -> bool:
        """False once the client has closed its side, or its key no longer holds. No message outlives this call."""
        message = await self._context.read()
        if message is grpc.aio.EOF:
            return False
        tenant = current_caller.get().tenant()
        if tenant is None or tenant.name != current_tenant.get().name:
            self._is_withdrawn = True  # what it sent before is still answered
            return False
        current_tenant.set(tenant)  # its terms may have changed
        held = ExitStack()
        work, size = await self._prepare(message, held)
        try:
            self._room.check(size)
        except OverloadedError as error:
            names = message.model_name, message.model_version, message.id
            encoder = ResponseEncoder(*(name[:_REFUSED_TEXT_CHARACTERS] for name in names))
            work = partial(self._fail, encoder, to_failure(error))
            size = 0
        self._start(self._as_visit(work, message.id), size, held)
        return True

    async def _prepare(self, message: Any, held: ExitStack) -> tuple[Callable[[], Coroutine[None, None, None]], int]:
        """What answers the message, and how much memory that may hold. Its model's lease goes into `held`."""
        name = message.model_name
        size = message_bytes(message)
        try:
            model = held.enter_context(await self._registry.lease(check_named(name), message.model_version))
            request = decode_request(message, model.llm.sampling_defaults)
        except Exception as error:
            encoder = ResponseEncoder(name, message.model_version, message.id)
            return partial(self._fail, encoder, to_failure(error)), size
        encoder = ResponseEncoder(name, model.version, message.id)
        answer = partial(self._answer, encoder, name, model, request, message.ByteSize())
        return answer, size + answer_bytes(request, model.llm.info.max_model_len)

    async def _as_visit(self, work: Callable[[], Coroutine[None, None, None]], request_id: str) -> None:
        """Each request is reported as one over HTTP is."""
        headers = {**current_caller.get().headers, b"x-request-id": request_id.encode()}
        with Visit("POST", _ROUTE, self._client, headers) as visit:
            await work()
            visit.status = 200

    def _start(self, work: Coroutine[None, None, None], size: int, held: ExitStack) -> None:
        def finish(task: "asyncio.Task[None]") -> None:
            held.close()
            self._running.remove(task)
            self._room.give_back(size)

        self._room.take(size)
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(finish)

    async def _answer(
        self, encoder: ResponseEncoder, name: str, model: Model, request: InferRequest, size: int
    ) -> None:
        async def send(tensors: Tensors, final: bool) -> None:
            await self._write(partial(encoder.response, tensors, final))

        note_model(model.names[0])
        try:
            with current_caller.get().metered(size):
                model.llm.check_admission(request.priority)
                await infer_and_count(self._registry, model, name, request, send)
        except Exception as error:
            await self._fail(encoder, to_failure(error))

    async def _fail(self, encoder: ResponseEncoder, failure: Failure) -> None:
        note_failure(failure.status)
        if not self._errors_end_it:
            await self._write(partial(encoder.error, failure.message))
        elif not self._fatal.done():
            self._fatal.set_result(failure)

    async def _write(self, encode: Callable[[], bytes]) -> None:
        """Only the response whose turn it is takes room in its encoded form."""
        async with self._turn:
            try:
                await self._context.write(encode())
            except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the client has gone
                raise asyncio.CancelledError from None
