"""YAML from users' files, as nodes: they keep each value as it was typed, and its line."""

from pathlib import Path
from typing import TYPE_CHECKING

from headrace.errors import ConfigError
from headrace.limits import MAX_JSON_DEPTH
from headrace.text_files import UnreadableFileError, read_text_file

if TYPE_CHECKING:
    from yaml import Node

# With every alias written out.
_MOST_VALUES = 10_000
_MOST_CHARACTERS = 16 << 20


def read_yaml(path: str | Path, flag: str) -> "Node | None":
    """None for a file that holds nothing. Every error begins with the flag that named the file."""
    import yaml

    try:
        text = read_text_file(Path(path))
    except UnreadableFileError as error:
        raise ConfigError(f"{flag}: {error}") from None
    place = f"{flag}: {path}"
    try:
        root = yaml.SafeLoader(text).get_single_node()
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{place} is not valid YAML: line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{place} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ConfigError(f"{place} is nested more than {MAX_JSON_DEPTH} deep") from None
    if root is not None:
        _check_size(root, place)
    return root


def _check_size(root: "Node", place: str) -> None:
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
            raise ConfigError(f"{place} is nested more than {MAX_JSON_DEPTH} deep")
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise ConfigError(f"{place} has over {_MOST_VALUES:,} values or 16 MiB, counting its aliases")
