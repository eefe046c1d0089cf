"""From a request's tensors and parameters, however they came, to what the engine needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.checks import INT32_MAX, check_integer, check_text
from headrace.errors import InvalidRequestError
from headrace.protocols.parsing import parse_object
from headrace.protocols.triton.embedding import EmbeddingRequest
from headrace.protocols.triton.parameters import as_integer, read_sampling_params
from headrace.protocols.triton.tensors import EXTRA_OUTPUTS, INPUTS, OUTPUTS, Tensors
from headrace.sampling import RequestOutputKind, SamplingParams

_TRITONS_KEYS = {"id", "timeout", "sequence_id", "sequence_start", "sequence_end"}
_REQUESTS_KEYS = {"cache_salt", "priority", "lora_name"}  # they count as parameters and in `sampling_parameters`


@dataclass(slots=True)
class InferRequest:
    prompt: str
    params: SamplingParams
    echo: bool
    outputs: list[str]  # the tensors of each response
    cache_salt: str | None
    priority: int
    embedding: EmbeddingRequest | None = None  # if so, nothing is generated
    lora_name: str = ""


def read_request(
    inputs: Tensors, parameters: Mapping[str, Any], defaults: Mapping[str, Any], wanted: Collection[str] = ()
) -> InferRequest:
    """A text element is a string or its bytes. With nothing `wanted`, every output that is switched on is sent."""
    if inputs.get("image"):
        raise InvalidRequestError("image is not supported", "image")
    values = {name: _only_element(name, elements) for name, elements in inputs.items() if name != "image"}
    embedding = EmbeddingRequest.read(values["embedding_request"]) if values.get("embedding_request") else None
    if embedding:
        values["text_input"] = ""
    if "text_input" not in values:
        raise InvalidRequestError("text_input is missing", "text_input")
    stream = values.get("stream", False)
    echo = not values.get("exclude_input_in_output", stream)
    if stream and echo:
        raise InvalidRequestError("exclude_input_in_output cannot be false when stream is true", "stream")

    fields = _fields(values.get("sampling_parameters"), parameters)
    cache_salt = fields.pop("cache_salt", None)
    priority = _priority(fields.pop("priority", 0))
    lora_name = fields.pop("lora_name", None)
    if lora_name is not None:
        check_text("lora_name", lora_name)
    params = read_sampling_params(fields, defaults)
    params.output_kind = RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY
    outputs = _outputs(values, wanted)
    return InferRequest(values["text_input"], params, echo, outputs, cache_salt, priority, embedding, lora_name or "")


def _fields(sampling_parameters: str | None, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The tensor hides the sampling keys among the parameters."""
    if sampling_parameters:
        of_request = {key: value for key, value in parameters.items() if key in _REQUESTS_KEYS}
        return of_request | parse_object(sampling_parameters, "sampling_parameters")
    return {key: value for key, value in parameters.items() if not _is_tritons(key)}


def _priority(value: object) -> int:
    priority = as_integer(value)
    check_integer("priority", priority, -INT32_MAX - 1, 2**64 - 1)  # Triton's has 64 bits
    return min(int(priority), INT32_MAX)


def _outputs(values: Mapping[str, Any], wanted: Collection[str]) -> list[str]:
    for name in wanted:
        if name not in OUTPUTS:
            raise InvalidRequestError(f"there is no output {name[:100]!r}")
    switched_on = ["text_output", *(name for name in EXTRA_OUTPUTS if values.get(f"return_{name}"))]
    return [name for name in switched_on if not wanted or name in wanted]


def _only_element(name: str, elements: list[Any]) -> Any:
    if name not in INPUTS:
        raise InvalidRequestError(f"there is no input {name[:100]!r}")
    if len(elements) != 1:
        raise InvalidRequestError(f"{name} must hold one element, not {len(elements)}", name)
    (element,) = elements
    if INPUTS[name].datatype == "BOOL":
        if not isinstance(element, bool):
            raise InvalidRequestError(f"{name} must be true or false", name)
        return element
    try:
        text = element.decode() if isinstance(element, bytes) else element
    except UnicodeError:
        raise InvalidRequestError(f"{name} is not UTF-8 text", name) from None
    check_text(name, text)
    return text


def _is_tritons(key: str) -> bool:
    return key in _TRITONS_KEYS or key.startswith("triton_")
