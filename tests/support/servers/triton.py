"""Model repositories, the real `tritonserver`, and tritonclient's gRPC stream in a form that is easy to assert on."""

import json
import os
import queue
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton_grpc

from tests.support.servers.peers import site_packages, triton_environment
from tests.support.servers.server import HEADRACE, PATIENCE_SECONDS, ROOT, Server, free_port, wait_until

CONFIG = 'backend: "vllm"\ninstance_group [{ count: 1 kind: KIND_MODEL }]\n'


def add_model(repository, name, engine_args, config=CONFIG, version=1):
    (repository / name / str(version)).mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)
    (repository / name / str(version) / "model.json").write_text(json.dumps(engine_args))


def inputs(**values):
    """A dict stands for its JSON text."""
    tensors = []
    for name, value in values.items():
        if isinstance(value, bool):
            datatype, array = "BOOL", np.array([value])
        else:
            text = json.dumps(value) if isinstance(value, dict) else value
            datatype, array = "BYTES", np.array([text], dtype=object)
        tensors.append(triton_grpc.InferInput(name, [1], datatype).set_data_from_numpy(array))
    return tensors


def events(body):
    return [json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n") if event]


class Stream:
    def __init__(self, address, headers=None, **client_options):
        self.client = triton_grpc.InferenceServerClient(address, **client_options)
        self._arrived = queue.SimpleQueue()
        self._unanswered = 0
        self.client.start_stream(lambda result, error: self._arrived.put(result or error), headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Triton loses a request whose stream is cancelled while its last response is being written. That request holds
        # its model for good, whatever the back end, so a stream that is owed nothing is closed and not cancelled.
        self.client.stop_stream(cancel_requests=self._unanswered != 0)
        self.client.close()

    def send(self, model="test", options=None, **values):
        self._unanswered += 1
        self.client.async_stream_infer(model, inputs(**values), **options or {})

    def next(self):
        """A response's tensors as lists, with its `id` and whether it is `final`. An error is raised."""
        result = self._arrived.get(timeout=PATIENCE_SECONDS)
        if isinstance(result, Exception):
            self._unanswered -= 1
            raise result
        response = result.get_response()
        assert "triton_final_response" in response.parameters
        tensors = {output.name: result.as_numpy(output.name).tolist() for output in response.outputs}
        final = response.parameters["triton_final_response"].bool_param
        if final:
            self._unanswered -= 1
        return tensors | {"id": response.id, "final": final}

    def ask(self, model="test", options=None, **values):
        self.send(model, options, **values)
        responses = [self.next()]
        while not responses[-1]["final"]:
            responses.append(self.next())
        return responses


def text_of(responses, choice=0):
    return b"".join(response["text_output"][choice] for response in responses).decode()


def pool_size_flag(threads):
    return f"--backend-config=python,thread-pool-size={threads}"


@contextmanager
def real_triton(repository, scratch, *flags):
    """`tritonserver` with headrace as its vllm back end. It has a `process`, a `log`, and `metrics` as a server."""
    environment = triton_environment()
    tree = site_packages(environment) / "pytriton/tritonserver"
    stub = tree / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
    if not (tree / "backends/python" / stub.name).exists():  # it finds its libraries by relative paths
        shutil.copy(stub, tree / "backends/python")
    subprocess.run([*HEADRACE, "triton-backend", tree / "backends/vllm"], check=True, capture_output=True)
    (site_packages(environment) / "tests.pth").write_text(f"{ROOT}\n")  # for the scripted back end

    server, grpc_port = Server(free_port()), free_port()
    server.grpc_address, server.metrics, server.log = f"127.0.0.1:{grpc_port}", Server(free_port()), scratch / "log"
    command = [tree / "bin/tritonserver", "--model-repository", repository, "--backend-directory", tree / "backends"]
    for name, port in (("http", server.port), ("grpc", grpc_port), ("metrics", server.metrics.port)):
        command += [f"--{name}-address", "127.0.0.1", f"--{name}-port", str(port)]
    variables = os.environ | {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",  # the stub takes that Python's packages
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with server.log.open("w") as log:
        server.process = subprocess.Popen(
            [*command, "--allow-gpu-metrics", "false", *flags], stdout=log, stderr=log, env=variables
        )
    try:
        wait_until(lambda: server.process.poll() is not None or "Started Metrics" in server.log.read_text(), 300)
        assert server.process.poll() is None, server.log.read_text()[-3000:]
        yield server
    finally:
        server.process.terminate()
        server.process.wait()
