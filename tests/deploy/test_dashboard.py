"""A real Prometheus scrapes the server as deploy/prometheus.yaml says, and answers the dashboard's queries."""

import json
import math
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.backends.scripted import BACKEND
from tests.support.servers.peers import prometheus_program
from tests.support.servers.server import ROOT, Server, free_port, serve_command, wait_until

pytestmark = pytest.mark.full

DASHBOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


class Prometheus(Server):
    def ask(self, path, parameters):
        status, body = self.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.ask("query", {"query": query})["result"]]

    def is_ready(self):
        try:
            return self.request("GET", "/-/ready")[0] == 200
        except ConnectionError:
            return False

    def wait_for_new_scrapes(self):
        count = 'count_over_time(up{job="headrace"}[1h])'
        before = sum(self.values(count))
        wait_until(lambda: sum(self.values(count)) >= before + 2, seconds=120)


@contextmanager
def scraping(server, key, folder):
    """With a second job, "keyless", which is the same but for its key."""
    config = yaml.safe_load((ROOT / "deploy/prometheus.yaml").read_text())
    (job,) = config["scrape_configs"]
    job["scrape_interval"] = "1s"
    job["static_configs"][0]["targets"] = [f"127.0.0.1:{server.port}"]
    keyless = {name: value for name, value in job.items() if name != "authorization"}
    config["scrape_configs"].append(keyless | {"job_name": "keyless"})
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / job["authorization"]["credentials_file"]).write_text(f"{key}\n")

    prometheus = Prometheus(free_port())
    command = [
        prometheus_program(),
        "--config.file=prometheus.yaml",
        f"--web.listen-address=127.0.0.1:{prometheus.port}",
    ]
    with subprocess.Popen(command, cwd=folder) as process, prometheus.client:
        try:
            wait_until(prometheus.is_ready, seconds=120)
            yield prometheus
        finally:
            process.terminate()


def send_traffic(server):
    """Returns the statuses. The bulk tenant's second request is past its quota."""
    body = {"prompt": "The same prompt each time", "max_tokens": 4}
    keys = ("operator-key", "bulk-key", "bulk-key")
    return {server.request("POST", "/v1/completions", body, {"authorization": f"Bearer {key}"})[0] for key in keys}


def chosen_values(prometheus):
    """What Grafana offers in each of the dashboard's menus."""
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = variable["query"].removeprefix("label_values(").removesuffix(")").split(", ")
            (choices[variable["name"]],) = prometheus.ask(f"label/{label}/values", {"match[]": metric})
    return choices


def test_every_query_of_the_dashboard_returns_data(script, tenants_file, tmp_path):
    script.say("ok", "ok", "ok", "ok")
    flags = ["--backend", BACKEND, "--tenants", tenants_file, "--served-model-name", "test", "--access-log", "off"]
    with serve_command(script.folder, *flags) as server, scraping(server, "operator-key", tmp_path) as prometheus:
        for _ in range(2):  # a rate needs a counter to be seen, and then to grow
            assert send_traffic(server) == {200, 429}
            prometheus.wait_for_new_scrapes()
        assert prometheus.values('up{job="headrace"}') == [1]
        assert prometheus.values('up{job="keyless"}') == [0]

        chosen = chosen_values(prometheus)
        assert chosen == {"instance": f"127.0.0.1:{server.port}", "model": "test"}
        for variables in (chosen, dict.fromkeys(chosen, ".*")):
            for query in QUERIES:
                for name, value in (variables | {"__rate_interval": "10m"}).items():
                    query = query.replace(f"${name}", value)
                assert any(map(math.isfinite, prometheus.values(query))), query
