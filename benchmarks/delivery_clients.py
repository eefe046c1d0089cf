"""A client for each protocol that only notes what arrives, and reads it once the clock has stopped."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
import grpc

from headrace.protocols.triton.rpc.messages import SERVICE, ModelInferRequest, ModelStreamInferResponse

MODEL = "test"
_EVENT_HEAD = re.compile(rb"^(event: .*\n)?data: ")


class Job(NamedTuple):
    messages: list[dict[str, str]]
    prompt: str  # the same, with the chat template applied
    tokens: int

    @property
    def sampling(self):
        return {"max_tokens": self.tokens, "temperature": 0, "ignore_eos": True}


@dataclass
class Reply:
    times: list[float] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)

    async def receive(self, pieces):
        async for piece in pieces:
            self.times.append(time.perf_counter())
            self.pieces.append(piece)
        return self


class Http:
    separator = b"\n\n"

    async def run(self, server, jobs, stream):
        async def send(job):
            path, body = self.request(job, stream)
            async with session.post(path, json=body) as response:
                return await Reply().receive(response.content.iter_any())

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            server.url, connector=connector, timeout=timeout, raise_for_status=True
        ) as session:
            return await asyncio.gather(*map(send, jobs))

    def messages(self, reply):
        events = (_EVENT_HEAD.sub(b"", event) for event in b"".join(reply.pieces).split(self.separator))
        return [json.loads(event) for event in events if event not in (b"", b"[DONE]")]


class OpenAI(Http):
    def request(self, job, stream):
        return "/v1/chat/completions", {"messages": job.messages, "stream": stream} | job.sampling

    def text(self, messages):
        choices = (message["choices"][0] for message in messages)
        return "".join(choice.get("delta", choice.get("message")).get("content") or "" for choice in choices)


class Responses(Http):
    def request(self, job, stream):
        sampling = job.sampling
        sampling["max_output_tokens"] = sampling.pop("max_tokens")
        return "/v1/responses", {"input": job.messages, "stream": stream} | sampling

    def text(self, messages):
        response = messages[-1].get("response", messages[-1])
        return "".join(part["text"] for item in response["output"] for part in item["content"])


class Anthropic(Http):
    def request(self, job, stream):
        return "/v1/messages", {"messages": job.messages, "stream": stream} | job.sampling

    def text(self, messages):
        blocks = messages[0].get("content") or [message.get("delta", {}) for message in messages]
        return "".join(block.get("text", "") for block in blocks)


class TritonHttp(Http):
    def request(self, job, stream):
        body = {"text_input": job.prompt, "stream": stream, "exclude_input_in_output": True} | job.sampling
        return f"/v2/models/{MODEL}/generate{'_stream' * stream}", body

    def text(self, messages):
        return "".join(message["text_output"] for message in messages)


class Ollama(Http):
    separator = b"\n"

    def request(self, job, stream):
        options = {"num_predict": job.tokens, "temperature": 0}
        return "/api/chat", {"model": MODEL, "messages": job.messages, "stream": stream, "options": options}

    def text(self, messages):
        return "".join(message["message"]["content"] for message in messages)


class FastChat(Http):
    separator = b"\0"

    def request(self, job, stream):
        body = {"prompt": job.prompt, "max_new_tokens": job.tokens, "temperature": 0, "echo": False}
        return f"/worker_generate{'_stream' * stream}", body

    def text(self, messages):
        return messages[-1]["text"]


class TritonGrpc:
    """Each request has an RPC of its own, as separate clients would."""

    async def run(self, server, jobs, stream):
        async with grpc.aio.insecure_channel(server.grpc_address) as channel:
            infer = channel.stream_stream(f"/{SERVICE.full_name}/ModelStreamInfer")
            return await asyncio.gather(*(Reply().receive(infer(iter([self.request(job, stream)]))) for job in jobs))

    def request(self, job, stream):
        message = ModelInferRequest(model_name=MODEL)
        for name, text in (("text_input", job.prompt), ("sampling_parameters", json.dumps(job.sampling))):
            message.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents.append(text.encode())
        for name, value in (("stream", stream), ("exclude_input_in_output", True)):
            message.inputs.add(name=name, datatype="BOOL", shape=[1]).contents.bool_contents.append(value)
        return message.SerializeToString()

    def messages(self, reply):
        return [ModelStreamInferResponse.FromString(piece).infer_response for piece in reply.pieces]

    def text(self, messages):
        return b"".join(data[4:] for each in messages for data in each.raw_output_contents).decode()  # after its length
