"""One greedy stream with and without speculation. All servers stay up, and each prompt goes to each in turn.

python -m benchmarks.speculation
python -m benchmarks.speculation --llama-server PROGRAM --model LARGE.gguf --draft SMALL.gguf
"""

import argparse
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from benchmarks.speculation_prompts import PROMPTS
from tests.support.servers.server import HEADRACE, Server, free_port

MAX_TOKENS = 400  # no answer should reach it


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float
    writing_seconds: float  # from the first token on


def headrace_commands(args):
    serve = [*HEADRACE, "serve", args.model, "--served-model-name", "test"]
    return {"off": [*serve, "--no-speculation"], "lookup": serve, "draft": [*serve, "--spec-model", args.draft]}


def llama_cpp_commands(args):
    serve = [args.llama_server, "-m", args.model, "-t", str(len(os.sched_getaffinity(0))), "-np", "1", "-c", "1024"]
    sizes = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "4"]
    return {
        "off": serve,
        "lookup": [*serve, "--spec-type", "ngram-simple", *sizes],
        "draft": [*serve, "--spec-type", "draft-simple", "-md", args.draft],
    }


@contextmanager
def serving(command):
    server = Server(free_port())
    full = [*command, "--host", "127.0.0.1", "--port", str(server.port)]
    with subprocess.Popen(full, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_healthy(server):
                if process.poll() is not None:
                    raise SystemExit(f"did not start: {' '.join(full)}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def is_healthy(server):
    with suppress(OSError):
        return server.request("GET", "/health")[0] == 200
    return False


def ask(server, prompt):
    began = time.perf_counter()
    first = None
    text = ""
    for chunk in server.client.chat.completions.create(
        model="test",
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=MAX_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first = first or time.perf_counter()
            text += chunk.choices[0].delta.content
        usage = chunk.usage
    ended = time.perf_counter()
    if usage.completion_tokens >= MAX_TOKENS:
        raise SystemExit(f"the answer did not end by itself: {prompt}")
    return Answer(text, usage.completion_tokens, ended - began, ended - first)


def report(kind, answers):
    def rates(name):
        own = answers[name]
        tokens = sum(answer.tokens for answer in own)
        writing = (tokens - len(own)) / sum(answer.writing_seconds for answer in own)
        return writing, tokens / sum(answer.seconds for answer in own)

    plain_writing, plain_whole = rates("off")
    print(f"{kind}: {sum(answer.tokens for answer in answers['off'])} tokens, {plain_writing:.1f} a second without")
    for name in ("lookup", "draft"):
        writing, whole = rates(name)
        same = sum(ours.text == plain.text for ours, plain in zip(answers[name], answers["off"], strict=True))
        ratios = f"{writing / plain_writing:.2f} times from the first token, {whole / plain_whole:.2f} with the prompt"
        print(f"  {name}: {ratios}; {same} of {len(answers[name])} answers are the same", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="measure llama.cpp in place of headrace")
    parser.add_argument("--prompts", type=int, default=8, help="of each kind")
    args = parser.parse_args()
    commands = llama_cpp_commands(args) if args.llama_server else headrace_commands(args)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for server in servers.values():
            ask(server, "Say hello.")
        for kind, prompts in PROMPTS.items():
            answers = {name: [] for name in servers}
            for prompt in prompts[: args.prompts]:
                for name, server in servers.items():
                    answers[name].append(ask(server, prompt))
            report(kind, answers)


if __name__ == "__main__":
    main()
