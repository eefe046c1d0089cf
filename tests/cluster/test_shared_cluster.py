"""A cluster that someone else runs, as KubeRay does: `serve deploy` on it, and `--ray-address`."""

import http.client
import json
import re
import secrets
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from headrace.cluster.connection import PRIVATE
from tests.support.servers import replicas
from tests.support.servers.replicas import AUTH, KEY, START_SECONDS, by_replica, until
from tests.support.servers.seeing import call
from tests.support.servers.server import HEADRACE, ROOT, Server, free_port, serve_command

BIN = Path(sys.executable).parent
ROUND_ROBIN = {"request_router_class": "ray.serve.experimental.round_robin_router:RoundRobinRouter"}
PREFIX = "/llm"
TIMING = {  # on a busy machine, Ray would give up on a proxy that is still starting
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
}
RUNNING = "vllm:num_requests_running"


class Cluster(NamedTuple):
    pid: int
    address: str
    dashboard: str


@pytest.fixture(scope="module")
def cluster(ray_home):
    # The dashboard asks the clouds' metadata addresses where it runs, unless it finds a cluster launcher's file.
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}")
    # With reporting off, a cluster from `ray start` still reports that it is off, unless it has nowhere to.
    environment = PRIVATE | {"RAY_USAGE_STATS_REPORT_URL": "", "RAY_AUTH_TOKEN": secrets.token_hex()} | TIMING
    port, dashboard_port = free_port(), free_port()
    command = [
        *(BIN / "ray", "start", "--head", "--block", "--no-monitor", "--num-cpus=4", '--resources={"TPU": 0}'),
        *(f"--port={port}", f"--dashboard-port={dashboard_port}", f"--ray-client-server-port={free_port()}"),
        *("--dashboard-agent-listen-port=0", f"--object-store-memory={100 << 20}"),
        *("--min-worker-port=0", "--max-worker-port=0"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with subprocess.Popen(command, cwd=ROOT) as head:
            try:
                started = ray_home / "ray" / "ray_current_cluster"
                until(lambda: started.exists() or head.poll() is not None, START_SECONDS)
                assert head.poll() is None
                yield Cluster(head.pid, f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}")
            finally:
                processes = replicas.family(head.pid)
                head.terminate()
    until(lambda: not replicas.living(processes), START_SECONDS)


@pytest.fixture(scope="module")
def deployed(cluster, tiny_folder, ray_home):
    """The manual's file, with our model, and with Ray's round robin in place of our router."""
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/replicas.md").read_text(), re.DOTALL)[1])
    server = Server(free_port())
    config["http_options"] = {"host": "127.0.0.1", "port": server.port}
    config["applications"][0] |= {
        "route_prefix": PREFIX,
        "args": {"model": str(tiny_folder), "open_worker_routes": True, **replicas.SETTINGS},
        "deployments": [{"name": "Replica", "request_router_config": ROUND_ROBIN}],
    }
    (ray_home / "serve.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([BIN / "serve", "deploy", ray_home / "serve.yaml", "--address", cluster.dashboard], check=True)

    def is_up():
        try:
            return len(by_replica(server, RUNNING, PREFIX)) == 2
        except (ConnectionError, TimeoutError):  # the proxy holds a request until there is a replica
            return False

    until(is_up, START_SECONDS)
    with server.client:
        server.client.base_url, server.client.api_key = f"{server.url}{PREFIX}/v1", KEY
        yield server


def test_round_robin_takes_far_less_than_nine_tenths_from_the_cache(deployed):
    assert 0.4 < replicas.share_from_cache(deployed.client) < 0.75


def test_the_application_has_keys_and_health(deployed, cluster):
    assert deployed.request("GET", f"{PREFIX}/health")[0] == 200
    assert deployed.request("GET", f"{PREFIX}/api/tags")[0] == 401
    assert deployed.request("GET", f"{PREFIX}/api/tags", headers=AUTH)[0] == 200
    assert deployed.request("GET", f"{PREFIX}/metrics")[0] == 401
    assert replicas.beyond_loopback(replicas.family(cluster.pid)) == []


def test_the_application_has_the_page_and_one_request_id(deployed):
    assert "<title>" in call(deployed, PREFIX, accept="text/html").text
    overview = call(deployed, f"{PREFIX}/overview?findings", authorization=AUTH["authorization"], x_request_id="one")
    assert overview.headers.get_list("x-request-id") == ["one"]
    assert [tenant["name"] for tenant in overview.json()["tenants"]] == ["key-1"]
    assert len(overview.json()["engines"]) == 2


def test_the_applications_open_routes_are_closed_to_other_sites(deployed):
    asked = [{}, {"host": "other.example"}, {"origin": "https://other.example"}]
    assert [deployed.request("POST", f"{PREFIX}/model_details", headers=each)[0] for each in asked] == [200, 403, 403]


def test_the_application_streams_and_a_client_that_leaves_aborts_its_request(deployed):
    body = {"prompt": "a", "stream": True, "min_tokens": 3000, "max_tokens": 3000}
    connection = http.client.HTTPConnection("127.0.0.1", deployed.port)
    connection.request("POST", f"{PREFIX}/v1/completions", json.dumps(body), AUTH)
    with connection.getresponse() as response:
        assert response.readline().startswith(b"data: {")
        assert by_replica(deployed, RUNNING, PREFIX).total() == 1
    connection.close()
    until(lambda: by_replica(deployed, "vllm:request_success_total", PREFIX, finished_reason="abort").total() == 1)


def test_a_server_that_joins_takes_its_replica_away_and_leaves_the_rest(deployed, cluster, tiny_folder):
    others = replicas.engines(cluster.pid)
    with serve_command(tiny_folder, *replicas.flags(data_parallel_size=1, ray_address=cluster.address)) as server:
        assert server.request("POST", "/v1/completions", {"prompt": "a", "max_tokens": 1}, AUTH)[0] == 200
        assert len(replicas.engines(cluster.pid)) == len(others) + 1
        server.process.terminate()
        assert server.process.wait(START_SECONDS) == 0
    until(lambda: replicas.engines(cluster.pid) == others)
    assert deployed.request("GET", f"{PREFIX}/health")[0] == 200


def test_a_model_that_does_not_load_is_reported_by_its_cause(deployed, cluster, tmp_path):
    command = [*HEADRACE, "serve", tmp_path, "--port", "0", "--threads", "1", "--ray-address", cluster.address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
    assert result.returncode == 1
    assert re.search(rf"^headrace: error: .*{re.escape(str(tmp_path))}", result.stderr, re.MULTILINE)
