"""POST /worker_get_embeddings"""

import msgspec

from headrace.pooling import Pooling, PoolingParams
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import convert_fields, parse_body
from headrace.protocols.pooling import EncodingFormat, spelled
from headrace.registry import Registry

_OF_A_GENERATOR = Pooling(methods=("mean",))


class EmbeddingsRequest(msgspec.Struct, kw_only=True):
    input: str | list[str]
    model: str | None = None
    encoding_format: EncodingFormat = "float"
    cache_salt: str | None = None


async def get_embeddings(registry: Registry, exchange: Exchange) -> None:
    request = await parse_body(exchange.body, lambda fields: convert_fields(fields, EmbeddingsRequest, {}))
    llm = exchange.hold(await registry.lease(request.model)).llm
    texts = [request.input] if isinstance(request.input, str) else request.input
    params = PoolingParams(use_activation=True, cache_salt=request.cache_salt)
    pooled = await llm.embed(texts, params, fallback=_OF_A_GENERATOR)
    vectors = (spelled(vector, request.encoding_format) for vector in pooled.vectors)
    await exchange.reply({"embedding": vectors, "token_num": pooled.prompt_tokens})
