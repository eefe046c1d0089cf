"""Follows a page as its reader would, in a folder of its own, but on free loopback ports and with a small model."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.support.servers.peers import fastchat_environment, ollama_program
from tests.support.servers.server import REAL_MODEL, free_port, wait_until

LARGER_MODELS = (
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-4.0-350m",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen/Qwen2-7B-Instruct-GGUF:Q4_K_M",
    "llama3.2",
)
PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=localhost:)|(?<=port ))\d+")
SERVER = re.compile(r"headrace serve|python -m fastchat\.serve\.\w+")
CLIENT = re.compile(r"headrace (bench|doctor|ps)")
START_SECONDS = 300  # it may download a model


class Terminal:
    def __init__(self, folder):
        self._folder = folder
        self._ports = defaultdict(free_port)  # in place of those on the page
        self._servers = {}  # by program
        (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "CURL_HOME": str(folder),
            "LOGDIR": str(folder),  # FastChat's
            "OLLAMA_HOST": f"127.0.0.1:{self._ports['11434']}",
            "OLLAMA_MODELS": str(folder / "ollama"),
        }

    def follow(self, example):
        if example.kind == "file":
            (self._folder / example.file).write_text(example.text)
        elif example.kind == "sh" and (program := SERVER.match(example.text)):
            self._start(program[0], example.text)
        else:
            self._run(example)

    def close(self):
        for program in list(self._servers):
            self._stop(program)

    def _run(self, example):
        has_address = PORT.search(example.text)
        assert has_address or not CLIENT.match(example.text), "with no address it would call whatever is on port 8000"
        if has_address and not self._servers:  # the page says "with a server running"
            self._start("headrace serve", f"headrace serve {REAL_MODEL}")
        text = self._adapted(example.text)
        if example.kind == "python":
            command = [sys.executable, "-c", text]
        else:  # variables last from one command to the next
            command = ["sh", "-ac", f"touch .env; . ./.env; {text}\nstatus=$?; export -p > .env; exit $status"]
        result = subprocess.run(
            command, cwd=self._folder, env=self._environment, input="Hello\n", capture_output=True, text=True
        )
        print(f"$ {text}\n{result.stdout[:1500]}{result.stderr[-1500:]}")
        assert result.returncode == 0, f"{text}\n{result.stdout}{result.stderr}"

    def _start(self, program, text):
        """It takes the place of the page's last one."""
        self._stop(program)
        if "--port" not in text:
            text = text.replace(program, f"{program} --port 8000")
        words = shlex.split(self._adapted(text), comments=True)
        port = int(words[words.index("--port") + 1])
        print(f"$ {shlex.join(words)}")
        process = self._servers[program] = subprocess.Popen(words, cwd=self._folder, env=self._environment)
        is_ready = _is_healthy if program == "headrace serve" else _listens
        wait_until(lambda: process.poll() is not None or is_ready(port), START_SECONDS)
        assert process.poll() is None, f"{text} did not start"

    def _stop(self, program):
        if process := self._servers.pop(program, None):
            if program == "headrace serve":
                process.terminate()
            else:
                process.kill()  # FastChat's controller has a thread that never ends
            process.wait()

    def _adapted(self, text):
        for model in LARGER_MODELS:
            text = text.replace(model, REAL_MODEL)
        text = PORT.sub(lambda port: str(self._ports[port[0]]), text)
        text = text.replace("0.0.0.0", "127.0.0.1").replace("/opt/tritonserver", "tritonserver")
        if text.startswith("python -m fastchat"):
            return text.replace("python", str(fastchat_environment() / "bin/python"), 1)
        if text.startswith("ollama "):
            return text.replace("ollama", str(ollama_program()), 1)
        return text


def _listens(port):
    time.sleep(0.1)  # whoever asks is waiting for a server that needs the cores
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _is_healthy(port):
    if not _listens(port):
        return False
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
