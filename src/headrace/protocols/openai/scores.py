"""POST /score and POST /rerank"""

from typing import Annotated, ClassVar

import msgspec

from headrace.errors import InvalidRequestError
from headrace.llm.bulk import as_pairs
from headrace.outputs import Pooled
from headrace.protocols import Json
from headrace.protocols.body import read_request
from headrace.protocols.http import Exchange
from headrace.protocols.meanings import means
from headrace.protocols.parsing import Unsupported
from headrace.protocols.pooling import PoolingRequest
from headrace.registry import Model, Registry

Texts = str | list[str] | None


class PairsRequest(PoolingRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **PoolingRequest.unsupported,
        "max_tokens_per_query": (0,),
        "max_tokens_per_doc": (0,),
        "rank_fields": ([], ["text"]),
    }

    instruction: Annotated[str | None, means("The system message of a reranker that is a decoder")] = None


class ScoreRequest(PairsRequest, kw_only=True):
    queries: Annotated[Texts, means("One query, or one for each document")] = None
    text_1: Annotated[Texts, means("Another name of `queries`")] = None
    data_1: Annotated[Texts, means("Another name of `queries`")] = None
    documents: Annotated[Texts, means("The texts to score")] = None
    items: Annotated[Texts, means("Another name of `documents`")] = None
    text_2: Annotated[Texts, means("Another name of `documents`")] = None
    data_2: Annotated[Texts, means("Another name of `documents`")] = None

    def side(self, *names: str) -> str | list[str]:
        """Each side has had several names."""
        given: list[str | list[str]] = [texts for name in names if (texts := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"give exactly one of {', '.join(names)}", names[0])
        return given[0]


class Document(msgspec.Struct):
    text: str


class RerankRequest(PairsRequest, kw_only=True):
    query: Annotated[str, means("What the documents should answer")]
    documents: Annotated[str | list[str | Document], means("Texts, or objects with a `text`")]
    top_n: Annotated[int, msgspec.Meta(ge=0), means("How many results to give; 0 is all")] = 0
    return_documents: Annotated[bool, means("Repeat each text in its result")] = True

    @property
    def texts(self) -> list[str]:
        if isinstance(self.documents, str):
            return [self.documents]
        return [document if isinstance(document, str) else document.text for document in self.documents]


async def score(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, ScoreRequest)
    queries = request.side("queries", "text_1", "data_1")
    documents = request.side("documents", "items", "text_2", "data_2")
    model, pooled = await _score(registry, exchange, request, as_pairs(queries, documents))
    scores = pooled.vectors[:, 0].tolist()
    data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    await exchange.reply(request.listing("score", model, pooled.prompt_tokens, data))


async def rerank(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, RerankRequest)
    texts = request.texts
    model, pooled = await _score(registry, exchange, request, as_pairs(request.query, texts))
    scores = pooled.vectors[:, 0].tolist()
    best_first = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)

    def result(index: int) -> Json:
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        return {"index": index, "relevance_score": scores[index]} | document

    results = map(result, best_first[: request.top_n or None])
    await exchange.reply(request.envelope("rerank", model, pooled.prompt_tokens) | {"results": results})


async def _score(
    registry: Registry, exchange: Exchange, request: PairsRequest, pairs: list[tuple[str, str]]
) -> tuple[Model, Pooled]:
    params = request.params(instruction=request.instruction)
    model = exchange.hold(await registry.lease(request.model))
    return model, await model.llm.score(pairs, params, priority=request.priority)
