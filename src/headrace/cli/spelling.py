"""vLLM's other ways to write a flag: with underscores, with a dotted key, or in a YAML file."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from headrace.cli.files import read_text
from headrace.errors import ConfigError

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
    given = {word.partition("=")[0].replace("--no-", "--", 1) for word in argv}
    flags = []
    for key, value in _read_yaml(path).items():
        flag = f"--{key}".replace("_", "-")
        if flag.replace("--no-", "--", 1) in given or value is None:
            continue
        if isinstance(value, bool):
            flags.append(flag if value else f"--no-{flag[2:]}".replace("no-no-", "", 1))
        else:
            values = value if isinstance(value, list) else [value]
            flags += [f"{flag}={json.dumps(each, default=str) if isinstance(each, dict) else each}" for each in values]
    return respell(flags) + argv


def _read_yaml(path: str) -> dict[object, object]:
    import yaml

    try:
        content = yaml.safe_load(read_text(path, "--config"))
    except yaml.YAMLError as error:
        raise ConfigError(f"--config: {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise ConfigError(f"--config: {path} must have a line such as `port: 8000` for each flag")
    return content or {}
