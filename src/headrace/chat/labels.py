"""A classifier in a chat. It reads the user's last message, and its reply is the label."""

import json
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.inputs.truncation import Truncation
from headrace.learning.prediction import Prediction
from headrace.learning.recipe import Recipe
from headrace.outputs import CompletionOutput, RequestMetrics, RequestOutput
from headrace.pooling import PoolingParams
from headrace.receipt import arrival_time
from headrace.sampling import SamplingParams, StructuredOutputsParams
from headrace.text.bounded_json import load_json
from headrace.text.messages import joined, normalize_messages

if TYPE_CHECKING:
    from headrace.learning.labeller import Labeller

_FIELD = "structured_outputs"
_FORMS = "a classifier answers with a label, one of some choices, or an object with a label and perhaps a `confidence`"


@dataclass(slots=True, frozen=True, kw_only=True)
class LabelledPrompt(Prompt):
    """Its answer is known already."""

    prediction: Prediction
    recipe: Recipe


def message_to_label(messages: object, field: str = "messages") -> str:
    """The examples have taken the place of instructions and of earlier turns."""
    of_user = [message for message in normalize_messages(messages, field) if message["role"] == "user"]
    if not of_user:
        raise InvalidRequestError(f"{field} must have a user's message to classify", field)
    return joined(of_user[-1]["content"])


async def labelled_prompt(
    labeller: "Labeller", messages: object, tool_choice: object, cache_salt: str | None, truncation: Truncation | None
) -> LabelledPrompt:
    if tool_choice not in (None, "auto", "none"):
        raise InvalidRequestError("a classifier calls no tools", "tool_choice")
    text = message_to_label(messages)
    params = PoolingParams(
        truncate_prompt_tokens=truncation.keep if truncation else None,
        truncation_side="left" if truncation and truncation.side == "left" else "right",
        cache_salt=cache_salt,
    )
    labelled = await labeller.answer([text], params)
    return LabelledPrompt(
        labelled.token_ids, text, cache_salt, prediction=labelled.predictions[0], recipe=labeller.recipe
    )


class LabelBox:
    """Stands in for the mailbox of a request that has finished. A declined message gets no text."""

    unenforced: tuple[str, ...] = ()

    def __init__(self, prompt: LabelledPrompt, params: SamplingParams) -> None:
        if params.logprobs is not None or params.prompt_logprobs is not None:
            raise InvalidRequestError("a classifier has no tokens to score: /classify gives probabilities", "logprobs")
        constraint = params.structured_outputs
        text = _constrained(prompt, constraint) if constraint else prompt.prediction.label or ""
        now = time.monotonic()
        arrived = arrival_time.get(now)
        self.metrics = RequestMetrics(arrived, arrived, now, now)
        choices = [CompletionOutput(index, text, [], finish_reason="stop") for index in range(params.n)]
        self._output = RequestOutput("", prompt.text, prompt.token_ids, None, choices, True, 0, self.metrics)

    async def admitted(self) -> None:
        pass

    async def get(self) -> RequestOutput:
        return self._output

    def __exit__(self, *_: object) -> None:
        pass


def _constrained(prompt: LabelledPrompt, constraint: StructuredOutputsParams) -> str:
    prediction = prompt.prediction
    if constraint.choice:
        return prompt.recipe.among(prediction, constraint.choice, _FIELD).label or ""
    if constraint.json_object:
        return json.dumps({"label": prediction.label, "confidence": prediction.confidence}, ensure_ascii=False)
    schema = load_json(constraint.json, _FIELD) if isinstance(constraint.json, str) else constraint.json
    match schema:
        case {"properties": dict(properties)} if len(properties.keys() - {"confidence"}) == 1:
            (name,) = properties.keys() - {"confidence"}
        case _:
            raise InvalidRequestError(_FORMS, _FIELD)
    match _resolved(properties[name], schema):
        case {"enum": list(choices)} if choices and all(isinstance(choice, str) for choice in choices):
            prediction = prompt.recipe.among(prediction, choices, _FIELD)
        case {"type": "string" | ["string", "null"]}:
            pass
        case _:
            raise InvalidRequestError(_FORMS, _FIELD)
    values = {name: prediction.label, "confidence": prediction.confidence}
    return json.dumps({key: values[key] for key in properties}, ensure_ascii=False)


def _resolved(part: Any, schema: Any) -> Any:
    """Pydantic puts an enum among the definitions."""
    match part, schema:
        case {"$ref": str(reference)}, {"$defs": dict(definitions)}:
            return definitions.get(reference.removeprefix("#/$defs/"))
    return part
