"""How long a model stays loaded, as Ollama writes it: seconds, or a duration of Go's such as 1h30m."""

import math
import re

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})(ns|us|µs|μs|ms|s|m|h)")
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_LONGEST_TEXT = 64
_FOR_EVER_SECONDS = 100 * 365 * 86400


def keep_alive_seconds(value: float | str) -> float:
    """A negative one is for ever. Raises ValueError."""
    seconds = _parse(value.strip()) if isinstance(value, str) else value
    return seconds if 0 <= seconds < _FOR_EVER_SECONDS else math.inf


def _parse(text: str) -> float:
    sign = -1 if text.startswith("-") else 1
    body = text[1:] if text.startswith(("-", "+")) else text
    if len(text) <= _LONGEST_TEXT:
        if re.fullmatch(_NUMBER, body):
            return sign * float(body)
        if re.fullmatch(f"(?:{_PART.pattern})+", body):
            return sign * sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(body))
    raise ValueError(f"{text[:_LONGEST_TEXT]!r} is neither a number of seconds nor a duration such as 10m or 1h30m")
