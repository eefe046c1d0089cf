"""Every route that embeds or scores, through the real clients, on all-MiniLM-L6-v2."""

import asyncio
import base64
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace import AsyncLLM, EngineDeadError
from headrace.config import EngineConfig
from headrace.limits import MAX_INPUTS
from headrace.tenants.file import read_tenants
from headrace.tenants.roster import Roster
from tests.support.models.tiny_encoders import write_encoder
from tests.support.models.tiny_models import write_tiny_model
from tests.support.servers.fastchat import listed_models, program
from tests.support.servers.peers import langchain_environment
from tests.support.servers.server import free_port, is_idle, serve_command, serve_in_thread, wait_until
from tests.support.servers.triton import Stream

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "When will my new card arrive?"
TEXTS = ["The exchange rate looks wrong.", "I am still waiting for my card.", "Cats sleep all day."]
TOKENS = 8 + 10 + 7
LONG = "word " * 300
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def embedder():
    with serve_in_thread(EngineConfig(model=MINILM, threads=1), grpc=True) as server:
        yield server


@pytest.fixture(scope="module")
def vectors(embedder):
    return np.array(embed(embedder, TEXTS, encoding_format="float"), np.float32)


def embed(server, texts, **fields):
    return [each.embedding for each in server.client.embeddings.create(model="test", input=texts, **fields).data]


def prompt_tokens_total(server):
    families = text_string_to_metric_families(server.request("GET", "/metrics")[1].decode())
    return sum(each.value for family in families for each in family.samples if each.name == "vllm:prompt_tokens_total")


def test_the_openai_client_gets_the_same_vectors_from_texts_and_ids_and_they_are_counted(embedder, vectors):
    before = prompt_tokens_total(embedder)
    reply = embedder.client.embeddings.create(model="test", input=TEXTS)  # which asks for base64
    assert [each.embedding for each in reply.data] == vectors.tolist()
    assert [each.index for each in reply.data] == [0, 1, 2]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("test", TOKENS, TOKENS)
    assert prompt_tokens_total(embedder) == before + TOKENS
    ids = [embedder.llm.get_tokenizer().encode(text).ids for text in TEXTS]
    assert embed(embedder, ids) == vectors.tolist()
    assert embed(embedder, ids[0]) == embed(embedder, TEXTS[0], dimensions=384) == vectors[:1].tolist()
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)


def test_a_vector_is_the_same_among_other_clients(embedder, vectors):
    with ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(lambda number: embed(embedder, [TEXTS[number % 3], "x " * number]), range(24)))
    assert [first for first, _ in answers] == vectors.tolist() * 8


