import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from headrace.metrics.load_log import INTERVAL_SECONDS
from headrace.metrics.snapshot import Snapshot
from headrace.registry import Model, Registry, Slot
from headrace.server import monitor
from headrace.server.app import create_app


@pytest.fixture
def registry(script):
    first = Slot(script.config())
    second = Slot(script.config())
    engines = [first.load(), second.load()]
    yield Registry([Model(first, ["one"]), Model(first, ["alias"]), Model(second, ["two"])])
    for llm in engines:
        llm.shutdown()


def test_metrics_diagnostics_and_the_log_cover_each_engine(registry, caplog):
    with TestClient(create_app(registry)) as client:
        for model in ("one", "alias", "two"):
            assert client.post("/v1/completions", json={"model": model, "prompt": "a"}).status_code == 200
        families = list(text_string_to_metric_families(client.get("/metrics").text))
        snapshot = Snapshot.parse(client.get("/metrics").text, client.get("/diagnostics").content)

    evidence = snapshot.evidence_since(Snapshot())
    assert (evidence.requests, evidence.counters.max_num_seqs) == (3, 256)
    models = evidence.models
    assert {name: (model.requests, len(model.prefixes)) for name, model in models.items()} == {
        "one": (2, 2),
        "two": (1, 1),
    }
    assert [snapshot.counters_of(name, Snapshot()).requests for name in ("one", "alias", "two")] == [2, 2, 1]

    assert len({family.name for family in families}) == len(families)  # or Prometheus refuses the page
    (prompts,) = (family.samples for family in families if family.name == "vllm:prompt_tokens")
    counts = {(sample.labels["model_name"], sample.labels["engine"]): sample.value for sample in prompts}
    assert counts == {("one", "0"): 2, ("two", "1"): 1}

    monitor.log_load(registry)
    caplog.set_level(logging.INFO, "headrace")
    for llm in registry.engines:
        llm.metrics.after_step(0)
        llm.metrics.after_step(INTERVAL_SECONDS)
    assert [message.partition(":")[0] for message in caplog.messages] == ["one", "two"]
