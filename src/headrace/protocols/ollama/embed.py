"""POST /api/embed, and the older POST /api/embeddings"""

import time
from typing import Any

import msgspec

from headrace.checks import check_integer
from headrace.pooling import Pooling, PoolingParams
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.body import Body, read_request
from headrace.protocols.ollama.model import hold_model
from headrace.protocols.pooling import spelled
from headrace.registry import Registry

_OF_A_GENERATOR = Pooling(methods=("last",))


class Request(Body, kw_only=True):
    options: dict[str, Any] = msgspec.field(default_factory=dict)


class EmbedRequest(Request, kw_only=True):
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int = 0  # 0 is all


class EmbeddingsRequest(Request, kw_only=True):
    prompt: str = ""


async def embed(registry: Registry, exchange: Exchange) -> None:
    """Without an input, it only loads the model."""
    from headrace.llm.pooling_tasks import unit_rows  # late, as it needs NumPy

    began = time.monotonic_ns()
    request = await read_request(exchange, EmbedRequest)
    check_integer("dimensions", request.dimensions, 0)
    llm = (await hold_model(registry, exchange, request, to_generate=False)).llm
    loaded = time.monotonic_ns()
    if not request.input:
        await exchange.reply({"model": request.model, "embeddings": []})
        return
    texts = [request.input] if isinstance(request.input, str) else request.input
    params = PoolingParams(
        truncate_prompt_tokens=-1 if request.truncate else None,
        use_activation=False,
        cache_salt=request.options.get("cache_salt"),
    )
    pooled = await llm.embed(texts, params, fallback=_OF_A_GENERATOR)
    vectors = unit_rows(pooled.vectors[:, : request.dimensions or None])
    await exchange.reply(
        {
            "model": request.model,
            "embeddings": map(spelled, vectors),
            "total_duration": time.monotonic_ns() - began,
            "load_duration": loaded - began,
            "prompt_eval_count": pooled.prompt_tokens,
        }
    )


async def embeddings(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, EmbeddingsRequest)
    llm = (await hold_model(registry, exchange, request, to_generate=False)).llm
    if not request.prompt:
        await exchange.reply({"embedding": []})
        return
    params = PoolingParams(use_activation=False, cache_salt=request.options.get("cache_salt"))
    pooled = await llm.embed([request.prompt], params, fallback=_OF_A_GENERATOR)
    await exchange.reply({"embedding": spelled(pooled.vectors[0])})
