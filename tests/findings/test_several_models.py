"""Each model of a server is judged by its own counters, and named."""

from headrace.cli.main import main
from headrace.config import EngineConfig
from headrace.engine.messages import Ready
from headrace.findings.diagnose import diagnose_server
from headrace.metrics.prometheus import EngineCollector, render
from headrace.metrics.recorder import Recorder
from headrace.metrics.snapshot import Snapshot
from tests.support.servers.mock_server import mock_server


def served(requests, queue_seconds=0.0, **settings):
    """Each request has taken a second."""
    recorder = Recorder(EngineConfig(model="m", **settings), Ready(1000, 10_000, ""))
    recorder.histograms["e2e_request_latency_seconds"].observe(1.0, requests)
    recorder.histograms["request_queue_time_seconds"].observe(queue_seconds, requests)
    recorder.totals.prompt_tokens = 10 * requests
    return recorder


def cramped():
    recorder = served(10, queue_seconds=0.9, max_num_seqs=2)
    recorder.totals.shortage_seconds["max_num_seqs"] = 5
    return recorder


def page(**recorders):
    collectors = [EngineCollector(recorder, name) for name, recorder in recorders.items()]
    return render(family for collector in collectors for family in collector.collect()).decode()


def problems(metrics, earlier=""):
    evidence = Snapshot.parse(metrics, b"").evidence_since(Snapshot.parse(earlier, b""))
    return [finding for finding in diagnose_server(evidence) if finding.kind == "problem"]


def test_a_busy_model_does_not_hide_the_queue_of_a_quiet_one(capsys):
    with mock_server(pages={"/metrics": page(quiet=cramped(), busy=served(1000), unused=served(0))}) as mock:
        assert main(["doctor", mock.url]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "'busy': 1,000 requests since the server started: 10,000 tokens in" in said
    assert "'unused': 0 requests since the server started are too few" in said
    assert "PROBLEM: 'quiet': Requests wait in the queue for a place. A request waits 0.90 s of its 1.00 s" in said
    assert "Only 2 may run at once." in said
    assert said.count("PROBLEM") == 1


def test_a_model_that_was_alone_before_is_judged_from_then_on():
    assert problems(page(first=cramped(), second=served(10)), earlier=page(first=cramped())) == []


def test_losses_name_their_model():
    losing = cramped()
    losing.totals.refused["max_ttft"] = 4
    losing.totals.finished.update(abort=9, error=1)
    refusals, aborts, failures, _ = problems(page(busy=served(1000), losing=losing))
    assert refusals.detail.startswith("By model: 4 of 'losing'.")
    assert "Requests for 'losing' spent 90% of their time waiting for a place" in aborts.detail
    assert failures.headline == "'losing': Answers ended in an error."


def test_only_the_models_that_wait_to_be_loaded_again_are_called_swapped():
    swapped = served(5)
    swapped.totals.unloads["idle"] = 4
    swapped.totals.wait_seconds["model"] = 15
    loaded_once = served(5)
    loaded_once.totals.wait_seconds["model"] = 15
    (finding,) = problems(page(busy=served(1000), swapped=swapped, loaded_once=loaded_once))
    assert "to load: 75% for 'swapped'. " in finding.detail
