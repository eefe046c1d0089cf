"""A server's address and key, as people type them."""

import os
import re
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from headrace.bench.job import BenchError


def base_url(text: str) -> str:
    """With a scheme, and without the `/v1` that OpenAI's clients want or the `/metrics` that Prometheus does."""
    url = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1").removesuffix("/metrics")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise BenchError(f"{text!r} is not an address such as http://127.0.0.1:8000")
    if parts.username:  # it would end up in tables and reports
        raise BenchError("an address cannot hold a user or password: give the key with --api-key")
    return url


def request_headers(key: str | None, others: Iterable[Sequence[str]] = ()) -> dict[str, str]:
    """`others` are names with their values. The key defaults to the one that OpenAI's clients read."""
    key = (key or os.environ.get("OPENAI_API_KEY", "")).strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    headers |= {name.strip().lower(): value.strip() for name, value in others}
    for name, value in headers.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and value.isascii() and value.isprintable()):
            raise BenchError(f"the header {name!r} has a character that cannot be sent: check --header and --api-key")
    return headers
