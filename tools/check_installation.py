"""Checks the headrace that this Python has installed: a model with random weights must answer a request.

It needs no network, and no package but headrace's own dependencies.
"""

import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

from tokenizers import Tokenizer, decoders, models

from headrace.backends.cpu import kernels

TOKENS = 5
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def write_model(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    vocabulary = {f"word{number}": number for number in range(64)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "word0"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def wait_for_url(server: subprocess.Popen[str]) -> str:
    assert server.stderr
    for line in server.stderr:
        print(line, end="")
        started = re.search(r"Serving .* at (http://[\d.:]+\d)", line)
        if started:
            return started[1]
    raise SystemExit("The server did not start.")


def check_answers(url: str) -> None:
    opener = build_opener(ProxyHandler({}))
    body = json.dumps({"prompt": "word1", "max_tokens": TOKENS}).encode()
    request = Request(f"{url}/v1/completions", body, {"content-type": "application/json"})
    assert json.load(opener.open(request, timeout=60))["usage"]["completion_tokens"] == TOKENS
    page = opener.open(Request(url, headers={"accept": "text/html"}), timeout=60)
    assert page.headers.get_content_type() == "text/html"


def main() -> None:
    program = Path(sysconfig.get_path("scripts"), "headrace")
    with TemporaryDirectory() as folder:
        write_model(Path(folder))
        command = [str(program), "serve", folder, "--load-format", "dummy", "--port", "0"]
        for instruction_set in kernels.supported_instruction_sets():
            environment = os.environ | {"HEADRACE_ISA": instruction_set}
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
                try:
                    check_answers(wait_for_url(server))
                finally:
                    server.terminate()
    print("The installation works.")


if __name__ == "__main__":
    main()
