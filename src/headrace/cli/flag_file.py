"""The YAML file that `--config` names, as the flags that it stands for."""

import json
from typing import TYPE_CHECKING

from headrace.cli.files import read_text
from headrace.cli.flag_names import FlagNames
from headrace.errors import ConfigError
from headrace.limits import MAX_JSON_DEPTH

if TYPE_CHECKING:
    from yaml import Node, SafeLoader

_GUARDS = ("--api-key", "--allowed-origins", "--allowed-methods", "--allowed-headers", "--ssl-")  # absent means open

# With every alias written out.
_MOST_VALUES = 10_000
_MOST_CHARACTERS = 16 << 20


def read_flags(path: str, names: FlagNames) -> list[str]:
    import yaml

    text = read_text(path, "--config")
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"--config: {path} is not valid YAML: line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"--config: {path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ConfigError(f"--config: {path} is nested more than {MAX_JSON_DEPTH} deep") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in root.value):
        raise ConfigError(f"--config: {path} must have a line such as `port: 8000` for each flag")
    _check_size(root, path)

    flags: dict[str, list[str]] = {}
    for key, node in root.value:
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


def _check_size(root: "Node", path: str) -> None:
    """An alias costs nothing to write, but is copied each time that it is used."""
    values = 0
    characters = 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node.value, str):
            characters += len(node.value)
        else:
            children = [part for item in node.value for part in (item if isinstance(item, tuple) else [item])]
            values += len(children)
            pending += [(child, depth + 1) for child in children]
        if depth > MAX_JSON_DEPTH:
            raise ConfigError(f"--config: {path} is nested more than {MAX_JSON_DEPTH} deep")
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise ConfigError(f"--config: {path} has over {_MOST_VALUES:,} values or 16 MiB, counting its aliases")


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
