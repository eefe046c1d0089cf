"""The server as its operator sees it: its metrics and its processes."""

import asyncio
import json
import re
from collections import Counter
from itertools import product

import psutil

from tests.soak.deployment import OPERATOR
from tests.soak.patience import until
from tests.support.servers.server import has_ended

FRONT = "front"

_CALL_SECONDS = 600

_SERIES = re.compile(r"^(?:vllm|headrace):(\w+(?<!_bucket))\{(.*)\} (\S+)$", re.MULTILINE)
_OWNER = re.compile(r'(?:model_name|tenant)="([^"]*)"')
_REASON = re.compile(r'finished_reason="(\w+)"')
_HELD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


class Watch:
    """Start it while the server is idle."""

    def __init__(self, server, engines):
        self._server = server
        self._front = psutil.Process(server.process.pid)
        oldest_first = sorted(self._front.children(), key=psutil.Process.create_time)
        self._engines = dict(zip(engines, oldest_first, strict=True))
        self._idle_files = self._front.num_fds()

    async def call(self, method, path, body=None, tenant=OPERATOR):
        headers = {"authorization": f"Bearer {tenant}"}
        status, data = await asyncio.to_thread(self._server.request, method, path, body, headers, _CALL_SECONDS)
        assert status == 200, f"{method} {path} gave {status}: {data!r:.300}"
        return data

    async def load(self):
        return json.loads(await self.call("GET", "/load"))["server_load"]

    async def metrics(self):
        """By a name without its prefix, and the engine or tenant. A reason for ending is such a name too."""
        metrics = Counter()
        for name, labels, value in _SERIES.findall((await self.call("GET", "/metrics")).decode()):
            owner = _OWNER.search(labels)[1]
            metrics[name, owner] += float(value)
            if reason := _REASON.search(labels):
                metrics[reason[1], owner] += float(value)
            if name == "cache_config_info":
                metrics["kv_tokens", owner] = 16 * int(re.search(r'num_gpu_blocks="(\d+)"', labels)[1])
        return metrics

    async def metrics_when_idle(self):
        """Twice in a row with the same count, since a request whose client has left may still be on its way in."""
        metrics = None
        held = Counter()

        async def is_idle():
            nonlocal metrics, held
            before = metrics
            files = self._front.num_fds() - self._idle_files
            metrics = await self.metrics()
            held = +Counter({"open files": files} | {key: metrics[key] for key in product(_HELD, self._engines)})
            endings = product(["request_success_total"], self._engines)
            return before and not held and all(metrics[key] == before[key] for key in endings)

        await until(is_idle, lambda: f"with no client left, the server holds {dict(held)}")
        return metrics

    def memory(self):
        """Resident bytes by process. An engine's count those of the child that tries its grammars."""
        sizes = {FRONT: self._front.memory_info().rss}
        for name, engine in self._engines.items():
            sizes[name] = sum(process.memory_info().rss for process in (engine, *engine.children()))
        return sizes

    async def kill(self, name):
        """Returns once another engine has taken its place."""
        restarts = (await self.metrics())["engine_restarts_total", name]
        family = self._family(name)
        self._engines[name].kill()

        async def has_restarted():
            return (await self.metrics())["engine_restarts_total", name] > restarts

        await until(has_restarted, lambda: f"{name} was not started again")
        await self._follow(name, family)

    async def unload(self, name):
        """Returns once it has been loaded again."""
        family = self._family(name)
        await self.call("POST", f"/v2/repository/models/{name}/unload")
        await self.call("POST", f"/v2/repository/models/{name}/load")
        await self._follow(name, family)

    def _family(self, name):
        engine = self._engines[name]
        return [engine, *engine.children(recursive=True)]

    async def _follow(self, name, old_family):
        async def all_have_ended():
            return all(has_ended(process.pid) for process in old_family)

        await until(all_have_ended, lambda: f"a process of the old {name} lives on")
        (self._engines[name],) = set(self._front.children()) - set(self._engines.values())
