"""`headrace serve --data-parallel-size 2`. The tests share one Ray, and the last one ends it."""

import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import ollama
import pytest

from headrace.cluster.affinity import LOAD_SLACK
from tests.support.servers import replicas
from tests.support.servers.replicas import AUTH, KEY, START_SECONDS, by_replica, chat, system_prompt, until
from tests.support.servers.server import PATIENCE_SECONDS, serve_command

LONG = 3000  # tokens, which take minutes
QUEUE = LOAD_SLACK + 2
RUNNING, ENDED = "vllm:num_requests_running", "vllm:request_success_total"

# For each protocol, a stream that does not end by itself: the tiny model's likeliest token is never its last.
ENDLESS = {
    "/v1/completions": lambda text: {"prompt": text, "stream": True, "temperature": 0, "max_tokens": LONG},
    "/v2/models/test/generate_stream": lambda text: {
        "text_input": text,
        "stream": True,
        "parameters": {"temperature": 0, "max_tokens": LONG},
    },
    "/api/generate": lambda text: {
        "model": "test",
        "prompt": text,
        "raw": True,
        "options": {"temperature": 0, "num_predict": LONG},
    },
    "/worker_generate_stream": lambda text: {"prompt": text, "temperature": 0, "max_new_tokens": LONG, "echo": False},
}


@pytest.fixture(scope="module")
def _server(tiny_folder, ray_home):
    flags = replicas.flags(root_path="/llm", max_num_queued_reqs=QUEUE, shutdown_timeout=60)
    with serve_command(tiny_folder, *flags, "--api-key", "another") as server:
        threading.Thread(target=lambda: print(server.process.stderr.read()), daemon=True).start()
        server.client.api_key = KEY
        yield server


@pytest.fixture
def server(_server):
    """With both replicas up and idle."""
    until(lambda: dict(by_replica(_server, RUNNING)) == {"0": 0, "1": 0}, START_SECONDS)
    return _server


@contextmanager
def opened(server, path, body):
    """The response, once its head has come."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)
    try:
        connection.request("POST", path, json.dumps(body), AUTH)
        with connection.getresponse() as response:
            yield response
    finally:
        connection.close()


def endless(server, path, seed):
    return opened(server, path, ENDLESS[path](system_prompt(seed)))


def ask_each_replica(server, seed):
    """With two prefixes, which went to different replicas when they were new."""
    for side in ("left", "right"):
        server.client.chat.completions.create(model="test", messages=chat(seed + side), max_tokens=1)


def events(data):
    return [json.loads(each) for each in re.split(b"[\n\0]+", data.replace(b"data: ", b"")) if each[:1] == b"{"]


def error_of(path, event):
    """Its message, from where that protocol's clients look."""
    if path.startswith("/worker"):
        assert event["error_code"]
        return event["text"]
    return event["error"]["message"] if path.startswith("/v1") else event["error"]


def test_the_start_line_counts_the_replicas(server):
    assert "replicas: 2, each with" in server.start_line
    capacity = int(re.search(r"KV cache for ([\d,]+) tokens", server.start_line)[1].replace(",", ""))
    assert capacity // replicas.SYSTEM_TOKENS == 10


def test_ray_is_for_this_machine_alone(server):
    assert replicas.beyond_loopback(replicas.family(server.process.pid)) == []


def test_over_nine_tenths_of_the_shared_tokens_come_from_the_cache(server):
    before = by_replica(server, ENDED)
    assert replicas.share_from_cache(server.client) > 0.9
    half = replicas.SYSTEM_PROMPTS * replicas.ROUNDS / 2
    assert by_replica(server, ENDED) - before == {"0": half, "1": half}


def test_every_protocol_gives_the_same_answer_whole_and_streamed(server):
    prompt, greedy = "The river runs", {"temperature": 0, "max_tokens": 12}
    answer = server.client.completions.create(model="test", prompt=prompt, **greedy).choices[0].text
    assert answer

    def ask(path, body):
        status, data = server.request("POST", path, body, AUTH)
        assert status == 200
        return events(data)

    chunks = server.client.completions.create(model="test", prompt=prompt, stream=True, **greedy)
    assert "".join(chunk.choices[0].text for chunk in chunks) == answer

    triton = {"text_input": prompt, "parameters": greedy}
    assert ask("/v2/models/test/generate", triton)[0]["text_output"] == prompt + answer
    streamed = ask("/v2/models/test/generate_stream", triton | {"stream": True})
    assert "".join(event["text_output"] for event in streamed) == answer

    worker = {"prompt": prompt, "temperature": 0, "max_new_tokens": 12, "echo": False}
    assert ask("/worker_generate", worker)[0]["text"] == ask("/worker_generate_stream", worker)[-1]["text"] == answer

    with ollama.Client(server.url, headers=AUTH) as client:
        asked = {"raw": True, "options": {"temperature": 0, "num_predict": 12, "repeat_penalty": 1}}
        assert client.generate("test", prompt, **asked).response == answer
        assert "".join(part.response for part in client.generate("test", prompt, stream=True, **asked)) == answer


