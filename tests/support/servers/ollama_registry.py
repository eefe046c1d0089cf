"""A registry of Ollama's kind on loopback. Like the real one, it redirects to where a layer's bytes are."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockRegistry:
    def __init__(self):
        self.host = None
        self.manifests = {}  # "namespace/model:tag": value
        self.blobs = {}  # digest: content
        self.break_after = None  # each reply of a layer ends after this many bytes
        self.stall_after = None  # each reply of a layer waits for `go_on` after this many bytes
        self.go_on = threading.Event()
        self.serves_ranges = True
        self.sent_bytes = 0

    def publish(self, name, **layers):
        """Each layer is bytes or text. Gives the name to pull it by."""
        listed = [self._layer(content, f"application/vnd.ollama.image.{kind}") for kind, content in layers.items()]
        config = json.dumps({"model_format": "gguf", "model_family": "llama", "architecture": "amd64", "os": "linux"})
        self.manifests[f"library/{name}:latest"] = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": self._layer(config, "application/vnd.docker.container.image.v1+json"),
            "layers": listed,
        }
        return f"{self.host}/library/{name}"

    def _layer(self, content, media_type):
        content = content.encode() if isinstance(content, str) else content
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self.blobs[digest] = content
        return {"mediaType": media_type, "digest": digest, "size": len(content)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server.registry
        manifest = re.fullmatch(r"/v2/(.+)/manifests/(.+)", self.path)
        blob = re.fullmatch(r"/v2/.+/blobs/(.+)", self.path)
        digest = self.path.removeprefix("/storage/")
        with suppress(ConnectionError):
            if manifest and f"{manifest[1]}:{manifest[2]}" in registry.manifests:
                body = json.dumps(registry.manifests[f"{manifest[1]}:{manifest[2]}"]).encode()
                self._start(200, len(body))
                self.wfile.write(body)
            elif blob:
                self._start(307, 0, Location=f"/storage/{blob[1]}")
            elif digest in registry.blobs:
                self._send(registry, registry.blobs[digest])
            else:
                self._start(404, 0)

    def _send(self, registry, data):
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")) if registry.serves_ranges else None
        data = data[int(asked[1]) :] if asked else data
        self._start(206 if asked else 200, len(data))
        stall_after = registry.stall_after
        first = data[: registry.break_after or stall_after]
        registry.sent_bytes += len(first)
        self.wfile.write(first)
        if stall_after and len(first) < len(data):
            registry.go_on.wait()

    def _start(self, status, length, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_registry():
    registry = MockRegistry()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.registry = registry
        registry.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield registry
        finally:
            registry.go_on.set()
            server.shutdown()
