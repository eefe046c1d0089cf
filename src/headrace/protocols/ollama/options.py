"""A request's `options`, as sampling settings."""

from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.limits import LOWEST_TOP_P
from headrace.protocols.parsing import Unsupported, convert_fields

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "max_tokens": None}
_UNSUPPORTED: Unsupported = {"typical_p": (1,)}


class Options(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The others size or place Ollama's runner, which the server's flags do here."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    stop: list[str] | None = None
    num_predict: int | None = None


def sampling_fields(
    requested: Mapping[str, Any], stored: Mapping[str, Any], model_defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The request's options come first, then the Modelfile's, then the checkpoint's settings, then Ollama's."""
    given = {name: _whole(value) for name, value in {**stored, **_present(requested)}.items()}
    fields: dict[str, Any] = msgspec.to_builtins(convert_fields(given, Options, _UNSUPPORTED))
    if "repeat_penalty" in fields:
        fields["repetition_penalty"] = fields.pop("repeat_penalty") or 1.0
    if fields.pop("repeat_last_n", None) == 0:  # a window of nothing
        fields |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    if "num_predict" in fields:
        fields["max_tokens"] = max(fields.pop("num_predict"), 0) or None
    if "stop" in fields:
        fields["stop"] = list(filter(None, fields["stop"]))
    if fields.get("top_p") == 0:
        fields["top_p"] = LOWEST_TOP_P
    return {**_DEFAULTS, **model_defaults, **fields}


def _present(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and name.isascii()}


def _whole(value: object) -> object:
    """Clients with one type of number send 40.0 for 40."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
