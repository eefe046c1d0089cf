"""vLLM's other ways to write a flag: shortened, with underscores, with a dotted key, or in a YAML file."""

import argparse
import json
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from headrace.cli.flags.foreign import json_or_text
from headrace.cli.flags.names import FlagNames
from headrace.cli.flags.yaml_file import FlagFile, read_flags
from headrace.errors import ConfigError
from headrace.limits import MAX_JSON_DEPTH

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<keys>[\w.+-]+))?(?:=(?P<value>.*))?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O([0-9])")
_TRUTH = {"true": True, "false": False}


def plain_words(argv: Sequence[str], names: FlagNames) -> list[str]:
    """The command line as argparse reads it. What a `--config` file adds goes first, unless the line has it too."""
    words = _respell(argv, names)
    return _overridden(_respell(_flag_file(words, names).common, names), words)


def words_by_model(argv: Sequence[str], names: FlagNames) -> dict[str, tuple[list[str], list[str]]]:
    """For each model that the file has flags for: those alone, and the whole line with them."""
    words = _respell(argv, names)
    file = _flag_file(words, names)
    common = _respell(file.common, names)
    own = {name: _respell(flags, names) for name, flags in file.by_model.items()}
    return {name: (flags, _overridden(_overridden(common, flags), words)) for name, flags in own.items()}


def _flag_file(words: Sequence[str], names: FlagNames) -> FlagFile:
    path = _config_file(words) if names.knows("--config") else None
    return FlagFile([], {}) if path is None else read_flags(path, names)


def _overridden(words: list[str], stronger: list[str]) -> list[str]:
    given = {_setting(word) for word in stronger}
    return [word for word in words if _setting(word) not in given] + stronger


def _respell(argv: Sequence[str], names: FlagNames) -> list[str]:
    """`--a_b` becomes `--a-b`, `--switch false` becomes `--no-switch`, and `--a.b 1` becomes `--a={"b": 1}`."""
    words: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = deque(argv)
    while rest and rest[0] != "--":
        word = rest.popleft()
        if level := _OPTIMIZATION_LEVEL.fullmatch(word):
            word = f"-O={level[1]}"
        parts = _FLAG.fullmatch(word)
        if not parts:
            words.append(word)
            continue
        flag = names.full_name(parts["name"])
        value = parts["value"]
        if parts["keys"]:
            if value is None:
                value = rest.popleft() if rest else ""
            objects[flag] = _merged(objects.get(flag, {}), _nested(flag, parts["keys"], value))
            value = json.dumps(objects[flag])
        if names.is_switch(flag):
            if value is None and rest and rest[0].lower() in _TRUTH:
                value = rest.popleft()
            if value is not None and value.lower() in _TRUTH:
                flag = flag if _TRUTH[value.lower()] else names.opposite(flag)
                value = None
        words.append(flag if value is None else f"{flag}={value}")
    return [*words, *rest]


def _nested(flag: str, dotted_keys: str, text: str) -> dict[str, Any]:
    """A key that ends in `+` takes a list, divided by commas."""
    *outer_keys, last_key = dotted_keys.removesuffix("+").split(".")
    if len(outer_keys) >= MAX_JSON_DEPTH:
        raise ConfigError(f"{flag} has keys more than {MAX_JSON_DEPTH} deep")
    fields = {last_key: text.split(",") if dotted_keys.endswith("+") else json_or_text(text)}
    for key in reversed(outer_keys):
        fields = {key: fields}
    return fields


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Objects within them are merged too, and lists joined."""
    result = dict(first)
    for key, value in second.items():
        earlier = result.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict):
            result[key] = _merged(earlier, value)
        elif isinstance(earlier, list) and isinstance(value, list):
            result[key] = earlier + value
        else:
            result[key] = value
    return result


def _config_file(words: Sequence[str]) -> str | None:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?", action="append", default=[])
    paths: list[str | None] = finder.parse_known_args(words)[0].config
    if len(paths) > 1:
        raise ConfigError("--config is given twice: put all the flags in one file")
    return paths[0] if paths else None


def _setting(word: str) -> str:
    return word.partition("=")[0].replace("--no-", "--", 1)
