"""Embedding, classifying and scoring: which model may, and what becomes of the engine's vectors."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.checks import check_integer, check_type, wrong_value
from headrace.delivery.vector_box import VectorBox
from headrace.errors import GenerationError, InvalidRequestError
from headrace.inputs.pooling_inputs import InputBuilder, Inputs, check_pairs
from headrace.outputs import Pooled
from headrace.pooling import Method, Pooling, PoolingParams, Squash, purpose

Rows = NDArray[np.float32]
Run = Callable[[Inputs, tuple[Method, ...]], Awaitable[VectorBox]]

_LEAST_LENGTH = 1e-12
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class PoolingTasks:
    def __init__(self, pooling: Pooling | None, builder: InputBuilder, run: Run) -> None:
        self._pooling = pooling
        self._builder = builder
        self._run = run

    async def embed(self, texts: Sequence[object], params: PoolingParams, fallback: Pooling | None) -> Pooled:
        _check(params)
        pooling = self._pooling or fallback
        if pooling is None:
            raise self._refusal("make embeddings", "; --convert embed makes it pool its hidden states")
        if pooling.labels:
            raise self._refusal("make embeddings")
        pooled = await self._pool(await self._builder.from_texts(texts, pooling, params), pooling)
        if params.dimensions is not None:
            _check_dimensions(params.dimensions, pooled.vectors.shape[1], pooling)
            pooled.vectors = pooled.vectors[:, : params.dimensions].copy()
        normalizes = pooling.normalizes if params.use_activation is None else params.use_activation
        if normalizes:
            pooled.vectors = unit_rows(pooled.vectors)
        return pooled

    async def classify(self, texts: Sequence[object], params: PoolingParams) -> Pooled:
        _check(params)
        pooling = self._pooling
        if pooling is None or not pooling.labels:
            raise self._refusal("classify")
        return await self._scores(await self._builder.from_texts(texts, pooling, params), pooling, params)

    async def score(self, pairs: Sequence[tuple[str, str]], params: PoolingParams) -> Pooled:
        _check(params)
        pooling = self._pooling
        if pooling is None or len(pooling.labels) > 1:
            raise self._refusal("score or rerank")
        if pooling.labels:
            return await self._scores(await self._builder.from_pairs(pairs, pooling, params), pooling, params)
        if params.instruction:
            raise InvalidRequestError("this model takes no instruction", "instruction")
        return await self._cosines(pairs, pooling, params)

    async def _cosines(self, pairs: Sequence[tuple[str, str]], pooling: Pooling, params: PoolingParams) -> Pooled:
        """Each query is embedded once, and each side has the model's prompt for it."""
        check_pairs(pairs)
        rows = {query: row for row, query in enumerate(dict.fromkeys(query for query, _ in pairs))}
        for_queries = _with_prompt(params, pooling, ("query",))
        for_documents = _with_prompt(params, pooling, _DOCUMENT_PROMPTS)
        inputs = await self._builder.from_texts(list(rows), pooling, for_queries)
        others = await self._builder.from_texts([document for _, document in pairs], pooling, for_documents)
        queries = await self._pool(inputs, pooling)
        documents = await self._pool(others, pooling)
        own = [rows[query] for query, _ in pairs]
        cosines = (unit_rows(queries.vectors)[own] * unit_rows(documents.vectors)).sum(axis=1, keepdims=True)
        unlisted = dict(enumerate(queries.prompt_token_ids))  # a query's tokens count with its first document
        ids = [unlisted.pop(row, []) + ids for row, ids in zip(own, documents.prompt_token_ids, strict=True)]
        cached = queries.cached_tokens + documents.cached_tokens
        return Pooled(cosines, ids, documents.metrics, cached, queries.truncated + documents.truncated)

    async def _scores(self, inputs: Inputs, pooling: Pooling, params: PoolingParams) -> Pooled:
        pooled = await self._pool(inputs, pooling)
        if params.use_activation is not False:
            pooled.vectors = _squashed(pooled.vectors, pooling.squash)
        return pooled

    async def _pool(self, inputs: Inputs, pooling: Pooling) -> Pooled:
        box = await self._run(inputs, pooling.methods)
        vectors = np.frombuffer(box.vectors, np.float32).reshape(len(inputs.token_ids), -1).copy()
        if not np.isfinite(vectors).all():
            raise GenerationError("the model's hidden states are not finite")
        return Pooled(vectors, inputs.token_ids, box.metrics, box.cached_tokens, inputs.truncated)

    def _refusal(self, job: str, advice: str = "") -> InvalidRequestError:
        return InvalidRequestError(f"this model does not {job}: it {purpose(self._pooling)}{advice}", "model")


def unit_rows(vectors: Rows) -> Rows:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    units: Rows = vectors / np.maximum(lengths, _LEAST_LENGTH)
    return units


def _check(params: PoolingParams) -> None:
    check_type("pooling_params", params, PoolingParams)
    params.validate()


def _check_dimensions(dimensions: int, width: int, pooling: Pooling) -> None:
    if dimensions == width:
        return
    if not pooling.is_matryoshka:
        raise wrong_value("dimensions", f"{width}, as this model is not marked as Matryoshka", dimensions)
    if pooling.dimensions and dimensions not in pooling.dimensions:
        raise wrong_value("dimensions", f"one of {', '.join(map(str, pooling.dimensions))}", dimensions)
    check_integer("dimensions", dimensions, 1, width)


def _with_prompt(params: PoolingParams, pooling: Pooling, names: tuple[str, ...]) -> PoolingParams:
    name = params.prompt_name or next((name for name in names if name in pooling.prompts), None)
    return replace(params, prompt_name=name)


def _squashed(logits: Rows, squash: Squash) -> Rows:
    wide = logits.astype(np.float64)
    if squash == "softmax":
        wide = np.exp(wide - np.logaddexp.reduce(wide, axis=1, keepdims=True))
    elif squash == "sigmoid":
        wide = np.exp(-np.logaddexp(0, -wide))
    return wide.astype(np.float32)
