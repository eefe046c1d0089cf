"""The back ends that generate nothing, against tiny encoders."""

import json

import pytest

from headrace.metrics.snapshot import Series, Snapshot
from tests.support.models.tiny_encoders import write_encoder
from tests.support.servers.server import serve_command

TEXTS = ["mill", "weir", "gate", "race", "pond"]
ROUTES = {
    "openai-embeddings": "/v1/embeddings",
    "vllm-rerank": "/v1/rerank",
    "vllm-score": "/v1/score",
    "vllm-classify": "/classify",
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    write_encoder(folder / "embeds", max_position_embeddings=2048)
    write_encoder(folder / "classifies", labels=["no", "yes"])
    with serve_command(
        folder / "embeds", folder / "classifies", "--served-model-name", "embeds", "classifies"
    ) as server:
        yield server


def metrics(server):
    return server.request("GET", "/metrics")[1].decode()


def prompt_tokens(server):
    return Snapshot.parse(metrics(server), b"").values[Series("vllm:prompt_tokens_total")]


@pytest.mark.parametrize("backend", ROUTES)
def test_each_sends_its_inputs_in_batches_and_reads_the_servers_counts(bench, encoders, tmp_path, backend):
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    model = "classifies" if backend == "vllm-classify" else "embeds"
    before = prompt_tokens(encoders)
    flags = f"--backend {backend} --model {model} --num-prompts 5 --random-batch-size 2 --keep-cache"
    figures = bench(encoders.url, flags, "--dataset-path", tmp_path / "texts.jsonl").figures
    assert (figures["completed"], figures["total_output_tokens"], figures["estimated_requests"]) == (3, 0, 0)
    assert figures["total_input_tokens"] == prompt_tokens(encoders) - before >= 5 * len("mill")
    counted = f'http_requests_total{{method="POST",model_name="{model}",route="{ROUTES[backend]}",status="200"}} 3.0'
    assert counted in metrics(encoders)


def test_an_encoder_is_not_told_to_reuse_its_prefixes(bench, encoders):
    run = bench(encoders.url, "--backend openai-embeddings --num-prompts 8 --max-concurrency 1 --random-prefix-len 100")
    assert "It is bound by its inputs." in run.out
    assert "No problem was found." in run.out


def test_loads_that_cannot_be_compared_are_refused(bench, encoders):
    run = bench(f"{encoders.url},{encoders.url}", "--backend openai openai-embeddings")
    assert run.status != 0 and "cannot be compared" in run.err
