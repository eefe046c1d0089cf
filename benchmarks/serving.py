"""Starts any server of OpenAI's protocol, and loads it with the client of `headrace bench`."""

import asyncio
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

from headrace.bench.clients.client import Target
from headrace.bench.clients.connect import connect, with_model
from headrace.bench.traffic import Load, run_load
from tests.support.servers.server import free_port

TO_THE_LIMIT = {"temperature": 0, "ignore_eos": True}  # so that every server writes as many tokens


@contextmanager
def serving(command):
    """Gives the server's URL once it is healthy. The command must take --host and --port."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{log.read()}\nThis server did not start: {' '.join(command)}")
                time.sleep(0.02)
            yield url
        finally:
            process.terminate()


async def send(url, jobs, clients=None, sampling=TO_THE_LIMIT):
    """The jobs' outcomes, in their order. A failure ends the benchmark."""
    target = await with_model(Target(url, backend="openai-chat", sampling=sampling))
    async with connect(target) as client:
        outcomes = await run_load(client, jobs, Load(clients), seed=0)
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise SystemExit(f"{len(errors)} of {len(jobs)} requests to {target.model} failed: {errors[0]}")
    return outcomes


def run(url, jobs, clients=None, sampling=TO_THE_LIMIT):
    return asyncio.run(send(url, jobs, clients, sampling))


def duration(outcomes):
    return max(outcome.ended for outcome in outcomes) - min(outcome.sent for outcome in outcomes)


def _is_healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
