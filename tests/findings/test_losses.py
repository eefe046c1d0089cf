"""`doctor` reports refusals and aborts, with the limit and the tenant behind them."""

from headrace.cli.main import main
from headrace.findings.diagnose import diagnose_server
from headrace.findings.evidence import Counters, Evidence, Losses, TenantCounters
from headrace.metrics.snapshot import Snapshot
from tests.support.servers.seeing import CHAT, call, three_teams
from tests.support.servers.server import is_idle, serve_in_thread, wait_until


def findings_of(counters=None, **tenants):
    return diagnose_server(Evidence(counters, losses=Losses(tenants)))


def test_doctor_names_the_quota_the_flag_and_the_tenants(script, capsys):
    with serve_in_thread(script.config(max_num_queued_reqs=1), roster=three_teams()) as server:
        for _ in range(5):
            call(server, "/v1/chat/completions", CHAT, "bulk")
        script.say_for_ever()
        with server.client.with_options(api_key="chat-key").chat.completions.create(**CHAT, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
            assert call(server, "/v1/chat/completions", CHAT, "chat").status_code == 503
        wait_until(lambda: is_idle(server.llm))
        assert main(["doctor", server.url, "--api-key", "ops-key"]) == 0
        said = " ".join(capsys.readouterr().out.split())
        assert main(["doctor", server.url, "--api-key", "ops-key", "--seconds", "0.01"]) == 0
    assert "PROBLEM: A tenant's requests_per_minute refused 3 requests. By tenant: 3 of 'bulk'." in said
    assert "PROBLEM: --max-num-queued-reqs refused 1 request. By tenant: 1 of 'chat'." in said
    assert "PROBLEM: Clients aborted 1 request. By tenant: 1 of 'chat'." in said
    assert "No problem" not in said
    assert "PROBLEM" not in capsys.readouterr().out


def test_the_tenant_that_filled_the_queue_is_named_though_another_was_refused():
    (finding,) = findings_of(bulk=TenantCounters(100, 88_000), chat=TenantCounters(100, 10_000, 0, {"max_ttft": 20}))
    assert finding.headline == "--max-ttft refused 20 requests."
    assert "20 of 'chat'" in finding.detail
    assert "The cause is 'bulk', which brought 88% of the load." in finding.detail


def test_nobody_is_blamed_for_an_even_load():
    (finding,) = findings_of(a=TenantCounters(100, 900, 0, {"max_ttft": 2}), b=TenantCounters(100, 1000))
    assert "No one tenant" in finding.detail


def test_aborts_are_traced_to_what_requests_waited_for():
    counters = Counters(3, 30, 30, 10, 9, 0, shortage_seconds={"max_num_seqs": 8, "compute": 1})
    (finding,) = findings_of(counters, bulk=TenantCounters(50, 500, 206))
    assert (finding.kind, finding.headline) == ("problem", "Clients aborted 206 requests.")
    assert "90% of their time waiting for a place (--max-num-seqs)" in finding.detail


def test_a_queue_for_adapters_places_is_blamed_on_max_loras_alone():
    causes = {"shortage_seconds": {"compute": 1}, "wait_seconds": {"adapter": 8}, "adapter_loads": 9}
    findings = findings_of(Counters(30, 300, 300, 10, 9, 0, **causes), bulk=TenantCounters(50, 500, 206))
    aborts, adapters = (finding for finding in findings if finding.topic != "bound")
    assert "waiting for a place for their adapter (--max-loras)" in aborts.detail
    assert adapters.advice.startswith("Raise --max-loras")


def test_a_few_aborts_are_no_problem():
    assert [finding.kind for finding in findings_of(chat=TenantCounters(1000, 9000, 3))] == ["fact"]


def test_a_server_without_tenants_is_judged_by_its_engines():
    page = """vllm:request_success_total{finished_reason="abort",engine="0"} 200
vllm:request_success_total{finished_reason="abort",engine="1"} 6
vllm:request_success_total{finished_reason="error",engine="1"} 2
vllm:admission_rejections_total{reason="max_num_queued_tokens"} 32
"""
    findings = diagnose_server(Snapshot.parse(page, b"").evidence_since(Snapshot()))
    assert [finding.headline for finding in findings] == [
        "--max-num-queued-tokens refused 32 requests.",
        "Clients aborted 206 requests.",
        "Answers ended in an error.",
    ]
