"""From a back end's name to its client."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from headrace.bench.clients.client import Client, ReplyError, Target
from headrace.bench.clients.ollama import OllamaClient
from headrace.bench.clients.openai import ChatClient, CompletionsClient
from headrace.bench.clients.triton import TritonHttpClient
from headrace.bench.job import BenchError


def _triton_grpc(target: Target) -> Client:
    from headrace.bench.clients.triton_grpc import TritonGrpcClient  # gRPC starts threads when it is imported

    return TritonGrpcClient(target)


BACKENDS: dict[str, Callable[[Target], Client]] = {
    "openai": CompletionsClient,
    "vllm": CompletionsClient,
    "openai-chat": ChatClient,
    "ollama": OllamaClient,
    "triton": TritonHttpClient,
    "triton-grpc": _triton_grpc,
}


def connect(target: Target) -> "aclosing[Client]":
    return aclosing(BACKENDS[target.backend](target))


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
