"""Flags that a command takes only because vLLM has them."""

import argparse
from collections.abc import Mapping
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.settings.foreign import Foreign, Takes, as_flag
from headrace.text.bounded_json import load_json


def add_foreign_flags(parser: argparse.ArgumentParser, table: Mapping[str, Foreign]) -> None:
    """Adds those of `table` that the parser lacks. The ones that are given collect in `args.foreign`, by flag."""
    parser.set_defaults(foreign={})
    for name, setting in table.items():
        flag = as_flag(name)
        if flag in parser._option_string_actions:
            continue
        flags = [flag, f"--no-{flag[2:]}"] if setting.takes is Takes.NOTHING else [flag]
        nargs = _NARGS[setting.takes]
        parser.add_argument(*flags, action=_Collect, nargs=nargs, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def json_or_text(text: str) -> object:
    try:
        return load_json(text, "the value")
    except (InvalidRequestError, UnicodeError):
        return text


_NARGS: dict[Takes, Any] = {Takes.NOTHING: 0, Takes.ONE: None, Takes.SEVERAL: "+"}


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        flag = self.option_strings[0]
        if isinstance(values, str):
            value = json_or_text(values)
        elif values:
            value = [*namespace.foreign.get(flag, ()), *values]
        else:
            value = option_string == flag  # and not its `--no-` form
        namespace.foreign = namespace.foreign | {flag: value}
