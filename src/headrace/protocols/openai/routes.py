"""The routes under /v1, and the form of their errors."""

from functools import partial

from starlette.routing import Route

from headrace.protocols.failures import Failure
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.openai.chat import create_chat_completion
from headrace.protocols.openai.completions import create_completion
from headrace.protocols.served_model import ServedModel

_ERROR_TYPES = {404: "NotFoundError", 500: "InternalServerError", 503: "ServiceUnavailableError"}


def routes(model: ServedModel) -> list[Route]:
    handlers = (
        ("POST", "/v1/chat/completions", create_chat_completion),
        ("POST", "/v1/completions", create_completion),
        ("GET", "/v1/models", list_models),
    )
    return [
        Route(path, Endpoint(partial(handler, model), error_body), methods=[method])
        for method, path, handler in handlers
    ]


def error_body(failure: Failure) -> object:
    kind = _ERROR_TYPES.get(failure.status, "BadRequestError")
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.status}}


async def list_models(model: ServedModel, exchange: Exchange) -> None:
    card = {
        "object": "model",
        "created": model.created,
        "owned_by": "headrace",
        "root": model.llm.config.model,
        "parent": None,
        "max_model_len": model.llm.info.max_model_len,
        "permission": [],
    }
    await exchange.reply({"object": "list", "data": [{"id": name} | card for name in model.names]})
