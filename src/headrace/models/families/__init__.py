"""Each file here is one family of models, and defines `FAMILY`."""

import importlib
import pkgutil

from headrace.models.family import Family

FAMILIES: list[Family] = [
    importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)
]
