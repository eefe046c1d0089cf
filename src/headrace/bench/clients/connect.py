"""From a back end's name to its client."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from headrace.bench.clients.client import Client, ReplyError, Target
from headrace.bench.clients.ollama import OllamaClient
from headrace.bench.clients.openai import ChatClient, CompletionsClient
from headrace.bench.clients.pooling import ClassifyClient, EmbeddingsClient, RerankClient, ScoreClient
from headrace.bench.clients.triton import TritonHttpClient
from headrace.bench.clients.turns import MessagesClient, ResponsesClient
from headrace.bench.job import BenchError

_READY_POLL_SECONDS = 0.5


def _triton_grpc(target: Target) -> Client:
    from headrace.bench.clients.triton_grpc import TritonGrpcClient  # gRPC starts threads when it is imported

    return TritonGrpcClient(target)


POOLING_BACKENDS: dict[str, Callable[[Target], Client]] = {
    "openai-embeddings": EmbeddingsClient,
    "vllm-rerank": RerankClient,
    "vllm-score": ScoreClient,
    "vllm-classify": ClassifyClient,
}
BACKENDS: dict[str, Callable[[Target], Client]] = {
    "openai": CompletionsClient,
    "vllm": CompletionsClient,
    "openai-chat": ChatClient,
    "openai-responses": ResponsesClient,
    "anthropic": MessagesClient,
    "ollama": OllamaClient,
    "triton": TritonHttpClient,
    "triton-grpc": _triton_grpc,
    **POOLING_BACKENDS,
}


def connect(target: Target) -> "aclosing[Client]":
    return aclosing(BACKENDS[target.backend](target))


async def wait_until_ready(target: Target, seconds: float) -> None:
    """Until the server lists its models."""
    deadline = time.monotonic() + seconds
    async with connect(replace(target, timeout=min(target.timeout, seconds))) as client:
        while True:
            try:
                await client.models()
            except ReplyError as error:
                if time.monotonic() >= deadline:
                    raise BenchError(f"{target.url} was not ready within {seconds:g} s: {error}") from None
                await asyncio.sleep(_READY_POLL_SECONDS)
                continue
            except (LookupError, TypeError):  # it answers, if not with a list
                pass
            return


async def with_model(target: Target) -> Target:
    """The target with a model: its own, or else the first that its server lists."""
    if target.model:
        return target
    async with connect(target) as client:
        try:
            return replace(target, model=str((await client.models())[0]))
        except ReplyError as error:
            cause = str(error)
        except (LookupError, TypeError):
            cause = "it lists none"
    raise BenchError(f"cannot ask {target.url} for its model: {cause}. Check --base-url and --backend, or give --model")
