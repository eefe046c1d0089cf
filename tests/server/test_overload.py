"""A full queue, as each protocol's clients see it."""

import http.client
import json
import math
import resource
import time
from contextlib import contextmanager

import grpc
import ollama
import openai
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from headrace import LLM, AsyncLLM, SamplingParams
from headrace.delivery.dispatcher import StandingRefusal
from headrace.engine.messages import Refused
from headrace.errors import OverloadedError
from headrace.tenants import Tenant, current_tenant
from headrace.text.encoder import Encoder
from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import PATIENCE_SECONDS, is_idle, serve_command, serve_in_thread, wait_until
from tests.support.servers.triton import Stream, add_model, real_triton
from tests.support.servers.ways import on

LONG = {"prompt": "hi", "max_tokens": 8000}
QUESTION = {"type": "predicate", "instructions": "Is it polite?"}
BOUNDS = {"max_num_queued_reqs": 2, "max_num_queued_tokens": 1, "max_ttft": 1}


@pytest.fixture(scope="module", params=BOUNDS)
def bounded(request, _shared_script):
    """A server that runs one request at a time, and its one bound."""
    _shared_script.say("ok")
    config = _shared_script.config(max_num_seqs=1, **{request.param: BOUNDS[request.param]})
    with serve_in_thread(config, grpc=True) as server:
        server.bound = request.param
        yield server


@pytest.fixture
def full(bounded, script):
    with filled(bounded, script):
        yield bounded


@contextmanager
def filled(server, script):
    """One request runs for ever, and another of its batch waits."""
    script.say_for_ever()
    with server.post_without_reading("/v1/completions", LONG | {"prompt": ["a", "b"]}):
        wait_until(lambda: server.llm.stats.waiting)
        steps = server.llm.stats.steps
        wait_until(lambda: server.llm.stats.steps > steps + 8)  # admission needs the speed of these steps
        yield
    wait_until(lambda: is_idle(server.llm))


def post(server, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)
    try:
        connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        response = connection.getresponse()
        return response.status, response.getheader("retry-after"), json.loads(response.read().rstrip(b"\0"))
    finally:
        connection.close()


@on("openai", "responses", "anthropic", "ollama", "http")
def test_a_refusal_is_a_503_with_retry_after_in_the_protocols_own_form(full, way):
    status, retry_after, body = post(full, *way.request())
    assert (status, int(retry_after) >= 1) == (503, True)
    assert full.bound in (body["error"] if way.route.startswith(("ollama", "triton")) else body["error"]["message"])


@on("fastchat")
def test_fastchat_gets_its_code_for_overload(full, way):
    status, _, body = post(full, *way.request())
    assert (status, body["error_code"], full.bound in body["text"]) == (200, 42903, True)


def test_the_real_clients_see_a_refusal_before_any_stream_begins(full):
    with pytest.raises(openai.InternalServerError) as refusal:
        full.client.completions.create(model="test", prompt=["a", "b"], stream=True)
    assert (refusal.value.status_code, refusal.value.type) == (503, "ServiceUnavailableError")
    with pytest.raises(ollama.ResponseError) as refusal:
        next(ollama.Client(full.url).generate("test", "hi", stream=True))
    assert refusal.value.status_code == 503
    with Stream(full.grpc_address) as stream, pytest.raises(InferenceServerException, match=full.bound):
        stream.ask(text_input="hi")
    assert full.post("/v1/decisions", {"input": "hi", "questions": [QUESTION] * 3})[0] == 503


def grpc_refusal(server):
    request = service_pb2.ModelInferRequest(model_name="test")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"hi")
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        next(stub.ModelStreamInfer(iter([request]), metadata=[("triton_grpc_error", "true")]))
    return refusal.value


def test_grpc_gives_its_status_and_the_pause_that_its_clients_obey(full):
    refusal = grpc_refusal(full)
    assert refusal.code() == grpc.StatusCode.UNAVAILABLE
    assert int(dict(refusal.trailing_metadata())["grpc-retry-pushback-ms"]) >= 1000


def test_inside_triton_a_refusal_is_unavailable(script, tmp_path):
    script.say_for_ever()
    add_model(tmp_path / "models", "test", {"model": str(script.folder), "backend": BACKEND, "max_num_queued_reqs": 1})
    with real_triton(tmp_path / "models", tmp_path) as triton, Stream(triton.grpc_address) as stream:
        stream.send(text_input="hi", stream=True, sampling_parameters={"max_tokens": 8000})
        stream.next()
        refusal = grpc_refusal(triton)
        _, reply = triton.post("/v2/models/test/generate", {"text_input": "hi"})  # its status is Triton's choice
    assert (refusal.code(), "max_num_queued_reqs" in reply["error"]) == (grpc.StatusCode.UNAVAILABLE, True)


def test_a_refusal_is_counted_and_leaves_the_server_healthy(bounded, script):
    totals = bounded.llm.metrics.totals
    before = totals.refused[bounded.bound]
    with filled(bounded, script):
        assert bounded.post("/v1/completions", LONG)[0] == 503
        assert bounded.request("GET", "/health")[0] == 200
    assert (totals.refused[bounded.bound], totals.finished["error"]) == (before + 1, 0)
    script.say("ok")
    assert bounded.post("/v1/completions", LONG)[0] == 200


