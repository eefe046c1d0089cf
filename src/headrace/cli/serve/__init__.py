"""`headrace serve`."""

from headrace.cli.serve.command import add_arguments, run

__all__ = ["add_arguments", "run"]