def test_a_responses_id_leads_back_to_the_replica_that_holds_it(server):
    responses = server.client.responses
    asked = {"model": "test", "max_output_tokens": 2, "temperature": 0}
    before = by_replica(server, ENDED)
    for seed in ("one response", "another response"):  # a new prefix goes to the next replica in turn
        first = responses.create(input=system_prompt(seed), **asked)
        reference = {"type": "item_reference", "id": first.output[0].id}
        for turn in ("left", "right"):
            question = {"role": "user", "content": system_prompt(seed + turn)}
            responses.create(input=[question], previous_response_id=first.id, **asked)
            responses.create(input=[question, reference, question], **asked)
        assert responses.retrieve(first.id) == first
        responses.delete(first.id)
        assert server.request("GET", f"/v1/responses/{first.id}", headers=AUTH)[0] == 404
    assert by_replica(server, ENDED) - before == {"0": 5, "1": 5}


@pytest.mark.parametrize("root", ["", "/llm"])
def test_keys_guard_what_they_guard_on_one_server(server, root):
    for path in ("/v1/models", "/api/tags", "/v2", "/diagnostics", "/metrics"):
        assert server.request("GET", root + path)[0] == 401
        assert server.request("GET", root + path, headers={"authorization": "Bearer wrong"})[0] == 401
        assert server.request("GET", root + path, headers=AUTH)[0] == 200
    for path in ("/health", "/v2/health/ready"):
        assert server.request("GET", root + path)[0] == 200


