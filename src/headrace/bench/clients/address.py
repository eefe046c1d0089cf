"""A server's address and key, as people type them."""

import os
import re
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from headrace.bench.job import BenchError

_OPENAI = "https://api.openai.com"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def base_url(text: str) -> str:
    """With a scheme, and without the `/v1` that OpenAI's clients want or the `/metrics` that Prometheus does."""
    url = text if "://" in text else f"http://{text}"
    url = url.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
    if re.search(r"^[^/]*//[^/]*@|[?#\\]", url):  # a secret in it would end up in tables and reports
        raise BenchError("an address cannot hold a user or password, nor a query: give the key with --api-key")
    if origin(url) is None:
        raise BenchError(f"{text!r} is not an address such as http://127.0.0.1:8000")
    return url


def origin(url: str) -> tuple[str, str, int] | None:
    """The scheme, host and port, which together say who gets a request. None if it is no HTTP address."""
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or port == 0:
        return None
    return parts.scheme, parts.hostname, port or _DEFAULT_PORTS[parts.scheme]


def request_headers(url: str, key: str | None, others: Iterable[Sequence[str]] = ()) -> dict[str, str]:
    """For the server at `url`. `others` are names with their values."""
    key = (key or _key_from_environment(url)).strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    headers |= {name.strip().lower(): value.strip() for name, value in others}
    for name, value in headers.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and value.isascii() and value.isprintable()):
            raise BenchError(f"the header {name!r} has a character that cannot be sent: check --header and --api-key")
    return headers


def _key_from_environment(url: str) -> str:
    """OPENAI_API_KEY goes only where OpenAI's own clients would send it."""
    owners = {origin(_OPENAI), origin(os.environ.get("OPENAI_BASE_URL", ""))} - {None}
    return os.environ.get("OPENAI_API_KEY", "") if origin(url) in owners else ""
