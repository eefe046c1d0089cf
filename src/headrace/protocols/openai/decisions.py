"""POST /v1/decisions"""

import json
from typing import Any, ClassVar

import msgspec

from headrace.checks import check_text
from headrace.classify.classifier import Classification, Classifier, Question
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_QUESTIONS
from headrace.protocols.http import Exchange
from headrace.protocols.openai.answer import Json
from headrace.protocols.openai.body import ModelRequest, read_request
from headrace.protocols.parsing import Unsupported
from headrace.registry import Model, Registry
from headrace.text.conversation import content_text, normalize_messages


class BaseQuestion(msgspec.Struct, tag_field="type", tag=str.lower, kw_only=True):
    instructions: str | list[Any]
    name: str | None = None


class Predicate(BaseQuestion):
    def labels(self) -> list[tuple[str, str | None]]:
        return [("Yes", None), ("No", None)]

    def answer(self, result: Classification) -> Json:
        return {"type": "predicate", "probability": result.probabilities["Yes"]}


class Option(msgspec.Struct):
    value: str | bool
    description: str | None = None


class Choice(BaseQuestion, kw_only=True):
    choices: list[Option]

    def labels(self) -> list[tuple[str, str | None]]:
        """Beside the boolean true, the string "true" goes in quotes."""
        booleans = {json.dumps(option.value) for option in self.choices if isinstance(option.value, bool)}
        values = (option.value for option in self.choices)
        texts = (json.dumps(value) if isinstance(value, bool) or value in booleans else value for value in values)
        return list(zip(texts, (option.description for option in self.choices), strict=True))

    def answer(self, result: Classification) -> Json:
        values = dict(zip(result.probabilities, (option.value for option in self.choices), strict=True))
        return {
            "type": "choice",
            "choice": values[result.label],
            "probabilities": [{"value": values[label], "probability": p} for label, p in result.probabilities.items()],
            "confidence": result.confidence,
        }


class Level(msgspec.Struct):
    label: str
    description: str | None = None


class Score(BaseQuestion, kw_only=True):
    levels: list[Level]

    def labels(self) -> list[tuple[str, str | None]]:
        return [(level.label, level.description) for level in self.levels]

    def answer(self, result: Classification) -> Json:
        levels = list(enumerate(result.probabilities.items()))
        return {
            "type": "score",
            "score": sum(value * p for value, (_, p) in levels),
            "probabilities": [{"value": value, "label": label, "probability": p} for value, (label, p) in levels],
            "confidence": result.confidence,
        }


class DecisionRequest(ModelRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"stream": (False,)}

    input: str | list[dict[str, Any]]
    questions: list[Predicate | Choice | Score]
    cache_salt: str | None = None


def _classifier(model: Model) -> Classifier:
    return Classifier(model.llm)


async def create_decision(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, DecisionRequest)
    model = exchange.hold(await registry.lease_to_generate(request.model, priority=request.priority))
    if not 1 <= len(request.questions) <= MAX_QUESTIONS:
        raise InvalidRequestError(f"questions must have 1 to {MAX_QUESTIONS} entries", "questions")
    given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    messages = normalize_messages(given, "input")
    jobs = []
    for index, asked in enumerate(request.questions):
        field = f"questions[{index}]"
        check_text(f"{field}.name", asked.name or "")
        instructions = content_text(asked.instructions, f"{field}.instructions")
        labels_field = f"{field}.{'levels' if isinstance(asked, Score) else 'choices'}"
        jobs.append((Question.checked(instructions, asked.labels(), labels_field), messages))
    results = await model.view(_classifier).classify_all(
        jobs, cache_salt=request.cache_salt, priority=request.priority, refusable=True
    )
    answers = [
        {"name": asked.name} | asked.answer(result) for asked, result in zip(request.questions, results, strict=True)
    ]
    await exchange.reply({"model": model.names[0], "answers": answers, "usage": _usage(results)})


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
