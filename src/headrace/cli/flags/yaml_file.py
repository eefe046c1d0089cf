"""The YAML file that `--config` names, as the flags that it stands for."""

import json
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from headrace.cli.flags.names import FlagNames
from headrace.errors import ConfigError
from headrace.text_files import at_home
from headrace.yaml_files import read_yaml

if TYPE_CHECKING:
    from yaml import Node, SafeLoader

# Without these a server is open.
_GUARDS = ("--api-key", "--tenants", "--allowed-origins", "--allowed-methods", "--allowed-headers", "--ssl-")
_VERSIONS = ("1", "2")  # the second has `models:`

_read_once = cache(read_yaml)  # a pipe, as in `--config <(...)`, has nothing for a second reading


class FlagFile(NamedTuple):
    common: list[str]
    by_model: dict[str, list[str]]


def read_flags(path: str, names: FlagNames) -> FlagFile:
    common = []
    by_model: dict[str, list[str]] = {}
    read = _read_once if _is_pipe(path) else read_yaml
    root = read(path, "--config")
    for key, node in _entries(root, f"{path} must have a line such as `port: 8000` for each flag"):
        place = f"{path}, line {key.start_mark.line + 1}"
        match key.value.strip():
            case "version" if node.value not in _VERSIONS:
                raise ConfigError(f"--config: {place}: this headrace reads versions {' and '.join(_VERSIONS)}")
            case "version":
                pass
            case "models":
                for name, own in _entries(node, f"{place}: under `models:` write each one's name, with a colon"):
                    if name.value in by_model:
                        raise ConfigError(f"--config: {place}: the model {name.value} is given twice")
                    entries = _entries(own, f"{place}: under {name.value} write a line such as `seed: 1` for each flag")
                    by_model[name.value] = _flags(entries, path, names)
            case _:
                common.append((key, node))
    return FlagFile(_flags(common, path, names), by_model)


def _is_pipe(path: str) -> bool:
    try:
        return at_home(path).is_fifo()
    except OSError:  # reading it will say why
        return False


def _entries(node: "Node | None", complaint: str) -> list[tuple["Node", "Node"]]:
    import yaml

    if node is None or node.tag.endswith(":null"):
        return []
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in node.value):
        raise ConfigError(f"--config: {complaint}")
    return list(node.value)


def _flags(entries: list[tuple["Node", "Node"]], path: str, names: FlagNames) -> list[str]:
    import yaml

    loader = yaml.SafeLoader("")
    flags: dict[str, list[str]] = {}
    for key, node in entries:
        flag = names.full_name("--" + key.value.strip().lstrip("-"))
        place = f"--config: {path}, line {key.start_mark.line + 1}: {flag[2:]}"
        if flag in flags:
            raise ConfigError(f"{place} is given twice; for several values write a list, as in [a, b]")
        try:
            words = _words(flag, node, loader)
        except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError):  # each type fails in its own way
            raise ConfigError(f"{place} is not valid YAML: a value does not fit its tag, or a key is a list") from None
        if not words and flag.startswith(_GUARDS):
            raise ConfigError(f"{place} is empty, which would guard nothing: give it a value or remove the line")
        if words and flag == "--config":
            raise ConfigError(f"{place} cannot name another file")
        if len(words) > 1 and names.keeps_one_value(flag):
            raise ConfigError(f"{place} takes one value, not a list")
        flags[flag] = words
    return [word for words in flags.values() for word in words]


def _words(flag: str, node: "Node", loader: "SafeLoader") -> list[str]:
    """A value goes on as it was typed: YAML would read the key 0123 as 83, and the name 1.10 as 1.1."""
    kind = node.tag.rpartition(":")[2]
    if kind == "null":
        return []
    if kind == "seq":
        return [word for item in node.value for word in _words(flag, item, loader)]
    if kind == "map":
        return [f"{flag}={json.dumps(loader.construct_document(node), default=str)}"]
    if kind == "bool":
        return [flag if loader.construct_document(node) else FlagNames.opposite(flag)]
    if kind not in ("str", "int", "float", "timestamp") or not isinstance(node.value, str):
        raise ValueError(node.tag)
    return [f"{flag}={node.value}"]
