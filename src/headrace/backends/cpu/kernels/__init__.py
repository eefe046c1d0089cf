"""The native kernels, built for the best instruction set that this CPU has. The stubs here list them."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from headrace.errors import ConfigError

_HOME = "headrace.backends.cpu"  # where the build puts them
_REMEDY = "run `pip install .` in headrace's folder, which builds them all"


def _is_built(name: str) -> bool:
    return find_spec(f"{_HOME}._kernels_{name}") is not None


def _load(name: str) -> ModuleType:
    if not _is_built(name):
        raise ConfigError(f"the kernels for {name} were not built: {_REMEDY}")
    return import_module(f"{_HOME}._kernels_{name}")


def _fastest() -> str:
    supported = supported_instruction_sets()
    return next(filter(_is_built, supported), supported[0])


def supported_instruction_sets() -> list[str]:
    # Only these two modules load on every CPU. A build for one machine has the second.
    detector = "_kernels_portable" if _is_built("portable") else "_cpu_features"
    names: list[str] = import_module(f"{_HOME}.{detector}").supported_instruction_sets()
    return names


def select(name: str | None = None) -> str:
    global _active
    supported = supported_instruction_sets()
    name = name or os.environ.get("HEADRACE_ISA") or _fastest()
    if name not in supported:
        raise ConfigError(f"HEADRACE_ISA is {name!r}, but this CPU runs only {', '.join(supported)}")
    _active = _load(name)
    return name


def __getattr__(name: str) -> object:
    return getattr(_active, name)


_active = _load("portable" if _is_built("portable") else _fastest())
