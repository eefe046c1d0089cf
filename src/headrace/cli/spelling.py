"""vLLM's other ways to write a flag: with underscores, with a dotted key, or in a YAML file."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from headrace.cli.flag_file import read_flags

_FLAG = re.compile(r"(?P<name>--[\w-]+|-cc)(?:\.(?P<keys>[\w.-]+))?(?P<value>=.*)?", re.DOTALL)


def respell(argv: Sequence[str]) -> list[str]:
    """`--a_b` becomes `--a-b`, and `--a.b 1` becomes `--a={"b": 1}`."""
    words, rest = [], iter(argv)
    for word in rest:
        if flag := _FLAG.fullmatch(word):
            word = flag["name"].replace("_", "-") + (flag["value"] or "")
            if flag["keys"]:
                name, _, text = word.partition("=")
                value: object = text if flag["value"] else next(rest, "")
                with suppress(ValueError):
                    value = json.loads(str(value))
                nested = reduce(lambda inner, key: {key: inner}, reversed(flag["keys"].split(".")), value)
                word = f"{name}={json.dumps(nested)}"
        words.append(word)
    return words


def with_config_file(argv: list[str]) -> list[str]:
    """Put the flags from the file that `--config` names before the others, but for those that the others give."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?")
    if (path := finder.parse_known_args(argv)[0].config) is None:
        return argv
    given = {_setting(word) for word in argv}
    return respell([word for word in read_flags(path) if _setting(word) not in given]) + argv


def _setting(word: str) -> str:
    return word.partition("=")[0].replace("--no-", "--", 1)
