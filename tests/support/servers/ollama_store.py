"""Ollama's store of models, written by hand or by Ollama's own server."""

import hashlib
import json
import os
import subprocess
from contextlib import contextmanager, suppress

from tests.support.servers.peers import ollama_program
from tests.support.servers.server import Server, free_port, wait_until


def add_to_store(store, name, config=None, **layers):
    """Each layer is bytes, text, or a value to store as JSON."""

    def blob(content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"digest": f"sha256:{digest}"}

    listed = [blob(content) | {"mediaType": f"application/vnd.ollama.image.{kind}"} for kind, content in layers.items()]
    manifest = store / "manifests/host/library" / name / "latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"config": blob(config or {}), "layers": listed}))


@contextmanager
def real_ollama(home):
    """Ollama's own server, whose store is `home / "store"`. Its `create` takes a name and a Modelfile's text."""

    def is_up():
        with suppress(OSError):
            return server.request("GET", "/")[0] == 200

    def create(name, modelfile):
        (home / "Modelfile").write_text(modelfile)
        subprocess.run([program, "create", name], cwd=home, env=variables, check=True, capture_output=True)

    program = ollama_program()
    server = Server(free_port())
    server.create = create
    own = {"OLLAMA_HOST": server.url, "OLLAMA_MODELS": str(home / "store"), "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    variables = os.environ | own
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "serve"], env=variables, **quiet) as process:
        try:
            wait_until(is_up)
            yield server
        finally:
            process.terminate()