def test_tenants_share_no_cache_diagnostics_or_metrics(server):
    other = {"authorization": "Bearer another"}

    def cached_tokens(headers):
        body = {"prompt": system_prompt("a secret"), "max_tokens": 1}
        usage = json.loads(server.request("POST", "/v1/completions", body, headers)[1])["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def diagnostics():
        (of_model,) = json.loads(server.request("GET", "/diagnostics", headers=other)[1]).values()
        return of_model

    cached_tokens(AUTH)
    assert diagnostics()["prefixes"] == []
    assert cached_tokens(other) == 0
    assert cached_tokens(other) == cached_tokens(AUTH) >= replicas.SYSTEM_TOKENS - 1
    assert diagnostics()["prefixes_sampled"] == 2
    assert server.request("GET", "/metrics", headers=other)[0] == 403
    assert server.request("GET", "/metrics", headers=AUTH)[1].count(b"\nheadrace:log_lines_dropped_total ") == 1


def test_tritons_statistics_add_up_those_of_all_replicas(server):
    def count():
        page = server.request("GET", "/v2/models/test/stats", headers=AUTH)[1]
        return json.loads(page)["model_stats"][0]["inference_count"]

    before = count()
    for seed in ("to one replica", "to the other"):
        body = {"text_input": system_prompt(seed), "parameters": {"max_tokens": 1}}
        assert server.request("POST", "/v2/models/test/generate", body, AUTH)[0] == 200
    assert count() == before + 2


def test_errors_keep_their_status_and_form(server):
    def refusal(path, body):
        status, data = server.request("POST", path, body, AUTH)
        return status, json.loads(data)["error"]

    status, error = refusal("/v1/completions", {"prompt": "a", "temperature": -1})
    assert (status, error["param"]) == (400, "temperature")
    assert refusal("/v1/completions", b"{" * 200)[0] == 400
    status, error = refusal("/api/generate", {"model": "other", "prompt": "a"})
    assert (status, "other" in error) == (404, True)


def test_a_body_too_large_to_travel_inline_arrives_whole(server):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode() + b" " * (4 << 20)
    assert server.request("POST", "/v1/completions", body, AUTH)[0] == 200


@pytest.mark.parametrize("path", ENDLESS)
def test_a_client_that_leaves_a_stream_aborts_its_request(server, path):
    aborted = by_replica(server, ENDED, finished_reason="abort").total()
    with endless(server, path, "leaving") as response:
        assert response.read1()
    until(lambda: by_replica(server, ENDED, finished_reason="abort").total() == aborted + 1)
    until(lambda: by_replica(server, "vllm:kv_cache_usage_perc").total() == 0)


def test_a_client_that_leaves_before_any_reply_aborts_its_request(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request(
        "POST", "/v1/completions", json.dumps({"prompt": "a", "min_tokens": LONG, "max_tokens": LONG}), AUTH
    )
    until(lambda: by_replica(server, RUNNING).total() == 1)
    connection.close()
    until(lambda: by_replica(server, RUNNING).total() == 0)


def test_a_prefix_stays_on_one_replica_until_that_is_overloaded_and_503_means_that_all_are_full(server):
    path, streams = "/v1/completions", []

    def open_until(total):
        while len(streams) < total:
            streams.append(stack.enter_context(ExitStack()))
            assert streams[-1].enter_context(endless(server, path, "popular")).status == 200
        until(lambda: by_replica(server, RUNNING).total() == total)
        return sorted(by_replica(server, RUNNING).values())

    ask_each_replica(server, "under load")
    with ExitStack() as stack:
        assert open_until(LOAD_SLACK - 2) == [0, LOAD_SLACK - 2]
        assert json.loads(server.request("GET", "/load", headers=AUTH)[1]) == {"server_load": LOAD_SLACK - 2}
        assert open_until(QUEUE)[0] > 0  # before the queue's bound could have sent it there
        assert open_until(2 * QUEUE) == [QUEUE, QUEUE]
        with endless(server, path, "popular") as refusal:
            assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
            assert "overloaded" in error_of(path, json.load(refusal))
        streams.pop().close()
        assert open_until(2 * QUEUE - 1) == [QUEUE - 1, QUEUE]
        ask_each_replica(server, "under load")


def test_killing_a_replica_fails_only_its_requests_and_it_comes_back(server):
    with ExitStack() as stack:
        streams = {}
        for seed in ("one prefix", "another"):  # a new prefix goes to the next replica in turn
            responses = {path: stack.enter_context(endless(server, path, seed)) for path in ENDLESS}
            until(lambda: by_replica(server, RUNNING).total() == len(ENDLESS) * (len(streams) + 1))
            (rank,) = set(+by_replica(server, RUNNING)) - set(streams)
            streams[rank] = seed, responses

        engine = replicas.engines(server.process.pid)[0]
        engine.parent().kill()
        until(lambda: by_replica(server, RUNNING).total() == len(ENDLESS))
        (spared,) = +by_replica(server, RUNNING)
        _, going_on = streams.pop(spared)
        ((seed, failed),) = streams.values()

        for path, response in failed.items():
            assert "has ended" in error_of(path, events(response.read())[-1])
        assert server.request("GET", "/health")[0] == 200
        server.client.completions.create(model="test", prompt=system_prompt(seed), max_tokens=1)

        until(lambda: len(by_replica(server, RUNNING)) == 2, START_SECONDS)
        assert +by_replica(server, RUNNING) == {spared: len(ENDLESS)}
        assert not any(b"has ended" in response.read1() for response in going_on.values())
        assert not replicas.living([engine])

    ask_each_replica(server, "after the restart")
    assert len(+by_replica(server, ENDED, finished_reason="length")) == 2


def test_when_no_replica_answers_each_protocol_says_so_with_503(server):
    frozen = [engine.parent() for engine in replicas.engines(server.process.pid)]
    with ThreadPoolExecutor(len(ENDLESS) + 2) as pool, ExitStack() as thaw:
        for replica in frozen:
            replica.suspend()
            thaw.callback(replica.resume)
        pages = [pool.submit(server.request, "GET", path, headers=AUTH) for path in ("/health", "/metrics")]
        asked = {path: pool.submit(server.request, "POST", path, body("a"), AUTH) for path, body in ENDLESS.items()}
        for path, answer in asked.items():
            status, data = answer.result()
            assert (status, error_of(path, json.loads(data))) == (503, "no replica is ready")
        assert [page.result()[0] for page in pages] == [503, 503]


def test_while_an_engine_is_dead_its_prefixes_go_to_the_other_replica(server):
    ask_each_replica(server, "engine")
    engine = replicas.engines(server.process.pid)[0]
    engine.kill()
    until(lambda: not engine.is_running())  # reaped, so its replica knows
    ask_each_replica(server, "engine")
    assert server.request("GET", "/health")[0] == 200
    until(lambda: len(replicas.engines(server.process.pid)) == 2, START_SECONDS)


def test_sigterm_lets_streams_finish_a_second_fails_the_rest_and_no_process_is_left(server):
    processes = replicas.family(server.process.pid)
    path = "/v1/completions"
    with endless(server, path, "cut") as long, opened(server, path, ENDLESS[path]("a") | {"max_tokens": 40}) as short:
        server.process.terminate()
        assert events(short.read())[-1]["choices"][0]["finish_reason"] == "length"
        server.process.terminate()
        assert error_of(path, events(long.read())[-1]) == "the server is shutting down"
    assert server.process.wait(START_SECONDS) == 0
    until(lambda: not replicas.living(processes))
