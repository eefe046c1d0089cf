"""The commands and probes in deploy/, run on a loopback port with the scripted model."""

import configparser
import json
import shlex
import subprocess
from contextlib import contextmanager

import yaml

from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.server import HEADRACE, ROOT, Server, free_port, wait_until

DEPLOY = ROOT / "deploy"
COMPLETION = {"prompt": "hi", "max_tokens": 1}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def container():
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    return deployment["spec"]["template"]["spec"]["containers"][0]


def pod_command(model):
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    (entry_point,) = [line.removeprefix("ENTRYPOINT") for line in lines if line.startswith("ENTRYPOINT")]
    _, *flags = container()["args"]
    return [*json.loads(entry_point), str(model), *flags]


def unit_setting(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "headrace.service")
    return unit["Service"][name]


def run_here(command, settings_folder, port):
    arguments = [word.replace("/etc/headrace", str(settings_folder)) for word in command[1:]]
    arguments = ["127.0.0.1" if word == "0.0.0.0" else word for word in arguments]
    return [*HEADRACE, *arguments, "--backend", BACKEND, "--port", str(port)]


def status_of(server, path, headers=None):
    try:
        return server.request("GET", path, headers=headers)[0]
    except ConnectionError:
        return None


@contextmanager
def started(command, settings_folder):
    server = Server(free_port())
    with subprocess.Popen(run_here(command, settings_folder, server.port), cwd=ROOT) as server.process, server.client:
        try:
            yield server
        finally:
            server.process.terminate()


def probe(server, name):
    """As the kubelet asks: by the pod's address, and with no key."""
    return status_of(server, container()[name]["httpGet"]["path"], {"host": "10.1.2.3:8000"})


def test_the_image_does_not_serve_without_keys(script, tmp_path):
    command = run_here(pod_command(script.folder), tmp_path, 0)
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "tenants.yaml" in result.stderr


def test_a_pod_is_alive_but_not_ready_while_its_model_loads(tenants_file, tmp_path):
    model = ScriptedModel(tmp_path)
    model.load_with(load_seconds=600)
    with started(pod_command(model.folder), tenants_file.parent) as server:
        wait_until(lambda: probe(server, "livenessProbe") == 200)
        assert probe(server, "readinessProbe") == 503


def test_a_pod_becomes_ready_and_wants_a_key(script, tenants_file):
    with started(pod_command(script.folder), tenants_file.parent) as server:
        wait_until(lambda: probe(server, "readinessProbe") == 200)
        assert probe(server, "livenessProbe") == 200
        assert status_of(server, "/metrics") == 401
        assert server.request("POST", "/v1/completions", COMPLETION)[0] == 401
        assert server.request("POST", "/v1/completions", COMPLETION, bearer("bulk-key"))[0] == 200


def test_the_unit_s_reload_changes_the_keys_and_its_stop_is_clean(script, tenants_file):
    tenants_file.with_name("serve.yaml").write_text(f"model: {script.folder}\n")
    with started(shlex.split(unit_setting("ExecStart")), tenants_file.parent) as server:
        wait_until(lambda: status_of(server, "/v1/models", bearer("bulk-key")) == 200)
        tenants_file.write_text(tenants_file.read_text().replace("bulk-key", "new-key"))
        reload = unit_setting("ExecReload").replace("$MAINPID", str(server.process.pid))
        subprocess.run(reload.removeprefix("/bin/"), shell=True, check=True)  # not every machine has the program
        wait_until(lambda: status_of(server, "/v1/models", bearer("new-key")) == 200)
        assert status_of(server, "/v1/models", bearer("bulk-key")) == 401
    assert server.process.returncode == 0
