"""Settings that vLLM has and headrace does not act on: how each is written, and whether it may be passed over."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from headrace.errors import ConfigError


class Takes(Enum):
    """How many values follow a flag."""

    NOTHING = auto()
    ONE = auto()
    SEVERAL = auto()


class Foreign(NamedTuple):
    takes: Takes
    refusal: str = ""  # the reason, if passing it over would change the result
    is_harmless: Callable[[Any], bool] = lambda value: False  # whether a value asks for what happens anyway
    is_noted: bool = True


def ignored(takes: Takes, names: str) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), Foreign(takes))


def always_on(names: str) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), Foreign(Takes.NOTHING, is_noted=False))


def refused(takes: Takes, reason: str, *harmless: object) -> Foreign:
    return Foreign(takes, reason, harmless.__contains__)


def pass_over(table: Mapping[str, Foreign], given: Mapping[str, Any]) -> list[str]:
    """The `given` names or flags that deserve a note. Raises ConfigError for one that is refused or unknown."""
    noted = []
    for key, value in given.items():
        setting = table.get(plain_name(key))
        if setting is None:
            raise ConfigError(f"{key} is not a setting that headrace knows")
        if not setting.refusal:
            if setting.is_noted:
                noted.append(key)
        elif not (_is_unset(value) or setting.is_harmless(value)):
            raise ConfigError(f"{key} is not supported: {setting.refusal}")
    return sorted(noted, key=lambda key: (table[plain_name(key)].takes.value, key))  # switches first


def plain_name(key: str) -> str:
    """`--max-num-seqs` is `max_num_seqs`."""
    return key.lstrip("-").replace("-", "_")


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_unset(value: object) -> bool:
    if isinstance(value, list | tuple | set):
        return all(item in (None, "") for item in value)
    return value is None or value is False or value in ("", "None", {})
