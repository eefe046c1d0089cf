"""A request's sampling keys, read as leniently as Triton's vLLM back end reads them."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.protocols.lax import respell
from headrace.protocols.parsing import Unsupported, convert_fields, parse_object
from headrace.sampling import SamplingParams, StructuredOutputsParams

_HONOURED = set(SamplingParams.__struct_fields__) - {"output_kind", "token_rules"}
_WITHOUT_EFFECT = {
    "flat_logprobs",
    "output_kind",
    "output_text_buffer_length",
    "skip_clone",
    "skip_reading_prefix_cache",
    "spaces_between_special_tokens",
    "stream_interval",
    "watermarking",
}
_UNSUPPORTED: Unsupported = {
    "best_of": (1,),
    "early_stopping": (False,),
    "extra_args": ({},),
    "length_penalty": (1.0,),
    "logits_processors": ([],),
    "prompt_logprob_start": (),
    "prompt_logprob_token_ids": (),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_CONSTRAINT_KEYS = {*StructuredOutputsParams.__struct_fields__, "backend", "disable_fallback"}

# That back end passes these through Python's `int` and `bool`.
_INTEGERS = ("n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs")
_BOOLEANS = ("ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output")


def read_sampling_params(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    fields = {key: value for key, value in given.items() if key not in _WITHOUT_EFFECT}
    if "guided_decoding" in fields:  # its name in older releases
        if "structured_outputs" in fields:
            raise InvalidRequestError("give only one of guided_decoding and structured_outputs", "guided_decoding")
        fields["structured_outputs"] = fields.pop("guided_decoding")
    if unknown := fields.keys() - _HONOURED - _UNSUPPORTED.keys():
        raise InvalidRequestError(f"{min(unknown)[:100]!r} is not a sampling parameter")
    if "structured_outputs" in fields:
        fields["structured_outputs"] = _constraint(fields["structured_outputs"])
    for name in fields.keys() & _INTEGERS:
        fields[name] = as_integer(fields[name])
    for name in fields.keys() & _BOOLEANS:
        fields[name] = bool(respell(fields[name], bool))  # but "false" is false, as whoever wrote it meant
    if "best_of" in fields and as_integer(fields["best_of"]) == fields.get("n"):  # which keeps every choice
        del fields["best_of"]
    return convert_fields({**defaults, **fields}, SamplingParams, _UNSUPPORTED, strict=False)


def as_integer(value: Any) -> Any:
    """A value that cannot be one stays as it is, for the error that names its field."""
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return value


def _constraint(value: object) -> object:
    if isinstance(value, str):
        value = parse_object(value, "structured_outputs")
    if isinstance(value, dict) and (unknown := value.keys() - _CONSTRAINT_KEYS):
        raise InvalidRequestError(f"{min(unknown)[:100]!r} is not a key of structured_outputs", "structured_outputs")
    return value
