"""Reads a server's account of itself: `/metrics` under vLLM's names, and headrace's `/diagnostics`."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from headrace.bench.clients.session import NO_KEY_SENT, open_session
from headrace.bench.job import BenchError
from headrace.bench.printable import printable
from headrace.findings.evidence import Counters
from headrace.findings.prefixes import PrefixSample

_TIMEOUT = aiohttp.ClientTimeout(total=10)


class OperatorKeyError(BenchError):
    """The server shows its metrics to another key than the one that was sent."""


class _Diagnostics(msgspec.Struct):
    prefixes_sampled: int
    prefixes: list[PrefixSample]


@dataclass(frozen=True)
class Snapshot:
    """An empty one stands for the server's start."""

    values: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by name and the label that divides it
    settings: Mapping[str, str] = field(default_factory=dict)
    diagnostics: _Diagnostics | None = None

    def counters_since(self, earlier: "Snapshot") -> Counters | None:
        """None if no request has finished in between."""
        change = {key: value - earlier.values.get(key, 0) for key, value in self.values.items()}
        total = {name: value for (name, part), value in change.items() if not part}
        requests = total.get("vllm:e2e_request_latency_seconds_count", 0)
        if requests <= 0:
            return None
        blocks = self.settings.get("num_gpu_blocks", "")
        block_size = self.settings.get("block_size", "")
        return Counters(
            requests=requests,
            prompt_tokens=total.get("vllm:prompt_tokens_total", 0),
            generation_tokens=total.get("vllm:generation_tokens_total", 0),
            latency_seconds=total.get("vllm:e2e_request_latency_seconds_sum", 0),
            queue_seconds=total.get("vllm:request_queue_time_seconds_sum", 0),
            preemptions=total.get("vllm:num_preemptions_total", 0),
            cached_tokens=total.get("vllm:prefix_cache_hits_total"),
            step_seconds=_parts(change, "headrace:step_seconds_total"),
            shortage_seconds=_parts(change, "headrace:shortage_seconds_total"),
            prefix_caching={"True": True, "False": False}.get(self.settings.get("enable_prefix_caching", "")),
            kv_capacity_tokens=int(blocks) * int(block_size) if blocks.isdigit() and block_size.isdigit() else None,
            max_num_seqs=int(self.values.get(("headrace:max_num_seqs", ""), 0)) or None,
        )

    def prefixes_since(self, earlier: "Snapshot") -> list[PrefixSample]:
        if not self.diagnostics:
            return []
        new = self.diagnostics.prefixes_sampled - (earlier.diagnostics.prefixes_sampled if earlier.diagnostics else 0)
        return self.diagnostics.prefixes[-new:] if new > 0 else []


async def scrape(url: str, headers: Mapping[str, str], insecure: bool = False) -> Snapshot:
    """Raises BenchError unless the server has metrics under vLLM's names."""
    try:
        async with open_session(headers, connector=aiohttp.TCPConnector(ssl=not insecure), timeout=_TIMEOUT) as http:
            async with http.get(f"{url}/metrics", raise_for_status=True) as reply:
                values, settings = _parse(await reply.text())
            async with http.get(f"{url}/diagnostics") as reply:
                diagnostics = _decode(await reply.read())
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
    if not any(name.startswith("vllm:") for name, _ in values):
        raise BenchError(f"{url}/metrics has nothing under vLLM's names")
    return Snapshot(values, settings, diagnostics)


def _parse(page: str) -> tuple[dict[tuple[str, str], float], dict[str, str]]:
    """Sums over engines and models."""
    values: defaultdict[tuple[str, str], float] = defaultdict(float)
    settings = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            values[sample.name, sample.labels.get("part") or sample.labels.get("of", "")] += sample.value
            if sample.name == "vllm:cache_config_info":
                settings = sample.labels
    return dict(values), settings


def _decode(body: bytes) -> _Diagnostics | None:
    try:
        return msgspec.json.decode(body, type=_Diagnostics)
    except msgspec.DecodeError:  # another server's 404, or ours without its key
        return None


def _parts(values: Mapping[tuple[str, str], float], wanted: str) -> dict[str, float]:
    return {part: value for (name, part), value in values.items() if name == wanted}
