"""Rounds of traffic against `headrace serve`. After each, it must be idle, and its counts must agree with ours."""

import asyncio
import os
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

from tests.soak.clients import Clients
from tests.soak.deployment import TENANTS, Deployment
from tests.soak.ledger import Excuses
from tests.soak.patience import while_it_moves
from tests.soak.plan import MIB
from tests.soak.report import Report, Sample
from tests.soak.traffic import Manner, Traffic
from tests.soak.watch import Watch
from tests.support.servers.server import free_port, serve_command

_CLIENTS = (128, 32, 256)  # by round, in turn. Only a step with few streams has drafts
_QUIET_FLAGS = ["--no-speculation", "--no-enable-prefix-caching"]
_TOKENIZED_AT_ONCE = 100


def soak(folder, plan):
    """Raises AssertionError at the first wrong reply or count. The report checks what takes the whole run."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))
    deployment = Deployment(folder, plan.engines, plan.kv_bytes)
    traffic = Traffic(deployment, plan.questions, plan.seed)
    report = Report(plan, deployment.models)

    def run_quietly():
        with _serving(deployment, report, *_QUIET_FLAGS) as server:
            asyncio.run(_ask_quietly(server, traffic, report.ledger))

    with ThreadPoolExecutor(1) as beside:
        quiet_run = beside.submit(run_quietly)  # while the other server starts
        with _serving(deployment, report, "--max-num-queued-reqs", plan.streams * 5 // 4) as server:
            quiet_run.result()
            asyncio.run(_Run(server, traffic, report).all_rounds())
    return report


@contextmanager
def _serving(deployment, report, *flags):
    grpc_port = free_port()
    environment = os.environ | {"XDG_CACHE_HOME": str(deployment.folder)}  # for the classifier's head
    command = serve_command("--config", deployment.flags_file, *flags, "--grpc-port", grpc_port, env=environment)
    with command as server, ThreadPoolExecutor(1) as reader:
        server.grpc_port = grpc_port
        log = reader.submit(server.process.stderr.read)
        try:
            yield server
        except BaseException:
            server.process.terminate()
            print(*(line for line in log.result().splitlines() if "requests/s" not in line), sep="\n")
            raise
        server.process.terminate()
        report.log += log.result()


async def _ask_quietly(server, traffic, ledger):
    """One request at a time."""
    async with Clients(server.port, server.grpc_port) as clients:

        async def ask_all():
            for request in traffic.quiet():
                async with _exchange(clients, request) as reply:
                    ledger.learn(request, reply)

        await while_it_moves(ask_all(), lambda: len(ledger.answers), lambda: "the quiet run hangs")


@asynccontextmanager
async def _exchange(clients, request):
    """Whatever goes wrong, in the block too, is told with the request and its reply."""
    reply = None
    try:
        reply = await clients.send(request)
        yield reply
    except Exception as error:
        raise AssertionError(f"{error!r}\n{request}\n{reply!r:.4000}") from error


class _Run:
    def __init__(self, server, traffic, report):
        self._server = server
        self._traffic = traffic
        self._report = report
        self._plan = report.plan
        self._ledger = report.ledger
        self._open = {}  # the requests that have not ended, by identity

    async def all_rounds(self):
        plan = self._plan
        async with Clients(self._server.port, self._server.grpc_port) as self._clients:
            self._watch = Watch(self._server, plan.engines)
            self._metrics = await self._watch.metrics_when_idle()
            began = time.monotonic()
            mishaps = plan.mishaps()
            for number in range(plan.rounds):
                if number == plan.rounds // 4:  # no model is loaded anew from here on
                    await self._fill_caches_of_texts()
                await self._mixed_round(number, mishaps.get(number))
            await self._crowd()  # last, or a leak could hide in the memory that it leaves free
            self._report.seconds = time.monotonic() - began
        sizes = {engine: self._metrics["kv_tokens", engine] for engine in plan.engines}
        self._report.kv_tokens = {engine: size for engine, size in sizes.items() if size}

    async def _crowd(self):
        """More streams at once than the queue holds."""
        requests = self._traffic.crowd(2 * self._plan.streams)
        self._ledger.excuses = Excuses(is_crowded=True)
        work = asyncio.create_task(self._all_end(map(self._send, requests)))
        while not work.done():
            self._report.most_open = max(self._report.most_open, await self._watch.load())
            await asyncio.wait([work], timeout=0.02)
        await work
        await self._settle()

    async def _fill_caches_of_texts(self):
        """They are bounded, but the traffic would take its whole length to fill them, which would look like a leak."""
        for name, engine in self._plan.engines.items():
            separator = "<|im_start|>" if engine.job == "generate" else "[SEP]"  # each part is cached by itself
            for _ in range(self._plan.tokenized_prompts // _TOKENIZED_AT_ONCE):
                text = separator.join(self._traffic.prompt() for _ in range(_TOKENIZED_AT_ONCE))
                await self._watch.call("POST", "/tokenize", {"model": name, "prompt": text})

    async def _mixed_round(self, number, mishap):
        # In every other round no client is in doubt, so that the counts must agree exactly.
        without = [Manner.LEAVES_UNANSWERED] if number % 2 else []
        requests = self._traffic.mixed(self._plan.round_requests, without)
        waiting = iter(enumerate(requests))
        is_halfway = asyncio.Event()
        self._ledger.excuses = Excuses(killed=mishap.engine if mishap and mishap.kind == "kill" else None)

        async def client():
            for position, request in waiting:
                if position == len(requests) // 2:
                    is_halfway.set()
                await self._send(request)

        async def operator():
            await is_halfway.wait()
            if mishap:
                await self._bring_about(mishap)

        clients = min(_CLIENTS[number % len(_CLIENTS)], self._plan.streams // 2)
        await asyncio.gather(operator(), self._all_end(client() for _ in range(clients)))
        await self._settle()
        sample = Sample(self._ledger.outcomes.total(), self._watch.memory())
        self._report.samples.append(sample)
        sizes = ", ".join(f"{name} {size / MIB:.1f}" for name, size in sample.memory.items())
        print(f"{sample.requests:7,} requests. MiB: {sizes}", flush=True)

    async def _bring_about(self, mishap):
        if mishap.kind == "kill":
            await self._watch.kill(mishap.engine)
            return
        await self._watch.unload(mishap.engine)
        if self._plan.engines[mishap.engine].has_classifier:
            self._ledger.allow_own_request(mishap.engine)

    async def _all_end(self, clients):
        def complaint():
            return f"{len(self._open)} requests have no ending, such as {next(iter(self._open.values()))}"

        await while_it_moves(asyncio.gather(*clients), self._ledger.outcomes.total, complaint)

    async def _send(self, request):
        self._open[id(request)] = request
        async with _exchange(self._clients, request) as reply:
            last = self._ledger.enter(request, reply)
            if last and last.stored_as:
                await self._watch.call("DELETE", f"/v1/responses/{last.stored_as}", tenant=request.tenant)
        del self._open[id(request)]

    async def _settle(self):
        before = self._metrics
        self._metrics = await self._watch.metrics_when_idle()
        # A counter that has fallen belongs to a new engine, and began at 0.
        rises = Counter({key: now - before[key] if now >= before[key] else now for key, now in self._metrics.items()})
        self._report.totals += rises
        counted = Counter({engine: rises["request_success_total", engine] for engine in self._plan.engines})
        counted.update({tenant: rises["tenant_requests_total", tenant] for tenant in TENANTS})
        self._ledger.settle(counted)
        failed = {engine for engine in self._plan.engines if rises["error", engine]}
        assert failed <= {self._ledger.excuses.killed}, f"the server counted errors in {failed}"
