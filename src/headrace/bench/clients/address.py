"""A server's address and key, as people type them."""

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


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}
