"""The native kernels, built for the best instruction set that this CPU has. kernels.pyi lists them."""

import os
from importlib import import_module

from headrace.errors import ConfigError

_active = import_module("headrace.backends.cpu._kernels_portable")


def select(name: str | None = None) -> str:
    global _active
    supported = _active.supported_instruction_sets()
    name = name or os.environ.get("HEADRACE_ISA") or supported[0]
    if name not in supported:
        raise ConfigError(f"HEADRACE_ISA is {name!r}, but this CPU runs only {', '.join(supported)}")
    _active = import_module(f"headrace.backends.cpu._kernels_{name}")
    return name


def __getattr__(name: str) -> object:
    return getattr(_active, name)
