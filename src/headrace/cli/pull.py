"""Download models, or their newest versions."""

import argparse
import sys
from functools import partial

from headrace.progress import Progress, progress_bar
from headrace.settings.pull import Pull


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="the hub's owner/model[:TYPE], or Ollama's model[:tag]")
    add("--revision", metavar="REV", help="the hub's branch, tag or commit")
    add("--download-dir", metavar="DIR", help="where the hub's models go (default: the Hugging Face cache)")
    add("--hf-token", metavar="TOKEN", help="for private and gated models (default: HF_TOKEN)")
    add("--insecure", action="store_true", help="ask a registry of Ollama's kind over plain HTTP")


def run(args: argparse.Namespace) -> None:
    pulls = [Pull(name, args.insecure, args.revision, args.download_dir, args.hf_token) for name in args.models]
    for pull in pulls:
        pull.check()
    for pull in pulls:
        with progress_bar(f"Pulling {pull.name}", shown=sys.stderr.isatty()) as progress:
            pull.run(partial(_show, progress, {}))
        print(f"Pulled {pull.name}")


def _show(progress: Progress, files: dict[str, tuple[int, int]], digest: str, completed: int, total: int) -> None:
    files[digest] = completed, total
    counts = list(files.values())  # other threads add to it
    progress(sum(done for done, _ in counts), sum(size for _, size in counts))
