"""What only the back end inside a real Triton does. The tests that take `either` cover its requests."""

import asyncio
import json
import re
import subprocess
import threading

import psutil
import pytest
from tritonclient.utils import InferenceServerException

from headrace import AsyncLLM
from headrace.protocols.triton.backend.sender import Sender
from headrace.protocols.triton.inference import infer
from headrace.protocols.triton.request import read_request
from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import HEADRACE, wait_until
from tests.support.servers.triton import CONFIG, Stream, add_model, pool_size_flag, real_triton, text_of

FOR_EVER = {"text_input": "a", "sampling_parameters": json.dumps({"max_tokens": 8000})}


@pytest.fixture
def one_at_a_time(script, tmp_path):
    """A Triton of the test's own, whose engine runs one sequence at a time and whose pool has one thread."""
    config = CONFIG + 'parameters { key: "ENABLE_VLLM_HEALTH_CHECK" value { string_value: "true" } }'
    add_model(tmp_path / "models", "test", {"model": str(script.folder), "backend": BACKEND, "max_num_seqs": 1}, config)
    flags = "--model-control-mode=explicit", "--load-model=test", pool_size_flag(1)
    with real_triton(tmp_path / "models", tmp_path, *flags) as server:
        server.children = psutil.Process(server.process.pid).children(recursive=True)
        (server.engine,) = [child for child in server.children if "headrace.engine" in child.cmdline()]
        yield server


def have_ended(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def test_cancelled_requests_free_the_engine_whether_they_stream_or_wait(one_at_a_time, script):
    script.say_for_ever()
    with Stream(one_at_a_time.grpc_address) as stream:
        stream.send(**FOR_EVER, stream=True)
        stream.send(**FOR_EVER, stream=False)
        stream.next(), stream.next()
    with Stream(one_at_a_time.grpc_address) as stream:
        assert text_of(stream.ask(text_input="a", sampling_parameters={"max_tokens": 1})) == "aok"


def test_unloading_ends_running_requests_and_every_process_and_the_model_loads_again(one_at_a_time, script):
    script.say_for_ever()
    with Stream(one_at_a_time.grpc_address) as stream:
        with pytest.raises(InferenceServerException, match="top_p"):  # a failed request must not hold the model
            stream.ask(text_input="a", sampling_parameters={"top_p": 7})
        stream.send(**FOR_EVER, stream=True)
        stream.next()
        stream.client.unload_model("test")
    wait_until(lambda: have_ended(one_at_a_time.children))
    script.say("ok")
    with Stream(one_at_a_time.grpc_address) as stream:
        stream.client.load_model("test")
        assert text_of(stream.ask(text_input="a")) == "aok"
    one_at_a_time.process.terminate()
    assert one_at_a_time.process.wait(30) == 0
    assert not re.search("Traceback|Non-graceful|Failed to", one_at_a_time.log.read_text())


def test_a_dead_engine_fails_its_requests_and_unloads_the_model(one_at_a_time, script):
    script.say_for_ever()
    with Stream(one_at_a_time.grpc_address) as stream:
        stream.send(**FOR_EVER, stream=True)
        stream.next()
        one_at_a_time.engine.kill()
        with pytest.raises(InferenceServerException, match="signal 9"):
            while True:
                stream.next()
        wait_until(lambda: not stream.client.is_model_ready("test"))
    wait_until(lambda: have_ended(one_at_a_time.children))


def test_metrics_reach_tritons_page(inside, script):
    def read(name):
        page = inside.metrics.request("GET", "/metrics")[1].decode()
        return float(re.search(rf'^vllm:{name}{{model="test",version="1"}} (\S+)', page, re.MULTILINE)[1])

    script.say("Hello", " world")
    inside.post("/v2/models/test/generate", {"text_input": "settle", "n": 3})
    choices = read("request_params_n_sum")
    inside.post("/v2/models/test/generate", {"text_input": "a"})  # its response comes after the first one's updates
    wait_until(lambda: read("request_params_n_sum") > choices)
    assert read("prompt_tokens_total") == read("request_prompt_tokens_sum") >= 7
    assert read("generation_tokens_total") == read("request_generation_tokens_sum") >= 9
    assert 0 < read("time_to_first_token_seconds_sum") <= read("e2e_request_latency_seconds_sum")


async def test_a_send_that_blocks_holds_up_no_loop_and_its_text_merges(script):
    script.say(*["ok"] * 200, step_seconds=0.001)
    llm, sender = AsyncLLM(script.config()), Sender(asyncio.get_running_loop())
    unblocked, sent = threading.Event(), []

    def async_send(tensors, final):
        return sender.call(lambda: (unblocked.wait(), sent.append((*tensors["text_output"], final))))

    try:
        request = read_request({"text_input": ["a"], "stream": [True]}, {"max_tokens": 200}, {})
        running = asyncio.create_task(infer(llm, request, async_send))
        while llm.stats.steps < 200:
            await asyncio.sleep(0.01)
        unblocked.set()
        await running
    finally:
        unblocked.set()
        sender.close()
        llm.shutdown()
    assert [final for _, final in sent] == [False, True]
    assert "".join(text for text, _ in sent) == "ok" * 200


def test_the_command_never_overwrites_another_back_end(tmp_path):
    (tmp_path / "model.py").write_text("import vllm")
    result = subprocess.run([*HEADRACE, "triton-backend", tmp_path], capture_output=True, text=True)
    assert (result.returncode, "another back end" in result.stderr) == (1, True)
    assert (tmp_path / "model.py").read_text() == "import vllm"
