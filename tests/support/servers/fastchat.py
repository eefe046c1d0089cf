"""FastChat's own controller and OpenAI gateway."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

from tests.support.servers.peers import fastchat_environment
from tests.support.servers.server import Server, free_port, wait_until


@contextmanager
def program(name, scratch, *flags, port=None):
    server = Server(port or free_port())
    command = [fastchat_environment() / "bin/python", "-m", f"fastchat.serve.{name}", *flags]
    command += ["--host", "127.0.0.1", "--port", str(server.port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}  # it keeps logs in its folder
    with subprocess.Popen(command, cwd=scratch, env=os.environ | {"LOGDIR": str(scratch)}, **quiet) as process:
        try:
            wait_until(lambda: process.poll() is not None or _listens(server.port))
            assert process.poll() is None, f"{name} did not start: see {scratch}"
            yield server
        finally:
            process.kill()  # the controller has a thread that never ends


def listed_models(controller):
    return controller.post("/list_models", {})[1]["models"]


def render(conv, conversations):
    """The prompts that FastChat's own code makes of a worker's `conv` and lists of messages."""
    command = [fastchat_environment() / "bin/python", "-c", _RENDER]
    result = subprocess.run(command, input=json.dumps([conv, conversations]), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


_RENDER = """
import json, sys
from fastchat.conversation import Conversation
fields, conversations = json.load(sys.stdin)
prompts = []
for messages in conversations:
    conv = Conversation(**fields).copy()
    for message in [*messages, {"role": "assistant", "content": None}]:
        if message["role"] == "system":
            conv.set_system_message(message["content"])
        else:
            conv.append_message(conv.roles[message["role"] == "assistant"], message["content"])
    prompts.append(conv.get_prompt())
print(json.dumps(prompts))
"""
