"""Triton's `ModelStreamInfer`, with a stream of its own for each request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import grpc

from headrace.bench.clients.client import Client, ReplyError, Target
from headrace.bench.clients.triton import input_tensors
from headrace.bench.job import Job, Outcome
from headrace.protocols.triton.rpc.messages import SERVICE, ModelInferRequest, message_classes

_LENGTH_BYTES = 4  # before each element of a BYTES tensor


class TritonGrpcClient(Client):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        url = urlsplit(target.url)
        options = [("grpc.enable_http_proxy", 0)]  # as with HTTP: a proxy would be measured too
        if url.scheme == "https":
            self._channel = grpc.aio.secure_channel(url.netloc, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = grpc.aio.insecure_channel(url.netloc, options)
        self._options: dict[str, Any] = {"metadata": tuple(target.headers.items()), "timeout": target.timeout}

    async def aclose(self) -> None:
        await self._channel.close()

    async def models(self) -> list[str]:
        request, _ = message_classes("RepositoryIndex")
        with _as_reply_error():
            index = await self._channel.unary_unary(*_method("RepositoryIndex"))(request(), **self._options)
        return [model.name for model in index.models]

    async def send(self, job: Job, outcome: Outcome) -> None:
        infer = self._channel.stream_stream(*_method("ModelStreamInfer"))
        final = False
        with _as_reply_error():
            async for message in infer(iter([self._request(job)]), **self._options):
                if message.error_message:
                    raise ReplyError(f"the server reported an error: {message.error_message[:200]}")
                response = message.infer_response
                raw = dict(zip((each.name for each in response.outputs), response.raw_output_contents, strict=True))
                outcome.add_text(raw.get("text_output", b"")[_LENGTH_BYTES:].decode(errors="replace"))
                outcome.prompt_tokens = int.from_bytes(raw.get("num_input_tokens", b""), "little")
                outcome.output_tokens += int.from_bytes(raw.get("num_output_tokens", b""), "little")
                final = response.parameters["triton_final_response"].bool_param
        if not final:
            raise ReplyError("the stream ended without a final response")

    def _request(self, job: Job) -> Any:
        request = ModelInferRequest(model_name=self.target.model)
        for name, value in input_tensors(self.target, job).items():
            if isinstance(value, bool):
                datatype = "BOOL"
                raw = bytes([value])
            else:
                datatype = "BYTES"
                data = value.encode()
                raw = len(data).to_bytes(_LENGTH_BYTES, "little") + data
            request.inputs.add(name=name, datatype=datatype, shape=[1])
            request.raw_input_contents.append(raw)
        return request


def _method(name: str) -> tuple[str, Any, Any]:
    request, response = message_classes(name)
    return f"/{SERVICE.full_name}/{name}", request.SerializeToString, response.FromString


@contextmanager
def _as_reply_error() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise ReplyError(f"gRPC {error.code().name}: {(error.details() or '')[:200]}") from None
