"""The YAML file that `--config` names, as the flags that it stands for."""

import json
from typing import TYPE_CHECKING

from headrace.cli.files import read_text
from headrace.errors import ConfigError

if TYPE_CHECKING:
    from yaml import Node, SafeLoader

_GUARDS = ("--api-key", "--allowed-origins", "--allowed-methods", "--allowed-headers", "--ssl-")  # absent means open


def read_flags(path: str) -> list[str]:
    import yaml

    try:
        loader = yaml.SafeLoader(read_text(path, "--config"))
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"--config: {path} must have a line such as `port: 8000` for each flag")
        flags: dict[str, list[str]] = {}
        for key, node in root.value:
            flag = "--" + str(key.value).lstrip("-").replace("_", "-")
            place = f"--config: {path}, line {key.start_mark.line + 1}: {flag[2:]}"
            if flag in flags:
                raise ConfigError(f"{place} is given twice; for several values write a list, as in [a, b]")
            flags[flag] = _words(flag, node, loader)
            if not flags[flag] and flag.startswith(_GUARDS):
                raise ConfigError(f"{place} is empty, which would guard nothing: give it a value or remove the line")
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"--config: {path} is not valid YAML: {' '.join(str(error).split())}") from None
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
        return [flag if loader.construct_document(node) else f"--no-{flag[2:]}".replace("no-no-", "", 1)]
    if kind not in ("str", "int", "float", "timestamp"):
        raise ValueError(f"the tag {node.tag} is not supported")
    return [f"{flag}={node.value}"]
