"""The YAML file that `--tenants` names. No error quotes a value, since any may be a key."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from headrace.errors import ConfigError
from headrace.tenants import ANONYMOUS, Tenant, Terms
from headrace.tenants.roster import Member, hash_key
from headrace.yaml_files import read_yaml

T = TypeVar("T")

VERSION = 1
_LEAST_SHARE = 0.01
_MOST_SHARE = 1000
_TOP_FIELDS = ("version", "tenants")
_FIELDS = (
    "keys",
    "operator",
    "share",
    "priorities",
    "max_running",
    "max_waiting",
    "requests_per_minute",
    "tokens_per_minute",
)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAME = re.compile(r"\w[\w .-]{0,63}")
_FIELD_LIKE = re.compile(r"[a-z_]{1,24}")
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$[A-Z_][A-Z0-9_]*")
_HASH_PREFIX = "sha256:"


class _WrongError(Exception):
    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_tenants(path: str | Path) -> list[Member]:
    root = read_yaml(path, "--tenants")
    if root is None:
        raise ConfigError(f"--tenants: {path} is empty")
    try:
        return _members(root)
    except _WrongError as error:
        raise ConfigError(f"--tenants: {path}, {error}") from None


def _members(root: Node) -> list[Member]:
    problem = f"the file must have `version: {VERSION}` and `tenants:`"
    top = _entries(root, problem, _as_field)
    if "version" in top and _text(top["version"]) != str(VERSION):
        raise _WrongError(top["version"], f"version must be {VERSION}, the only one that this headrace reads")
    if "version" not in top or "tenants" not in top:
        raise _WrongError(root, problem)
    _refuse_unknown(top, _TOP_FIELDS)

    problem = "tenants must have a line `NAME:` for each tenant, with its fields below it"
    entries = _entries(top["tenants"], problem, str.strip)
    if not entries:
        raise _WrongError(top["tenants"], problem)
    owners: dict[bytes, str] = {}
    return [_member(name, node, owners) for name, node in entries.items()]


def _member(name: str, node: Node, owners: dict[bytes, str]) -> Member:
    """`owners` has the tenant of each key so far."""
    if not _NAME.fullmatch(name):
        raise _WrongError(node, "a tenant's name is up to 64 letters, digits, spaces, dots, dashes and underscores")
    if name == ANONYMOUS.name:
        raise _WrongError(node, f"the name {name} is kept for callers without a key")
    if _as_field(name) in _FIELDS and not isinstance(node, MappingNode):
        raise _WrongError(node, f"{name} must be indented below a tenant's name")
    fields = {} if _is_null(node) else _entries(node, "a tenant must have fields, such as `keys: [KEY]`", _as_field)
    _refuse_unknown(fields, _FIELDS)

    def read(field: str, convert: Callable[[Node, str], T]) -> T | None:
        return convert(fields[field], field) if field in fields else None

    key_hashes = []
    for key in _items(fields["keys"]) if "keys" in fields else ():
        key_hash = _key_hash(key)
        if owners.setdefault(key_hash, name) != name:
            raise _WrongError(key, f"{name} has a key that {owners[key_hash]} has too")
        key_hashes.append(key_hash)
    tenant = Tenant(
        name,
        is_operator=bool(read("operator", _truth)),
        terms=Terms(read("share", _share) or 1.0, read("max_running", _count), read("max_waiting", _count)),
        priorities=read("priorities", _range),
        requests_per_minute=read("requests_per_minute", _count),
        tokens_per_minute=read("tokens_per_minute", _count),
    )
    return Member(tenant, key_hashes)


def _entries(node: Node, problem: str, spell: Callable[[str], str]) -> dict[str, Node]:
    """A mapping, with what it takes from others by `<<`."""
    if not isinstance(node, MappingNode):
        raise _WrongError(node, problem)
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, value in node.value:
        name = spell(_text(key))
        if name == "<<":
            for other in _items(value):
                merged = _entries(other, problem, spell) | merged
        elif name in own:
            raise _WrongError(key, f"{_mention(name)} is given twice")
        else:
            own[name] = value
    return merged | own


def _refuse_unknown(entries: dict[str, Node], known: Sequence[str]) -> None:
    for name, node in entries.items():
        if name not in known:
            raise _WrongError(node, f"{_mention(name)} is unknown: the fields here are {', '.join(known)}")


def _key_hash(node: Node) -> bytes:
    key = _text(node)
    if key.lower().startswith(_HASH_PREFIX):
        digits = key[len(_HASH_PREFIX) :]
        if not re.fullmatch("[0-9a-fA-F]{64}", digits):
            raise _WrongError(node, f"a key's hash is {_HASH_PREFIX} and 64 hexadecimal digits")
        if bytes.fromhex(digits) == hash_key(""):
            raise _WrongError(node, "this is the hash of an empty key")
        return bytes.fromhex(digits)
    if not key or _is_null(node) or not key.isprintable() or " " in key:
        raise _WrongError(node, "a key is one word; for several write a list, as in [a, b]")
    if _PLACEHOLDER.fullmatch(key):
        raise _WrongError(node, "a key looks like a variable, and none is filled in")
    return hash_key(key)


def _truth(node: Node, field: str) -> bool:
    word = _text(node).lower()
    if word not in _TRUTHS:
        raise _WrongError(node, f"{field} must be true or false")
    return _TRUTHS[word]


def _share(node: Node, field: str) -> float:
    text = _text(node)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not _LEAST_SHARE <= float(text) <= _MOST_SHARE:
        raise _WrongError(node, f"{field} must be a number from {_LEAST_SHARE} to {_MOST_SHARE}")
    return float(text)


def _count(node: Node, field: str) -> int:
    digits = _text(node).replace("_", "")
    if not re.fullmatch("[0-9]{1,15}", digits) or not int(digits):
        raise _WrongError(node, f"{field} must be a whole number of at least 1; leave it out for no limit")
    return int(digits)


def _range(node: Node, field: str) -> tuple[int, int]:
    """One number allows only itself."""
    texts = [_text(item) for item in _items(node)]
    if len(texts) not in (1, 2) or not all(re.fullmatch("[-+]?[0-9]{1,9}", text) for text in texts):
        raise _WrongError(node, f"{field} must be the two ends of a range, as in [0, 10]")
    numbers = [int(text) for text in texts]
    return min(numbers), max(numbers)


def _items(node: Node) -> list[Node]:
    if isinstance(node, SequenceNode):
        return list(node.value)
    return [] if _is_null(node) else [node]


def _text(node: Node) -> str:
    """As it was typed: YAML would read the key 0123 as 83."""
    return str(node.value).strip() if isinstance(node, ScalarNode) else ""


def _is_null(node: Node) -> bool:
    return node.tag.endswith(":null")


def _as_field(name: str) -> str:
    """A field in any letter case, and with dashes as in a flag. Any other name stays as it is."""
    field = name.lower().replace("-", "_")
    return field if field in (*_TOP_FIELDS, *_FIELDS) else name


def _mention(name: str) -> str:
    """A key that has slipped into a name's place must not reach the log."""
    return name if _FIELD_LIKE.fullmatch(name) else "this name"
