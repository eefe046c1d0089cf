"""The entry point."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from headrace import __version__
from headrace.cli.flags.names import FlagNames
from headrace.cli.flags.spelling import plain_words
from headrace.errors import HeadraceError

# Each is a module or a package in this one, with `add_arguments` and `run`. Only the chosen one is imported.
_COMMANDS = {
    "serve": "Serve models over HTTP.",
    "chat": "Chat with a model in the terminal.",
    "pull": "Download models, or their newest versions.",
    "list": "List the models on this machine.",
    "ps": "List the models that a server has loaded.",
    "run-batch": "Answer a file of requests in OpenAI's batch format.",
    "classify": "Label the rows of a file, learning from examples.",
    "bench": "Measure a server under load.",
    "doctor": "Find out why a server is slow.",
    "collect-env": "Describe this machine, for a bug report.",
    "triton-backend": "Install headrace as a back end of Triton Inference Server.",
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="headrace", description="An LLM inference server.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = import_module(f"headrace.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, argv=argv[1:])
            argv = [name, *plain_words(argv[1:], FlagNames(command))]
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    _reopen_closed_streams()
    if sys.platform == "win32":
        print("headrace: error: Windows is not supported: use WSL", file=sys.stderr)
        return 1
    logging.basicConfig(format="%(message)s")
    logging.getLogger("headrace").setLevel(logging.INFO)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the kernels
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        status: int | None = args.run(args)
        sys.stdout.flush()
    except HeadraceError as error:
        print(f"headrace: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `headrace collect-env | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would raise it again
        return 141
    return status or 0


def _reopen_closed_streams() -> None:
    """A service manager may start us without one. The first socket would then take its place, and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest that is free, which is the stream's own
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))