@pytest.mark.parametrize("words", [300, 30_000])
def test_a_long_input_is_cut_on_request_and_keeps_its_frame(embedder, words):
    text = "first " + "word " * words + "last"
    right = embed(embedder, text, extra_body={"truncate_prompt_tokens": 4})
    left = embed(embedder, text, extra_body={"truncate_prompt_tokens": 4, "truncation_side": "left"})
    assert right + left == embed(embedder, ["first word", "word last"])
    assert embed(embedder, text, extra_body={"truncate_prompt_tokens": -1}) == embed(embedder, "first " + "word " * 253)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "is 256 tokens, and input 1 has 302 tokens"),
        ("/v1/embeddings", {"input": LONG * 100}, "is 256 tokens, and input 0 has 150,000 characters"),
        ("/v1/embeddings", {"input": [5] * 257}, "input 0 has 257 tokens"),
        ("/v1/embeddings", {"input": ["a"] * (MAX_INPUTS + 1)}, "the limit is 2,048"),
        ("/v1/embeddings", {"input": []}, "at least one entry"),
        ("/v1/embeddings", {"input": [[]]}, "at least one token"),
        ("/v1/embeddings", {"input": [30522]}, "input[0][0] must be a whole number from 0 to 30521"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input[0][1] must be"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1] must be a text or"),
        ("/v1/embeddings", {"input": "\ud800"}, "surrogate"),
        ("/v1/embeddings", {}, "either input or messages"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "not marked as Matryoshka"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "it has none"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "from 1 to 256"),
        ("/v1/embeddings", {"input": "a", "cache_salt": ""}, "cache_salt"),
        ("/v1/chat/completions", {"messages": CHAT}, "'test' does not generate text: it makes embeddings"),
        ("/v1/completions", {"prompt": "a"}, "'test' does not generate text"),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 1}, "'test' does not generate text"),
        ("/api/generate", {"prompt": "a"}, "'test' does not generate text"),
        ("/v2/models/test/generate", {"text_input": "a"}, "'test' does not generate text"),
        ("/v2/models/test/generate", {"embedding_request": "{}"}, "input is missing"),
        ("/api/embed", {"input": LONG, "truncate": False}, "256 tokens, and input 0 has 302"),
        ("/api/embed", {"input": [1]}, "input"),
        ("/api/embeddings", {"prompt": LONG}, "256 tokens, and input 0 has 302"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries for 1 documents"),
        ("/score", {"queries": "a", "text_1": "a", "items": "b"}, "exactly one of queries, text_1, data_1"),
        ("/v2/rerank", {"query": "a", "documents": []}, "at least one entry"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "takes no instruction"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(embedder, path, body, message):
    named = {} if "/models/" in path else {"model": "test"}
    status, reply = embedder.request("POST", path, named | body)
    assert status == 400 and message in reply.decode()


def test_the_ollama_client(embedder, vectors):
    client = ollama.Client(embedder.url)
    reply = client.embed("test", TEXTS)
    np.testing.assert_allclose(reply.embeddings, vectors, atol=1e-6)
    assert reply.prompt_eval_count == TOKENS and reply.total_duration > reply.load_duration
    (short,) = client.embed("test:latest", TEXTS[0], dimensions=10).embeddings
    np.testing.assert_allclose(short, vectors[0, :10] / np.linalg.norm(vectors[0, :10]), atol=1e-6)
    assert client.embed("test", LONG).prompt_eval_count == 256
    assert client.embed("test").embeddings == client.embeddings("test").embedding == []
    raw = np.array(client.embeddings("test", TEXTS[0]).embedding)
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(raw / np.linalg.norm(raw), vectors[0], atol=1e-6)
    assert client.show("test").capabilities == ["embedding"]


def test_tritons_embedding_request(embedder, vectors):
    request = json.dumps({"input": TEXTS[0], "pooling_params": {"dimensions": [384]}})
    with Stream(embedder.grpc_address) as stream:
        switches = {"return_num_input_tokens": True, "return_num_output_tokens": True}
        (response,) = stream.ask(text_input="", embedding_request=request, **switches)
    assert json.loads(*response["text_output"]) == vectors[0].tolist()
    assert (response["num_input_tokens"], response["num_output_tokens"]) == ([8], [0])
    _, reply = embedder.post("/v2/models/test/generate", {"text_input": "unread", "embedding_request": request})
    assert json.loads(reply["text_output"]) == vectors[0].tolist()


def test_fastchats_route(embedder, vectors):
    _, reply = embedder.post("/worker_get_embeddings", {"input": TEXTS, "encoding_format": "base64"})
    assert [
        np.frombuffer(base64.b64decode(each), np.float32).tolist() for each in reply["embedding"]
    ] == vectors.tolist()
    assert reply["token_num"] == TOKENS
    assert embedder.post("/worker_get_embeddings", {"input": [LONG]})[1]["error_code"] == 40303


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_an_embedder_reranks_by_cosine(embedder, vectors, path):
    cosines = vectors @ embed(embedder, QUERY)[0]
    _, reply = embedder.post(path, {"query": QUERY, "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2})
    assert reply["results"] == [
        {"index": index, "relevance_score": pytest.approx(cosines[index], abs=1e-6), "document": {"text": TEXTS[index]}}
        for index in np.argsort(-cosines)[:2]
    ]
    assert reply["results"][0]["index"] == 1
    assert reply["usage"]["total_tokens"] == TOKENS + 9


def test_a_cross_encoder_scores_under_each_spelling_and_embeds_nothing(tmp_path):
    write_encoder(tmp_path, labels=["score"])
    with serve_in_thread(EngineConfig(model=str(tmp_path), threads=1)) as server:
        bodies = [
            {"queries": "q", "documents": ["a", "bc"]},
            {"queries": ["q"], "items": ["a", "bc"]},
            {"text_1": ["q", "q"], "text_2": ["a", "bc"]},
            {"data_1": "q", "data_2": ["a", "bc"]},
        ]
        replies = [server.post(path, body)[1] for path in ("/score", "/v1/score") for body in bodies]
        _, raw = server.post("/score", bodies[0] | {"use_activation": False})
        _, ranked = server.post("/rerank", {"query": "q", "documents": ["a", "bc"], "return_documents": False})
        _, refusal = server.post("/rerank", {"query": "q", "documents": ["a", LONG]})
        assert "is 160 tokens, and pair 1 has 1204 tokens" in refusal["error"]["message"]
        many = {"documents": ["a"] * MAX_INPUTS, "truncate_prompt_tokens": -1}
        _, refusal = server.post("/rerank", {"query": LONG * 20} | many)
        assert "the limit of a request is 32,000,000" in refusal["error"]["message"]
        with pytest.raises(openai.BadRequestError, match="does not make embeddings: it scores and reranks"):
            embed(server, "a")
    scores = [1 / (1 + np.exp(-each["score"])) for each in raw["data"]]
    data = [{"index": index, "object": "score", "score": pytest.approx(score)} for index, score in enumerate(scores)]
    assert all(reply["data"] == data and reply["usage"]["prompt_tokens"] == 11 for reply in replies)
    best = int(np.argmax(scores))
    assert ranked["results"][0] == {"index": best, "relevance_score": pytest.approx(scores[best])}


def test_a_model_that_generates_embeds_only_for_ollama_and_fastchat_unless_it_is_converted(tmp_path):
    settings = {"model": str(write_tiny_model(tmp_path)), "threads": 1, "kv_cache_memory_bytes": 1 << 24}
    with serve_in_thread(EngineConfig(**settings)) as server:
        with pytest.raises(openai.BadRequestError, match="--convert embed"):
            embed(server, "the mill")
        assert server.post("/rerank", {"query": "a", "documents": ["b"]})[0] == 400
        last = ollama.Client(server.url).embed("test", "the mill").embeddings
        mean = server.post("/worker_get_embeddings", {"input": ["the mill"]})[1]["embedding"]
    with serve_in_thread(EngineConfig(**settings, convert="embed")) as server:
        assert embed(server, "the mill") == last != mean
        _, reply = server.post("/v1/embeddings", {"messages": CHAT})
        assert [reply["data"][0]["embedding"]] == embed(server, "<|im_start|>user\nHello<|im_end|>\n")


def test_every_route_counts_in_a_tenants_usage_and_quota(tmp_path):
    write_encoder(tmp_path)
    (tmp_path / "tenants.yaml").write_text("version: 1\ntenants:\n  a: {keys: [key], requests_per_minute: 3}\n")
    bodies = {
        "/v1/embeddings": {"input": ["ab", "c"]},
        "/api/embed": {"model": "test", "input": "abc"},
        "/rerank": {"query": "a", "documents": ["b"]},
        "/worker_get_embeddings": {"input": ["a"]},
    }
    roster = Roster(read_tenants(tmp_path / "tenants.yaml"))
    with serve_in_thread(EngineConfig(model=str(tmp_path), threads=1), roster=roster) as server:
        replies = [server.request("POST", *each, {"authorization": "Bearer key"})[1] for each in bodies.items()]
    assert [b"rate limit reached" in reply for reply in replies] == [False, False, False, True]
    usage = roster.accounts["a"].usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (3, 7 + 5 + 6, 0)


@pytest.mark.full
def test_a_client_that_leaves_aborts_its_inputs(embedder):
    before = embedder.llm.stats.computed_tokens
    with embedder.post_without_reading("/v1/embeddings", {"input": ["word " * 200] * 2000}):
        wait_until(lambda: embedder.llm.stats.computed_tokens > before)
    wait_until(lambda: is_idle(embedder.llm))
    assert embedder.llm.stats.computed_tokens - before < 40_000


@pytest.mark.full
async def test_a_request_fails_with_its_engine_and_the_next_engine_gives_the_same_vector(tmp_path):
    write_encoder(tmp_path)
    llm = AsyncLLM(EngineConfig(model=str(tmp_path), threads=1))
    try:
        before = await llm.embed(["abc"])
        os.kill(llm.pid, signal.SIGKILL)
        with pytest.raises(EngineDeadError):
            await llm.embed(["abc"])
        while not llm.metrics.totals.engine_restarts:
            await asyncio.sleep(0.01)
        assert ((await llm.embed(["abc"])).vectors == before.vectors).all()
    finally:
        llm.shutdown()


@pytest.mark.full
def test_langchain_finds_the_nearest_text_through_both_protocols(embedder, vectors):
    command = [langchain_environment() / "bin/python", Path(__file__).with_name("langchain_client.py")]
    environment = os.environ | {"LANGSMITH_TRACING": "false"}
    answers = json.loads(subprocess.check_output([*command, embedder.url, QUERY, *TEXTS], env=environment))
    assert [answer["nearest"] for answer in answers] == [TEXTS[1]] * 2
    np.testing.assert_allclose([answer["vectors"] for answer in answers], [vectors] * 2, atol=1e-6)


@pytest.mark.full
def test_fastchats_gateway_embeds_through_us(tmp_path, vectors):
    port = free_port()
    address = ["--controller-address", f"http://127.0.0.1:{port}"]
    with (
        program("controller", tmp_path, port=port) as controller,
        program("openai_api_server", tmp_path, *address) as gateway,
        serve_command(MINILM, "--served-model-name", "test", "--threads", 1, *address),
    ):
        wait_until(lambda: listed_models(controller) == ["test"])
        np.testing.assert_allclose(embed(gateway, TEXTS), vectors, atol=1e-6)
