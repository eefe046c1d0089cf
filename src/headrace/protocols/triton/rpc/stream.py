"""ModelStreamInfer: one stream that carries many requests at once."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from headrace.protocols.failures import to_failure
from headrace.protocols.triton.inference import infer_and_count
from headrace.protocols.triton.metadata import check_named
from headrace.protocols.triton.rpc.codec import ResponseEncoder, decode_request
from headrace.protocols.triton.rpc.status import Context, abort
from headrace.registry import Registry

MAX_REQUESTS_IN_FLIGHT = 2048  # on one stream; beyond this it is not read, which bounds a client that never reads


class InferStream:
    def __init__(self, registry: Registry, context: Context) -> None:
        self._registry = registry
        self._context = context
        self._errors_end_it = dict(context.invocation_metadata() or ()).get("triton_grpc_error") == "true"
        self._running: set[asyncio.Task[None]] = set()
        self._places = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)
        self._turn = asyncio.Lock()  # gRPC takes one write at a time
        self._fatal: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    async def run(self, messages: AsyncIterator[Any]) -> None:
        """Returns once the client has closed its side and all is answered. If it cancels, so does every request."""
        reader: asyncio.Future[Any] = asyncio.create_task(self._read(messages))
        try:
            await asyncio.wait([reader, self._fatal], return_when=asyncio.FIRST_COMPLETED)
            if self._fatal.done():
                async with self._turn:
                    await abort(self._context, self._fatal.result())
            reader.result()
        finally:
            for task in (reader, *self._running):
                task.cancel()

    async def _read(self, messages: AsyncIterator[Any]) -> None:
        async for message in messages:
            await self._places.acquire()
            task = asyncio.create_task(self._answer(message))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        await asyncio.gather(*self._running)

    async def _answer(self, message: Any) -> None:
        encoder = ResponseEncoder(message.model_name, message.model_version, message.id)
        try:
            name = check_named(message.model_name)
            with await self._registry.lease_to_generate(name, message.model_version) as model:
                encoder = ResponseEncoder(name, model.version, message.id)
                request = decode_request(message)
                await infer_and_count(model, name, request, lambda *response: self._write(encoder.response(*response)))
        except Exception as error:
            if not self._errors_end_it:
                await self._write(encoder.error(to_failure(error).message))
            elif not self._fatal.done():
                self._fatal.set_result(error)
        finally:
            self._places.release()

    async def _write(self, response: bytes) -> None:
        async with self._turn:
            try:
                await self._context.write(response)
            except (grpc.aio.BaseError, asyncio.InvalidStateError):  # the client has gone
                raise asyncio.CancelledError from None