def test_a_request_with_many_parts_is_admitted_whole(bounded, script):
    reply = bounded.client.completions.create(model="test", prompt=list("abcdefgh"))
    assert [choice.text for choice in reply.choices] == ["ok"] * 8
    wait_until(lambda: is_idle(bounded.llm))
    assert bounded.post("/v1/decisions", {"input": "hi", "questions": [QUESTION] * 3})[0] == 200


@on("openai", "responses", "anthropic", "ollama", "http", streams=[False])
def test_while_a_refusal_stands_others_are_refused_before_they_are_tokenised(server, script, way, monkeypatch):
    script.say_for_ever()
    dispatcher = server.llm._dispatcher
    with server.post_without_reading("/v1/completions", LONG):
        wait_until(lambda: server.llm.stats.running)
        refusal = Refused(-1, "max_ttft", "the queue is long", retry_after=7, closed_seconds=1000)
        dispatcher._standing_refusals[""] = StandingRefusal(refusal, priority=0, until=math.inf)
        try:
            with monkeypatch.context() as patch:
                patch.delattr(Encoder, "encode")
                assert post(server, *way.request())[:2] == (503, "7")
        finally:
            dispatcher._standing_refusals.clear()
        assert post(server, *way.request(max_tokens=1))[0] == 200
    wait_until(lambda: is_idle(server.llm))


def test_a_queued_stream_gets_its_status_line_without_waiting_for_a_token(script):
    script.say_for_ever()
    with serve_in_thread(script.config(max_num_seqs=1)) as server:
        streams = [server.client.completions.create(model="test", stream=True, **LONG) for _ in range(2)]
        wait_until(lambda: server.llm.stats.waiting == 1)
        for stream in streams:
            stream.close()


async def test_by_default_2048_requests_that_share_a_prefix_may_wait_and_the_queue_still_has_an_end(script):
    script.say_for_ever()
    llm, params = AsyncLLM(script.config(max_num_seqs=1)), SamplingParams(max_tokens=None)
    try:
        prompts = ([*[260] * 750, 10 + number % 64, 10 + number // 64] for number in range(4096))
        queued = [await llm.add_request(str(i), {"prompt_token_ids": ids}, params) for i, ids in enumerate(prompts)]
        for mailbox in queued[:2048]:
            await mailbox.admitted()
        with pytest.raises(OverloadedError, match="4096"):
            await (await llm.add_request("more", "hi", params)).get()
        assert len(llm._dispatcher.mailboxes) == 4096
    finally:
        llm.shutdown()


async def test_a_standing_refusal_binds_neither_another_tenant_nor_a_better_priority(script):
    llm = AsyncLLM(script.config())
    try:
        mailbox = await llm.add_request("first", "hi", SamplingParams(), priority=3)
        llm._dispatcher.on_refusal(Refused(0, "max_ttft", "the queue is long", retry_after=7, closed_seconds=1000))
        with pytest.raises(OverloadedError):
            await mailbox.get()
        with pytest.raises(OverloadedError):
            llm.check_admission(priority=3)
        llm.check_admission(priority=2)
        current_tenant.set(Tenant("other"))
        llm.check_admission(priority=3)
    finally:
        llm.shutdown()


def test_a_waiting_stream_that_gives_way_gets_a_503_before_any_byte(script):
    script.say_for_ever()
    with serve_in_thread(script.config(max_num_seqs=1, max_num_queued_reqs=2)) as server:
        with server.post_without_reading("/v1/completions", LONG | {"priority": 5}):
            wait_until(lambda: server.llm.stats.running)
            with server.post_without_reading("/v1/completions", LONG | {"priority": 5, "stream": True}) as waiting:
                wait_until(lambda: server.llm.stats.waiting)
                assert server.post("/v1/completions", {"prompt": "hi", "max_tokens": 1})[0] == 200
                assert waiting.recv(100).startswith(b"HTTP/1.1 503")
        wait_until(lambda: is_idle(server.llm))


def test_the_blocking_api_is_never_refused(script):
    llm = LLM(script.folder, backend=BACKEND, max_num_queued_reqs=1, max_num_queued_tokens=1, max_ttft=1e-6)
    try:
        assert [output.outputs[0].text for output in llm.generate(list("abcdefgh"), use_tqdm=False)] == ["ok"] * 8
        assert len(llm.classify(list("abcdefgh"), ["yes", "no"], use_tqdm=False)) == 8
    finally:
        llm.shutdown()


def test_the_wait_is_counted_from_before_the_prompt_was_tokenised(server, submitted, monkeypatch):
    encode, moments = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda *given: moments.append(time.monotonic()) or encode(*given))
    before = time.monotonic()
    server.post("/v1/completions", {"prompt": "hi"})
    assert before <= submitted[0].arrived <= moments[0]


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
def test_the_server_raises_its_limit_on_open_files(script):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)

    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    with serve_command(script.folder, "--backend", BACKEND, preexec_fn=lower) as server:
        assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (min(hard, 1 << 20), hard)
