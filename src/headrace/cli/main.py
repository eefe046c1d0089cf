"""The entry point."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from headrace import __version__
from headrace.cli import chat, serve
from headrace.errors import HeadraceError

_COMMANDS = {"serve": serve, "chat": chat}  # each has a docstring, `add_arguments` and `run`


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace", description="An LLM inference server.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("headrace").setLevel(logging.INFO)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the kernels
    try:
        args.run(args)
    except HeadraceError as error:
        print(f"headrace: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
