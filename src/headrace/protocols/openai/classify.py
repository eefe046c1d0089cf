"""POST /classify, for a classifier that has learnt from examples or a model with a classification head."""

from typing import TYPE_CHECKING

from headrace.chat.labels import message_to_label
from headrace.errors import InvalidRequestError
from headrace.learning.recipe import is_classifier, labeller_of
from headrace.protocols import Json
from headrace.protocols.body import read_request
from headrace.protocols.http import Exchange
from headrace.protocols.pooling import InputRequest
from headrace.registry import Model, Registry

if TYPE_CHECKING:
    from headrace.learning.labeller import Labeller


class ClassifyRequest(InputRequest, kw_only=True):
    pass


async def classify(registry: Registry, exchange: Exchange) -> None:
    """With no name, it is the first classifier if there is one."""
    request = await read_request(exchange, ClassifyRequest)
    name = request.model or next((model.names[0] for model in registry.given if is_classifier(model)), None)
    model = exchange.hold(await registry.lease(name))
    if labeller := labeller_of(registry, model, request.priority):
        await exchange.reply(await _by_examples(request, model, labeller))
    else:
        await exchange.reply(await _by_head(request, model))


async def _by_examples(request: ClassifyRequest, model: Model, labeller: "Labeller") -> Json:
    params = request.params()
    if params.use_activation is False:
        raise InvalidRequestError("a classifier that has learnt from examples has no logits", "use_activation")
    if params.prompt_name or not params.add_special_tokens:
        raise InvalidRequestError("a classifier reads its input as it read its examples", "input")
    is_chat = request.messages is not None and request.input is None
    texts = [message_to_label(request.messages)] if is_chat else await request.inputs(model.llm)
    labelled = await labeller.answer(texts, params)
    labels = list(labeller.recipe.examples.labels)
    data = (
        _entry(index, each.label, [each.probabilities.get(label, 0.0) for label in labels], each.confidence)
        for index, each in enumerate(labelled.predictions)
    )
    listing = request.listing("classify", model, len(labelled.token_ids), data)
    return listing | {"labels": labels, "calibrated": labelled.is_calibrated}


async def _by_head(request: ClassifyRequest, model: Model) -> Json:
    params = request.params()
    pooled = await model.llm.classify(await request.inputs(model.llm), params, priority=request.priority)
    assert model.llm.pooling is not None
    labels = model.llm.pooling.labels
    are_probabilities = params.use_activation is not False and model.llm.pooling.squash != "none"
    data = (
        _entry(index, labels[row.argmax()], row.tolist(), float(row.max()) if are_probabilities else None)
        for index, row in enumerate(pooled.vectors)
    )
    return request.listing("classify", model, pooled.prompt_tokens, data) | {"labels": labels}


def _entry(index: int, label: str | None, probabilities: list[float], confidence: float | None) -> Json:
    return {
        "index": index,
        "label": label,
        "probs": probabilities,
        "num_classes": len(probabilities),
        "confidence": confidence,
    }
