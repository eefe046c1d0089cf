"""Ollama's options as sampling settings. They come with a request, or from a Modelfile's PARAMETER lines.

The options that are not read here size or place Ollama's runner, or Ollama itself no longer reads them.
"""

import math
from collections.abc import Mapping
from typing import Any

from headrace.checks import INT32_MAX, check_number, wrong_value
from headrace.errors import InvalidRequestError
from headrace.limits import LOWEST_TOP_P

DEFAULT_PENALTY_WINDOW = 64

_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}  # each with its "off"


def sampling_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `SamplingParams` that these options set. What Ollama clamps is clamped."""
    if options.get("typical_p") is not None and _number(options, "typical_p") < 1:
        raise InvalidRequestError("typical_p is not supported", "typical_p")
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        match name:
            case "temperature":
                fields[name] = max(0.0, _number(options, name))
            case "top_k":
                fields[name] = min(max(0, integer_option(options, name)), INT32_MAX)
            case "top_p":
                fields[name] = min(max(LOWEST_TOP_P, _number(options, name)), 1.0)
            case "min_p":
                fields[name] = min(max(0.0, _number(options, name)), 1.0)
            case "presence_penalty" | "frequency_penalty":
                fields[name] = _number(options, name)
            case "repeat_penalty":
                fields["repetition_penalty"] = _repeat_penalty(_number(options, name))
            case "seed":
                fields[name] = integer_option(options, name)
            case "num_predict":
                limit = integer_option(options, name)
                fields["max_tokens"] = min(limit, INT32_MAX) if limit > 0 else None
            case "stop":
                if not isinstance(value, list):
                    raise wrong_value(name, "a list of strings", value)
                fields[name] = [stop for stop in value if stop != ""]
    return fields | _penalty_window(options, fields)


def integer_option(options: Mapping[str, Any], name: str) -> int:
    """Go reads every number as a float, and drops its fraction."""
    return int(_number(options, name))


def _number(options: Mapping[str, Any], name: str) -> float:
    value: float = options[name]
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    raise wrong_value(name, "a number", value)


def _repeat_penalty(penalty: float) -> float:
    if penalty <= 0:
        return 1.0
    check_number("repeat_penalty", penalty, 0.001, 1000)
    return penalty


def _penalty_window(options: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("repeat_last_n") is None:
        return {"penalty_window": DEFAULT_PENALTY_WINDOW} if fields.keys() & _PENALTIES else {}
    window = integer_option(options, "repeat_last_n")
    if window == 0:
        return dict(_PENALTIES)
    return {"penalty_window": INT32_MAX if window < 0 else min(window, INT32_MAX)}  # -1 is the whole context
