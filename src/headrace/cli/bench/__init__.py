"""`headrace bench`."""

from headrace.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
