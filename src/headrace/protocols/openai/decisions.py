"""POST /v1/decisions"""

from typing import Any, ClassVar

from headrace.classify.chooser import Chooser, Classification, Job
from headrace.classify.question_types import AnyQuestion, Choice, Score
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_QUESTIONS
from headrace.protocols.body import ModelRequest, hold_to_generate, read_request
from headrace.protocols.http import Exchange
from headrace.protocols.openai.answer import Json
from headrace.protocols.parsing import Unsupported
from headrace.registry import Model, Registry
from headrace.text.conversation import normalize_messages


class DecisionRequest(ModelRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"stream": (False,)}

    input: str | list[dict[str, Any]]
    questions: list[AnyQuestion]
    cache_salt: str | None = None


async def create_decision(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, DecisionRequest)
    model = await hold_to_generate(registry, exchange, request)
    if not 1 <= len(request.questions) <= MAX_QUESTIONS:
        raise InvalidRequestError(f"questions must have 1 to {MAX_QUESTIONS} entries", "questions")
    given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    messages = normalize_messages(given, "input")
    jobs = [Job(asked.checked(f"questions[{index}]"), messages) for index, asked in enumerate(request.questions)]
    results = await model.view(_chooser).classify_all(
        jobs, cache_salt=request.cache_salt, priority=request.priority, refusable=True
    )
    answers = [
        {"name": asked.name} | _answer(asked, result) for asked, result in zip(request.questions, results, strict=True)
    ]
    await exchange.reply({"model": model.names[0], "answers": answers, "usage": _usage(results)})


def _chooser(model: Model) -> Chooser:
    return Chooser(model.llm)


def _answer(asked: AnyQuestion, result: Classification) -> Json:
    if isinstance(asked, Choice):
        values = dict(zip(result.probabilities, (option.value for option in asked.choices), strict=True))
        return {
            "type": "choice",
            "choice": values[result.label],
            "probabilities": [{"value": values[label], "probability": p} for label, p in result.probabilities.items()],
            "confidence": result.confidence,
        }
    if isinstance(asked, Score):
        levels = list(enumerate(result.probabilities.items()))
        return {
            "type": "score",
            "score": sum(value * p for value, (_, p) in levels),
            "probabilities": [{"value": value, "label": label, "probability": p} for value, (label, p) in levels],
            "confidence": result.confidence,
        }
    return {"type": "predicate", "probability": result.probabilities["Yes"]}


def _usage(results: list[Classification]) -> Json:
    prompt = sum(result.num_prompt_tokens for result in results)
    cached = sum(result.num_cached_tokens for result in results)
    forks = sum(result.num_output_tokens for result in results)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
        "output_tokens": forks,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + forks,
    }
