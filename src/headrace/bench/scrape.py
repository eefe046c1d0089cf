"""Reads a server's account of itself: `/metrics` under vLLM's names, and headrace's `/diagnostics`."""

import asyncio
from collections.abc import Mapping

import aiohttp

from headrace.bench.clients.session import NO_KEY_SENT, open_session
from headrace.bench.job import BenchError
from headrace.metrics.snapshot import Snapshot
from headrace.printable import printable

_TIMEOUT = aiohttp.ClientTimeout(total=10)


class OperatorKeyError(BenchError):
    """The server shows its metrics to another key than the one that was sent."""


async def scrape(url: str, headers: Mapping[str, str], insecure: bool = False) -> Snapshot:
    """Raises BenchError unless the server has metrics under vLLM's names."""
    try:
        async with open_session(headers, connector=aiohttp.TCPConnector(ssl=not insecure), timeout=_TIMEOUT) as http:
            async with http.get(f"{url}/metrics", raise_for_status=True) as reply:
                metrics = await reply.text()
            async with http.get(f"{url}/diagnostics") as reply:
                snapshot = Snapshot.parse(metrics, await reply.read())
    except aiohttp.ClientResponseError as error:
        if error.status in (401, 403):
            lack = "the key that was sent is not it" if "authorization" in headers else NO_KEY_SENT
            raise OperatorKeyError(
                f"{url}/metrics needs the operator's key, which is the server's first --api-key; {lack}"
            ) from None
        raise BenchError(f"{url}/metrics answers HTTP {error.status}") from None
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        cause = printable(str(error)) or "it did not answer in time"
        raise BenchError(f"cannot read {url}/metrics: {cause}") from None
    except ValueError:
        raise BenchError(f"{url}/metrics is not in Prometheus's format") from None
    # A server that has loaded no model yet has only names of our own.
    if not any(series.name.startswith(("vllm:", "headrace:")) for series in snapshot.values):
        raise BenchError(f"{url}/metrics has nothing under vLLM's names")
    return snapshot
