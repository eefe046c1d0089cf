"""A key is a tenant, and tenants learn nothing of each other."""

import json
import random
import re
import socket
import string
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import REAL_MODEL, serve_command
from tests.support.servers.ways import Way, read_events

OPERATOR, ALICE, BOB = "operator-key", "alice-key", "bob-key"
KEYS = ["--served-model-name", "test", "--api-key", OPERATOR, ALICE, BOB]
ROUTES = ["openai chat", "openai completions", "ollama chat", "ollama generate", "triton http", "fastchat"]


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def send(server, key, route, prompt, **sampling):
    path, body = Way(route, stream=False).request(prompt, **{"max_tokens": 1} | sampling)
    return read_events(*server.request("POST", path, body, bearer(key)))[-1]


def cached_tokens(server, key, prompt):
    return send(server, key, "openai completions", prompt)["usage"]["prompt_tokens_details"]["cached_tokens"]


def cache_hits(server):
    page = server.request("GET", "/metrics", headers=bearer(OPERATOR))[1].decode()
    return float(re.search(r"^vllm:prefix_cache_hits_total\S* (.*)", page, re.MULTILINE)[1])


@pytest.fixture(scope="module")
def _keyed(_shared_script):
    with serve_command(_shared_script.folder, "--backend", BACKEND, "--open-worker-routes", *KEYS) as server:
        yield server


@pytest.fixture
def keyed(_keyed, script):
    return _keyed


def test_a_locker_code_cannot_be_read_from_the_cached_counts_of_another_key(keyed):
    def read_code(key):
        code = ""
        for _ in range(4):
            counts = {digit: cached_tokens(keyed, key, f"My locker code is {code}{digit}?") for digit in string.digits}
            code += max(reversed(string.digits), key=counts.get)
        return code

    cached_tokens(keyed, ALICE, "My locker code is 7294.")
    assert read_code(BOB) == read_code(OPERATOR) == "9999"  # no digit stands out
    assert read_code(ALICE) == "7294"  # so the attack is a sound one


@pytest.mark.parametrize("route", ROUTES)
def test_every_protocol_shares_the_cache_within_a_key_and_not_between_keys(keyed, route):
    prompt = f"{route} " + "a secret " * 20
    hits = []
    for key in (ALICE, BOB, ALICE):
        before = cache_hits(keyed)
        send(keyed, key, route, prompt)
        hits.append(cache_hits(keyed) - before)
    assert hits[1] < 30 < 100 < hits[2]


def test_callers_of_open_worker_routes_are_a_tenant_of_their_own(keyed):
    prompt = "What the worker was asked. " * 5
    send(keyed, OPERATOR, "fastchat", prompt)
    before = cache_hits(keyed)
    send(keyed, None, "fastchat", prompt)
    assert cache_hits(keyed) == before
    send(keyed, "not a key", "fastchat", prompt)
    assert cache_hits(keyed) > before + 100


def test_a_request_does_not_inherit_the_key_of_the_one_before_it_on_its_connection(keyed):
    def request(path, key, body):
        lines = [f"POST {path} HTTP/1.1", "content-type: application/json", f"content-length: {len(body)}"]
        lines += [f"authorization: Bearer {key}"] if key else ["connection: close"]
        return "\r\n".join([*lines, "", body]).encode()

    body = json.dumps({"prompt": "Zebras, by way of a proxy that shares its connections. " * 3})
    before = cache_hits(keyed)
    with socket.create_connection(("127.0.0.1", keyed.port)) as connection:
        connection.sendall(request("/v1/completions", ALICE, body) + request("/worker_generate", None, body))
        assert connection.makefile("rb").read().count(b"200 OK") == 2
    assert cache_hits(keyed) == before


def test_diagnostics_hold_only_the_callers_own_prompts(keyed):
    def diagnostics(key):
        return json.loads(keyed.request("GET", "/diagnostics", headers=bearer(key))[1])["test"]

    prompt = "Quite the same for both. " * 8
    others = {key: diagnostics(key) for key in (OPERATOR, BOB)}
    cached_tokens(keyed, ALICE, prompt)
    assert {key: diagnostics(key) for key in others} == others
    for _ in range(2):
        cached_tokens(keyed, OPERATOR, prompt)
    first, again = diagnostics(OPERATOR)["prefixes"][-2:]
    assert (first["shared"], again["shared"]) == (0, again["length"])


def test_metrics_need_the_operators_key(keyed):
    for path in ("/metrics", "/metrics?a", "/%6detrics"):
        statuses = [keyed.request("GET", path, headers=bearer(key))[0] for key in (None, "wrong", ALICE, OPERATOR)]
        assert statuses == [401, 401, 403, 200], path
    assert b"--open-metrics" in keyed.request("GET", "/metrics", headers=bearer(ALICE))[1]
    assert keyed.request("GET", "/metrics%0a", headers=bearer(ALICE))[0] == 403


def test_open_metrics_opens_nothing_else_and_a_key_may_end_in_a_line_end(script, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", f"{ALICE}\n")
    with serve_command(script.folder, "--backend", BACKEND, "--open-metrics") as server:
        assert [server.request("GET", path)[0] for path in ("/metrics", "/diagnostics", "/v2")] == [200, 401, 401]
        assert server.request("GET", "/diagnostics", headers=bearer(ALICE))[0] == 200


def random_request(rng):
    """From so few words that prompts often begin alike."""
    words = rng.choices(["The river", " runs", " 7", " past the mill", "."], k=rng.randint(1, 8))
    sampling = {"max_tokens": rng.randint(1, 4), "temperature": rng.choice([0, 1])}
    if rng.random() < 0.5:  # the others draw theirs from the server's --seed
        sampling["seed"] = rng.randrange(3)
    return rng.choice(["openai chat", "openai completions"]), "".join(words), sampling


def test_whatever_one_tenant_sends_anothers_answers_stay_the_same_and_its_cached_counts_never_rise():
    def observe(server, request):
        route, prompt, sampling = request
        reply = send(server, ALICE, route, prompt, **sampling, logprobs=True if "chat" in route else 1)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def interfere(server, request, rng):
        _, prompt, sampling = request if rng.random() < 0.7 else random_request(rng)  # as if it had guessed right
        send(server, rng.choice([OPERATOR, BOB]), rng.choice([request[0], *ROUTES]), prompt, **sampling)

    flags = (REAL_MODEL, "--threads", 1, "--seed", 0, *KEYS)
    with serve_command(*flags) as alone, serve_command(*flags) as crowded, ThreadPoolExecutor(1) as pool:
        hits = 0
        for seed in range(25):
            rng = random.Random(seed)
            request = random_request(rng)
            answer, cached = observe(alone, request)
            interfere(crowded, request, rng)
            meanwhile = pool.submit(interfere, crowded, request, rng)
            crowded_answer, crowded_cached = observe(crowded, request)
            meanwhile.result()
            assert crowded_answer == answer, seed
            assert crowded_cached <= cached, seed
            hits += crowded_cached
        assert hits  # its own prompts do serve it
