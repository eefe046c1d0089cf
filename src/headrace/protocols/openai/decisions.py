"""POST /v1/decisions"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from headrace.chat.labels import message_to_label
from headrace.classify.chooser import Chooser, Classification, Job
from headrace.classify.question import Question
from headrace.classify.question_types import AnyQuestion, Choice, Score
from headrace.errors import InvalidRequestError
from headrace.learning.prediction import Prediction
from headrace.learning.recipe import labeller_of
from headrace.limits import MAX_QUESTIONS
from headrace.pooling import PoolingParams
from headrace.protocols import Json
from headrace.protocols.body import ModelRequest, hold_to_generate, read_request
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import ADAPTER_FIELDS, Unsupported
from headrace.registry import Model, Registry
from headrace.text.messages import normalize_messages

if TYPE_CHECKING:
    from headrace.learning.labeller import Labeller

Result = Classification | Prediction


class DecisionRequest(ModelRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**ADAPTER_FIELDS, "stream": (False,)}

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
    questions = [asked.checked(f"questions[{index}]") for index, asked in enumerate(request.questions)]
    if labeller := labeller_of(registry, model, request.priority):
        results, usage = await _by_examples(labeller, request, questions, message_to_label(given, "input"))
    else:
        results, usage = await _by_model(model, request, [Job(question, messages) for question in questions])
    answers = [
        {"name": asked.name} | _answer(asked, result) for asked, result in zip(request.questions, results, strict=True)
    ]
    await exchange.reply({"model": model.names[0], "answers": answers, "usage": usage})


async def _by_examples(
    labeller: "Labeller", request: DecisionRequest, questions: list[Question], text: str
) -> tuple[Sequence[Result], Json]:
    labelled = await labeller.answer([text], PoolingParams(cache_salt=request.cache_salt))
    (prediction,) = labelled.predictions
    results = [
        labeller.recipe.among(prediction, question.labels, f"questions[{index}]")
        for index, question in enumerate(questions)
    ]
    return results, _usage(len(labelled.token_ids), cached=0, written=0, output=0)


async def _by_model(model: Model, request: DecisionRequest, jobs: list[Job]) -> tuple[Sequence[Result], Json]:
    chooser = Chooser(model.llm)
    results = await chooser.classify_all(jobs, cache_salt=request.cache_salt, priority=request.priority, refusable=True)
    prompt = sum(result.num_prompt_tokens for result in results)
    cached = sum(result.num_cached_tokens for result in results)
    forks = sum(result.num_output_tokens for result in results)
    return results, _usage(prompt, cached, written=prompt - cached, output=forks)


def _answer(asked: AnyQuestion, result: Result) -> Json:
    if result.label is None:
        return {"type": "refusal", "choice": None, "confidence": result.confidence}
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


def _usage(prompt: int, cached: int, written: int, output: int) -> Json:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": prompt + output,
    }
