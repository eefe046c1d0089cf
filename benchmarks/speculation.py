"""One greedy stream with and without speculation. All servers stay up, and each prompt goes to each in turn.

python -m benchmarks.speculation
python -m benchmarks.speculation --llama-cpp
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.race.sides import LlamaCpp, as_gguf
from benchmarks.serving import run, serving
from benchmarks.speculation_prompts import PROMPTS
from headrace.bench.job import Job
from tests.support.servers.peers import llama_server_program
from tests.support.servers.server import HEADRACE, REAL_MODEL

MAX_TOKENS = 400  # no answer should reach it


def headrace_commands(args):
    serve = [*HEADRACE, "serve", args.model]
    return {"off": [*serve, "--no-speculation"], "lookup": serve, "draft": [*serve, "--spec-model", args.draft]}


def llama_cpp_commands(args):
    """Its lookup would otherwise wait for a match of 12 tokens, and then draft 48."""
    model, draft = (name if name.endswith(".gguf") else as_gguf(name) for name in (args.model, args.draft))
    serve = LlamaCpp(args.llama_server or llama_server_program(), model).command("--parallel 1 --ctx-size 1024")
    sizes = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "4"]
    return {
        "off": serve,
        "lookup": [*serve, "--spec-type", "ngram-simple", *sizes],
        "draft": [*serve, "--spec-type", "draft-simple", "--model-draft", draft],
    }


def ask(url, prompt):
    (outcome,) = run(url, [Job.of(prompt, MAX_TOKENS)], sampling={"temperature": 0})
    if outcome.output_tokens >= MAX_TOKENS:
        raise SystemExit(f"the answer did not end by itself: {prompt}")
    return outcome


def rates(outcomes):
    """Tokens a second from the first token on, and with the prompts' time."""
    tokens = sum(outcome.output_tokens for outcome in outcomes)
    seconds = sum(outcome.ended - outcome.sent for outcome in outcomes)
    waiting = sum(outcome.ttft for outcome in outcomes)
    return (tokens - len(outcomes)) / (seconds - waiting), tokens / seconds


def report(kind, answers):
    """Returns how many answers speculation changed."""
    plain = answers["off"]
    plain_writing, plain_whole = rates(plain)
    print(f"{kind}: {sum(outcome.output_tokens for outcome in plain)} tokens, {plain_writing:.1f} a second without")
    changed = 0
    for name in ("lookup", "draft"):
        writing, whole = rates(answers[name])
        same = sum(
            "".join(one.pieces) == "".join(other.pieces) for one, other in zip(answers[name], plain, strict=True)
        )
        changed += len(plain) - same
        ratios = f"{writing / plain_writing:.2f} times from the first token, {whole / plain_whole:.2f} with the prompt"
        print(f"  {name}: {ratios}; {same} of {len(plain)} answers are the same", flush=True)
    return changed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=REAL_MODEL)
    parser.add_argument("--kinds", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--prompts", type=int, default=8, help="of each kind")
    parser.add_argument("--llama-cpp", action="store_true", help="measure it in place of headrace, in Q8_0 or as given")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM", help="likewise, but not the races' build")
    args = parser.parse_args()
    is_ours = not (args.llama_cpp or args.llama_server)
    commands = headrace_commands(args) if is_ours else llama_cpp_commands(args)
    changed = 0
    with ExitStack() as stack:
        urls = {name: stack.enter_context(serving(command)) for name, command in commands.items()}
        for url in urls.values():
            ask(url, "Say hello.")
        for kind in args.kinds:
            answers = {name: [] for name in urls}
            for prompt in PROMPTS[kind][: args.prompts]:
                for name, url in urls.items():
                    answers[name].append(ask(url, prompt))
            changed += report(kind, answers)
    if changed and is_ours:
        raise SystemExit(f"speculation changed {changed} answers")


if __name__ == "__main__":
    main()
