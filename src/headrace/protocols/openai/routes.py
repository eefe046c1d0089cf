"""OpenAI's routes and vLLM's, and the form of their errors."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.routing import Route

from headrace.protocols.failures import Failure, UnsupportedError
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.openai.adapters import LoadAdapterRequest, UnloadAdapterRequest, load_adapter, unload_adapter
from headrace.protocols.openai.chat import create_chat_completion
from headrace.protocols.openai.classify import ClassifyRequest, classify
from headrace.protocols.openai.completions import create_completion
from headrace.protocols.openai.decisions import DecisionRequest, create_decision
from headrace.protocols.openai.embeddings import EmbeddingRequest, create_embeddings
from headrace.protocols.openai.requests import ChatRequest, CompletionRequest
from headrace.protocols.openai.scores import RerankRequest, ScoreRequest, rerank, score
from headrace.protocols.openai.tokenize import DetokenizeRequest, TokenizeRequest, detokenize, tokenize, tokenizer_info
from headrace.registry import Model, Registry

Handler = Callable[[Registry, Exchange], Awaitable[None]]

_ERROR_TYPES = {
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    501: "NotImplementedError",
    503: "ServiceUnavailableError",
}
_ABSENT = {
    "the hidden states of single tokens are not returned: use /v1/embeddings": ["/pooling"],
    "use /score with a reranker, or /v1/decisions with a chat model": ["/generative_scoring"],
    "audio is not supported": ["/v1/audio/{task}"],
    "batches are not supported: requests that are sent together run together": ["/v1/chat/completions/batch"],
    "SageMaker's route is not supported: use /v1/chat/completions": ["/invocations"],
}


def routes(registry: Registry) -> list[Route]:
    def get(path: str, handler: Handler) -> Route:
        return Route(path, Endpoint(partial(handler, registry), error_body), methods=["GET"])

    def post(path: str, handler: Handler, request_type: type) -> Route:
        return Route(path, Endpoint(partial(handler, registry), error_body, request_type), methods=["POST"])

    def absent(path: str, reason: str) -> Route:
        endpoint = Endpoint(partial(refuse, reason, registry), error_body)
        return Route(path, endpoint, methods=["POST"], include_in_schema=False)

    return [
        post("/v1/chat/completions", create_chat_completion, ChatRequest),
        post("/v1/completions", create_completion, CompletionRequest),
        post("/v1/decisions", create_decision, DecisionRequest),
        post("/classify", classify, ClassifyRequest),
        post("/v1/embeddings", create_embeddings, EmbeddingRequest),
        *(post(path, rerank, RerankRequest) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        *(post(path, score, ScoreRequest) for path in ("/score", "/v1/score")),
        get("/v1/models", list_models),
        get("/v1/models/{name:path}", show_model),
        post("/v1/load_lora_adapter", load_adapter, LoadAdapterRequest),
        post("/v1/unload_lora_adapter", unload_adapter, UnloadAdapterRequest),
        get("/load", report_load),
        post("/tokenize", tokenize, TokenizeRequest),
        post("/detokenize", detokenize, DetokenizeRequest),
        get("/tokenizer_info", tokenizer_info),
        *(absent(path, reason) for reason, paths in _ABSENT.items() for path in paths),
    ]


def error_body(failure: Failure) -> object:
    kind = _ERROR_TYPES.get(failure.status, "BadRequestError")
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.status}}


async def refuse(reason: str, registry: Registry, exchange: Exchange) -> None:
    raise UnsupportedError(reason)


async def report_load(registry: Registry, exchange: Exchange) -> None:
    await exchange.reply({"server_load": registry.visible_load()})


async def list_models(registry: Registry, exchange: Exchange) -> None:
    await registry.refresh()
    await exchange.reply({"object": "list", "data": [_card(name, registry.find(name)) for name in registry.names]})


async def show_model(registry: Registry, exchange: Exchange) -> None:
    name = exchange.scope["path_params"]["name"]
    await registry.look_for(name)
    registry.versions(name)  # to `find`, an empty name would mean the first model
    await exchange.reply(_card(registry.spelling_of(name), registry.find(name)))


def _card(name: str, model: Model) -> object:
    slot = model.slot
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "headrace",
        "root": name if slot.on_demand or model.parent else slot.config.model,
        "parent": model.parent,
        "max_model_len": slot.metrics.info.max_model_len if slot.metrics else slot.config.max_model_len,
        "permission": [],
    }
