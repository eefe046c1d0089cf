"""POST /v1/embeddings"""

from typing import Annotated, ClassVar

from headrace.protocols.body import read_request
from headrace.protocols.http import Exchange
from headrace.protocols.meanings import means
from headrace.protocols.parsing import Unsupported
from headrace.protocols.pooling import EncodingFormat, InputRequest, spelled
from headrace.registry import Registry


class EmbeddingRequest(InputRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **InputRequest.unsupported,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    encoding_format: Annotated[EncodingFormat, means("`float` or `base64`")] = "float"
    dimensions: Annotated[int | None, means("Shorten the vectors of a Matryoshka model")] = None


async def create_embeddings(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, EmbeddingRequest)
    params = request.params(dimensions=request.dimensions)
    model = exchange.hold(await registry.lease(request.model))
    pooled = await model.llm.embed(await request.inputs(model.llm), params, priority=request.priority)
    data = (
        {"index": index, "object": "embedding", "embedding": spelled(vector, request.encoding_format)}
        for index, vector in enumerate(pooled.vectors)
    )
    await exchange.reply(request.listing("embd", model, pooled.prompt_tokens, data))
