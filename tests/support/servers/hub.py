"""A Hugging Face hub on loopback, with one repository, and the faults that mirrors have."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/model"
COMMIT = "c" * 40
OTHER_COMMIT = "e" * 40


class MockHub:
    def __init__(self):
        self.url = None
        self.files = {}  # name: content
        self.commit = COMMIT  # what `main` is
        self.older = {}  # commit: files
        self.commit_of = {}  # name: the commit that is claimed for it, if not `commit`
        self.lists = {"main", "commits"}  # what it has listings for
        self.serves_commits = True
        self.serves_ranges = True
        self.absent_status = 404
        self.status = None  # of every reply
        self.is_gated = False
        self.corrupts = False  # weights arrive with their last byte changed
        self.storage_url = None  # where weights are redirected to
        self.break_after = None  # each reply of weights ends after this many bytes
        self.stall_after = None  # each reply of weights waits for `go_on` after this many bytes
        self.go_on = threading.Event()
        self.requests = []  # (method, path, headers)
        self.sent = {}  # name: bytes of its content

    def add_folder(self, folder):
        self.files |= {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    @property
    def weight_bytes_sent(self):
        return sum(count for name, count in self.sent.items() if _holds_weights(name))

    def files_at(self, revision):
        if revision == "main":
            return self.files
        known = self.older | {self.commit: self.files}
        return known.get(revision) if self.serves_commits else None


def _holds_weights(name):
    return name.endswith((".safetensors", ".gguf", ".bin"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers))
        listing = re.fullmatch(rf"/api/models/{REPO}/tree/(\w+)", path)
        file = re.fullmatch(rf"/{REPO}/resolve/(\w+)/(.+)", path)
        with suppress(ConnectionError):
            if hub.status:
                self._reply(hub.status)
            elif hub.is_gated and file:
                self._reply(401, headers={"X-Error-Code": "GatedRepo"})
            elif listing:
                self._list(hub, listing[1])
            elif file:
                self._send(hub, file[1], file[2])
            elif re.fullmatch(rf"/api/models/{REPO}(/revision/main)?", path):
                self._reply(200, json.dumps({"id": REPO, "sha": hub.commit}).encode())
            else:
                self._reply(404, headers={"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def _list(self, hub, revision):
        files = hub.files_at(revision)
        if files is None or ("main" if revision == "main" else "commits") not in hub.lists:
            return self._reply(404)
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": _etag(data)} for name, data in files.items()
        ]
        return self._reply(200, json.dumps(entries).encode())

    def _send(self, hub, revision, name):
        data = (hub.files_at(revision) or {}).get(name)
        if data is None:
            return self._reply(hub.absent_status, headers={"X-Error-Code": "EntryNotFound"})
        commit = hub.commit_of.get(name, hub.commit) if revision == "main" else revision
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_etag(data)}"'}
        if hub.storage_url and _holds_weights(name):
            return self._reply(
                302, headers=headers | {"Location": hub.storage_url + self.path, "X-Linked-Size": len(data)}
            )

        status = 200
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and hub.serves_ranges:
            first = int(asked[1])
            last = min(int(asked[2] or len(data)), len(data) - 1)
            status = 206
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
        self._start(status, len(data), headers)
        if self.command == "GET":
            self._write_content(hub, name, data)
        return None

    def _write_content(self, hub, name, data):
        if hub.corrupts and _holds_weights(name):
            data = data[:-1] + bytes([data[-1] ^ 1])
        end = (hub.break_after or hub.stall_after) if _holds_weights(name) else None
        hub.sent[name] = hub.sent.get(name, 0) + len(data[:end])
        self.wfile.write(data[:end])
        if end and hub.stall_after:
            hub.go_on.wait()

    def _reply(self, status, body=b"", headers=None):
        self._start(status, len(body), headers or {})
        if self.command == "GET":
            self.wfile.write(body)

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


def _etag(data):
    return hashlib.sha256(data).hexdigest()


@contextmanager
def serve_hub():
    hub = MockHub()
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.go_on.set()
            server.shutdown()
