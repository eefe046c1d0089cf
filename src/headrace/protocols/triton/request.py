"""From a request's tensors and parameters, however they came, to what the engine needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.checks import check_text
from headrace.errors import InvalidRequestError
from headrace.protocols.parsing import Unsupported, convert_fields, parse_object
from headrace.protocols.triton.tensors import EXTRA_OUTPUTS, INPUTS, OUTPUTS, Tensors
from headrace.sampling import RequestOutputKind, SamplingParams

_SAMPLING_KEYS = set(SamplingParams.__struct_fields__) - {"output_kind"}
_TRITONS_KEYS = {"id", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end"}
_UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1, "1"),
    "length_penalty": (1, "1", "1.0"),
    "lora_name": ("",),
    "spaces_between_special_tokens": (True, "true", "True"),
    "use_beam_search": (False, "false", "False"),
}


@dataclass(slots=True)
class InferRequest:
    prompt: str
    params: SamplingParams
    echo: bool
    outputs: list[str]  # the tensors of each response


def read_request(inputs: Tensors, parameters: Mapping[str, Any], wanted: Collection[str] = ()) -> InferRequest:
    """A text element is a string or its bytes. With nothing `wanted`, every output that is switched on is sent."""
    for name in ("image", "embedding_request"):
        if inputs.get(name):
            raise InvalidRequestError(f"{name} is not supported", name)
    values = {name: _only_element(name, elements) for name, elements in inputs.items() if name != "image"}
    if "text_input" not in values:
        raise InvalidRequestError("text_input is missing", "text_input")
    if unknown := [name for name in wanted if name not in OUTPUTS]:
        raise InvalidRequestError(f"there is no output {unknown[0][:100]!r}")

    stream = values.get("stream", False)
    echo = not values.get("exclude_input_in_output", stream)
    if stream and echo:
        raise InvalidRequestError("exclude_input_in_output cannot be false when stream is true", "stream")
    if text := values.get("sampling_parameters"):
        params = _sampling_params(parse_object(text, "sampling_parameters"))
    else:
        params = _sampling_params({key: value for key, value in parameters.items() if not _is_tritons(key)})
    params.output_kind = RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY
    outputs = ["text_output", *(name for name in EXTRA_OUTPUTS if values.get(f"return_{name}"))]
    return InferRequest(values["text_input"], params, echo, [name for name in outputs if not wanted or name in wanted])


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


def _sampling_params(fields: dict[str, Any]) -> SamplingParams:
    """Numbers and booleans may come as strings, as real clients send them."""
    if unknown := sorted(fields.keys() - _SAMPLING_KEYS - _UNSUPPORTED.keys()):
        raise InvalidRequestError(f"{unknown[0][:100]!r} is not a sampling parameter")
    if isinstance(text := fields.get("structured_outputs"), str):
        fields["structured_outputs"] = parse_object(text, "structured_outputs")
    return convert_fields(fields, SamplingParams, _UNSUPPORTED, strict=False)
