"""Several real engines behind one server, under load and with other people's programs."""

import asyncio
import json
import os
import random
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import ollama
import psutil
import pytest

from tests.protocols.libraries.test_libraries import NO_TELEMETRY
from tests.support.servers.ollama_registry import serve_registry
from tests.support.servers.ollama_store import real_ollama
from tests.support.servers.peers import ollama_program, retrieval_environment
from tests.support.servers.server import REAL_MODEL, serve_command

pytestmark = pytest.mark.full

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BUDGET = 700 << 20  # a tiny model's engine takes a little over 256 MiB


def test_langchain_embeds_reranks_and_chats_against_one_server(tmp_path):
    texts = ["Bananas are yellow.", "The lighthouse was built in 1874.", "A lighthouse guides ships.", "Cats sleep."]
    script = [retrieval_environment() / "bin/python", Path(__file__).with_name("langchain_search.py")]
    models = [REAL_MODEL, EMBEDDER, RERANKER]
    with serve_command(*models) as server:
        command = [*script, server.url, *models, "When was the lighthouse built?", *texts]
        found = json.loads(subprocess.check_output(command, env=NO_TELEMETRY | {"HOME": str(tmp_path)}))
        assert len(psutil.Process(server.process.pid).children()) == 3
    assert (set(found["near"]), found["best"]) == (set(texts[1:3]), texts[1])
    assert "1874" in found["answer"]


@pytest.mark.ollama
def test_the_ollama_program_lists_pulls_runs_and_stops_models_and_its_server_opens_them(tmp_path):
    from tests.support.models.gguf_models import smollm2_gguf

    def run(*words):
        variables = os.environ | {"OLLAMA_HOST": server.url, "HOME": str(tmp_path)}
        result = subprocess.run([ollama_program(), *words], input="", env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    question = "What is the capital of France?"
    layers = {"model": smollm2_gguf("Q8_0").read_bytes(), "params": '{"temperature": 0, "num_predict": 12}'}
    environment = os.environ | {"OLLAMA_MODELS": str(tmp_path / "store")}
    with serve_registry() as registry, serve_command(env=environment) as server:
        pulled = registry.publish("pulled", **layers)
        unpulled = registry.publish("unpulled", **layers, system="Be brief.")
        assert (REAL_MODEL in run("list"), pulled in run("list")) == (True, False)
        run("pull", "--insecure", pulled)
        assert (pulled in run("list"), pulled in run("ps")) == (True, False)
        for name in (pulled, unpulled):
            assert "Paris" in run("run", "--insecure", name, question)
            assert "minutes from now" in next(line for line in run("ps").splitlines() if name in line)
            run("stop", name)
            assert name not in run("ps")
        assert len(json.loads(run("run", EMBEDDER, "Rivers"))) == 384

    with real_ollama(tmp_path) as theirs, ollama.Client(theirs.url) as client:
        assert {model.model for model in client.list().models} == {f"{pulled}:latest", f"{unpulled}:latest"}
        assert client.show(unpulled).modelinfo["general.architecture"] == "llama"
        assert "Paris" in client.generate(pulled, "The capital of France is", raw=True).response


async def test_three_models_in_room_for_two_answer_a_crowd_and_fail_alone(tmp_path):
    from tests.support.models.tiny_models import write_tiny_model

    async def ask(name, seed, stream):
        """The text, or None for an error. Either way it has exactly one ending."""
        body = {"model": name, "prompt": f"Number {seed}", "seed": seed, "max_tokens": 12, "ignore_eos": True}
        async with http.post(f"{server.url}/v1/completions", json=body | {"stream": stream}) as reply:
            text = await reply.text()
        is_stream = text.startswith("data:")
        events = [json.loads(each[6:]) for each in text.split("\n\n")[:-2]] if is_stream else [json.loads(text)]
        endings = [event for event in events if "error" in event or event["choices"][0]["finish_reason"]]
        assert endings == events[-1:]
        if "error" in endings[0]:
            assert endings[0]["error"]["code"] == 503
            return None
        return "".join(event["choices"][0]["text"] for event in events)

    def engines():
        return psutil.Process(server.process.pid).children()

    async def watch_memory():
        while True:
            with suppress(psutil.NoSuchProcess):
                sizes = [engine.memory_info().rss for engine in engines()]
                samples.append((sum(size > 0 for size in sizes), sum(sizes)))
            await asyncio.sleep(0.02)

    async def client():
        while work:
            name, seed, stream = work.pop()
            text = await ask(name, seed, stream)
            assert text in (None, alone[name, seed])
            outcomes[name, text is not None] += 1

    async def kill_the_engine_of_a():
        """It has more threads than the others. One that is idle may fail no request, so this goes on until one has."""
        while outcomes.total() < 1000:
            await asyncio.sleep(0.01)
        while not outcomes["a", False]:
            with suppress(psutil.NoSuchProcess):
                for engine in engines():
                    if engine.num_threads() == threads_of_a:
                        engine.kill()
            await asyncio.sleep(0.01)

    folders = [write_tiny_model(tmp_path / name, seed=seed) for seed, name in enumerate("abc")]
    chance = random.Random(0)
    work = [(chance.choice("abc"), chance.randrange(20), chance.random() < 0.5) for _ in range(2000)]
    samples = []
    outcomes = Counter()
    (tmp_path / "flags.yaml").write_text(f"threads: 1\nmodels:\n  {folders[0]}: {{threads: 3}}")
    flags = ["--served-model-name", *"abc", "--memory-budget", BUDGET, "--config", tmp_path / "flags.yaml"]
    with serve_command(*folders, *flags) as server:
        threading.Thread(target=server.process.stderr.read, daemon=True).start()
        threads_of_a = max(engine.num_threads() for engine in engines())
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            alone = {(name, seed): await ask(name, seed, stream=False) for name in "abc" for seed in range(20)}
            helpers = [asyncio.create_task(watch_memory()), asyncio.create_task(kill_the_engine_of_a())]
            await asyncio.gather(*(client() for _ in range(48)))
            for helper in helpers:
                helper.cancel()

    assert len(set(alone.values()) - {None}) == 60
    assert (outcomes.total(), outcomes["b", False], outcomes["c", False]) == (2000, 0, 0)
    assert 0 < outcomes["a", False] < outcomes["a", True]
    assert max(count for count, _ in samples) == 2
    assert max(size for _, size in samples) <= BUDGET
