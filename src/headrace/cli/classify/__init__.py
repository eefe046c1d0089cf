"""`headrace classify`."""

from headrace.cli.classify.command import add_arguments, run

__all__ = ["add_arguments", "run"]
