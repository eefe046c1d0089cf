"""`--lora-modules`: the models that it adds to the registry."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from headrace.errors import ConfigError, InvalidRequestError
from headrace.registry import Model
from headrace.registry.adapters import adapter_model, choose_base

_Text = Annotated[str, msgspec.Meta(min_length=1)]


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: _Text
    path: _Text
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # the tensors say so themselves


def adapter_models(values: Sequence[str] | None, bases: Sequence[Model]) -> list[Model]:
    """None is read yet."""
    models = []
    for module in [_read(value) for value in values or () if value]:
        try:
            base = choose_base(bases, module.base_model_name)
        except InvalidRequestError as error:
            raise ConfigError(f"--lora-modules: {module.name}: {error if bases else 'name its MODEL'}") from None
        models.append(adapter_model(base, [module.name], module.path))
    return models


def _read(value: str) -> _Module:
    try:
        if value.lstrip().startswith("{"):
            return msgspec.json.decode(value, type=_Module)
        name, _, path = value.partition("=")
        return msgspec.convert({"name": name, "path": path}, _Module)
    except (msgspec.DecodeError, UnicodeError):
        forms = "NAME=PATH, or JSON with a name, a path and perhaps a base_model_name"
        raise ConfigError(f"--lora-modules takes {forms}, not {value[:200]!r}") from None
