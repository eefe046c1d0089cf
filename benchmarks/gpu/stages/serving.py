"""`headrace serve --load-format dummy`, measured over HTTP by `headrace bench`."""

import io
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.gpu.setting import Row, Setting
from benchmarks.gpu.step_shapes import MAX_MODEL_LEN
from benchmarks.gpu.workloads import Level, levels, write_model
from headrace.cli.main import main as headrace

FIGURES = (
    "request_throughput",
    "output_throughput",
    "median_ttft_ms",
    "median_tpot_ms",
    "total_input_tokens",
    "total_cached_tokens",
    "failures",
)


def serve_7b(setting: Setting) -> Iterator[Row]:
    return _measure(setting, "qwen2-7b", setting.qwen2_7b)


def serve_72b(setting: Setting) -> Iterator[Row]:
    return _measure(setting, "qwen2-72b-int4", setting.qwen2_72b_int4)


def _measure(setting: Setting, name: str, shape: dict[str, Any]) -> Iterator[Row]:
    folder = write_model(setting.scratch / name, shape)
    began = time.monotonic()
    with _server(setting, folder) as url:
        yield {"name": "start", "seconds": time.monotonic() - began}
        _bench(url, Level("intent", clients=2, requests=2, output_tokens=2), folder)  # a warm-up
        for level in levels(setting):
            figures = _bench(url, level, folder)
            is_whole = figures["total_output_tokens"] == level.requests * level.output_tokens
            yield {"name": level.name, **{key: figures[key] for key in FIGURES}, "passed": is_whole}


@contextmanager
def _server(setting: Setting, folder: Path) -> Iterator[str]:
    """Yields its URL."""
    command = [sys.executable, "-m", "headrace", "serve", str(folder), "--load-format=dummy", "--backend=torch"]
    command += [f"--device={setting.device}", f"--max-model-len={MAX_MODEL_LEN}", "--host=127.0.0.1", "--port=0"]
    command += setting.choose([], ["--threads=1", "--kv-cache-memory-bytes=8M"])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = _await_url(server)
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield url
        finally:
            server.terminate()
            server.wait()


def _await_url(server: subprocess.Popen[str]) -> str:
    line = ""
    for line in server.stderr:
        sys.stderr.write(line)
        started = re.search(r"Serving .* at (http://127\.0\.0\.1:\d+)", line)
        if started:
            return started[1]
    raise RuntimeError(f"the server did not start: {line}")


def _bench(url: str, level: Level, folder: Path) -> Row:
    result = folder / "result.json"
    result.unlink(missing_ok=True)
    arguments = ["bench", f"--base-url={url}", f"--dataset-name={level.workload}", "--no-findings"]
    arguments += [f"--max-concurrency={level.clients}", f"--num-prompts={level.requests}"]
    arguments += [f"--output-len={level.output_tokens}", f"--result-dir={folder}", f"--result-filename={result.name}"]
    with redirect_stdout(io.StringIO()):
        headrace(arguments)
    return json.loads(result.read_text())
