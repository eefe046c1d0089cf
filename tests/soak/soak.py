"""Rounds of traffic against `headrace serve`. After each, it must be idle, and its counts must agree with ours."""

import asyncio
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.soak.clients import over_grpc, over_http
from tests.soak.ledger import REFUSED, Ledger
from tests.soak.routes import GRPC
from tests.soak.traffic import CONTEXT, Manner, Traffic
from tests.support.servers.server import PATIENCE_SECONDS, free_port, serve_command

_CLIENTS = 64
_CROWD_TOKENS = 200
_REQUEST_SECONDS = 300  # a request that takes longer has no ending
_HELD = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


class Plan(NamedTuple):
    rounds: int
    round_requests: int
    streams: int  # to be open at once, after the first round
    kv_bytes: int
    allowed_growth: int  # bytes for each process, over the second half of the rounds
    seed: int = 0


class Sample(NamedTuple):
    """Of the idle server."""

    requests: int
    computed_tokens: int
    front_bytes: int
    engine_bytes: int


@dataclass
class Report:
    ledger: Ledger = field(default_factory=Ledger)
    samples: list[Sample] = field(default_factory=list)
    metrics: Counter = field(default_factory=Counter)  # the last
    kv_tokens: int = 0
    most_open: int = 0  # running and waiting, as the server counted
    seconds: float = 0.0
    log: str = ""

    @property
    def halfway(self):
        return self.samples[(len(self.samples) - 1) // 2]


def write_model(folder):
    """It has no end token, so a request runs as long as it asks to."""
    from tests.support.models.tiny_models import write_tiny_model

    return write_tiny_model(folder, max_position_embeddings=CONTEXT)


def soak(model, plan):
    """Raises AssertionError at the first wrong reply or count. What takes the whole run to see is left to `check`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))
    grpc_port = free_port()
    flags = ["--served-model-name", "test", "--grpc-port", grpc_port, "--kv-cache-memory-bytes", plan.kv_bytes]
    flags += ["--threads", 1, "--max-num-queued-reqs", plan.streams * 5 // 4]
    with serve_command(model, *flags) as server, ThreadPoolExecutor(1) as reader:
        log = reader.submit(server.process.stderr.read)
        try:
            report = asyncio.run(_Run(server, plan).all_rounds(f"127.0.0.1:{grpc_port}"))
        finally:
            server.process.terminate()
            print(log.result(), end="")
    report.log = log.result()
    return report


def check(report, plan):
    halfway, last = report.halfway, report.samples[-1]
    assert report.most_open >= plan.streams
    assert set(report.ledger.outcomes) == {REFUSED, *(manner.value for manner in Manner)}
    assert report.ledger.compared and report.metrics["abort"] and not report.metrics["error"]
    assert halfway.computed_tokens > 2 * report.kv_tokens, "the KV pool was not yet full"
    assert last.front_bytes - halfway.front_bytes <= plan.allowed_growth
    assert last.engine_bytes - halfway.engine_bytes <= plan.allowed_growth
    assert "Traceback" not in report.log


class _Run:
    def __init__(self, server, plan):
        self._server, self._plan, self._report = server, plan, Report()
        self._front = psutil.Process(server.process.pid)
        (self._engine,) = self._front.children()  # were it to restart, asking about this one would fail

    async def all_rounds(self, grpc_address):
        plan, traffic, began = self._plan, Traffic(self._plan.seed), time.monotonic()
        await self._scrape()  # answered once gRPC is up too
        options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]  # the second keeps the window small
        async with grpc.aio.insecure_channel(grpc_address, options) as self._channel:
            await self._channel.channel_ready()
            self._idle_files = self._front.num_fds()
            for number in range(plan.rounds):
                # In every other round no client is in doubt, so that the counts must agree exactly.
                without = [Manner.LEAVES_UNANSWERED] * (number % 2)
                await self._round(traffic.mixed(plan.round_requests, without), _CLIENTS)
                if number == 0:  # more than the queue holds
                    await self._round(traffic.crowd(2 * plan.streams, _CROWD_TOKENS), 2 * plan.streams)
                self._sample()
        self._report.seconds = time.monotonic() - began
        return self._report

    async def _round(self, requests, clients):
        report, ledger, waiting = self._report, self._report.ledger, iter(requests)
        ended, admitted, in_doubt = report.metrics["ended"], ledger.admitted, ledger.in_doubt

        async def client():
            for request in waiting:
                await self._send(request)

        work = asyncio.gather(*(client() for _ in range(clients)))
        while not work.done():
            await self._scrape()
            await asyncio.wait([work], timeout=0.1)
        await work
        await self._until_idle()
        unexplained = report.metrics["ended"] - ended - (ledger.admitted - admitted)
        assert 0 <= unexplained <= ledger.in_doubt - in_doubt, f"the server counted {unexplained:+} endings"

    async def _send(self, request):
        is_grpc, reply = request.route.path == GRPC, None
        exchange = over_grpc(self._channel, request) if is_grpc else over_http(self._server.port, request)
        try:
            reply = await asyncio.wait_for(exchange, _REQUEST_SECONDS)
            self._report.ledger.enter(request, reply)
        except Exception as error:
            raise AssertionError(f"{error!r}\n{request!r:.2000}\n{reply!r:.2000}") from error

    async def _until_idle(self):
        """Twice in a row with the same count, since a request whose client has left may still be on its way in."""
        deadline, before = time.monotonic() + PATIENCE_SECONDS, None
        while True:
            await asyncio.sleep(0.1)
            files = self._front.num_fds() - self._idle_files
            metrics = await self._scrape()
            held = {name: metrics[name] for name in _HELD} | {"open files": max(files, 0)}
            if not any(held.values()) and metrics["ended"] == before:
                return
            before = metrics["ended"]
            assert time.monotonic() < deadline, f"with no client left, the server holds {held}"

    async def _scrape(self):
        status, page = await asyncio.to_thread(self._server.request, "GET", "/metrics")
        assert status == 200
        lines = [line for line in page.decode().splitlines() if "_bucket{" not in line and not line.startswith("#")]
        report, metrics = self._report, Counter()
        for family in text_string_to_metric_families("\n".join(lines)):
            for name, labels, value, *_ in family.samples:
                metrics[name] += value
                if name == "vllm:request_success_total":
                    metrics.update({"ended": value, labels["finished_reason"]: value})
                elif name == "vllm:cache_config_info":
                    report.kv_tokens = int(labels["num_gpu_blocks"]) * int(labels["block_size"])
        report.metrics = metrics
        report.most_open = max(report.most_open, int(metrics[_HELD[0]] + metrics[_HELD[1]]))
        return metrics

    def _sample(self):
        report, metrics = self._report, self._report.metrics
        uncached = metrics["vllm:prompt_tokens_total"] - metrics["vllm:prompt_tokens_cached_total"]
        computed = int(uncached + metrics["vllm:generation_tokens_total"])
        memory = (process.memory_info().rss for process in (self._front, self._engine))
        report.samples.append(Sample(report.ledger.outcomes.total(), computed, *memory))
