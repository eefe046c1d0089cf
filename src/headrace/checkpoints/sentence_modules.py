"""The files that sentence-transformers keeps beside a model: its modules, in order, and its prompts."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec

from headrace.checkpoints.files import read_text, validate
from headrace.checkpoints.layout import WEIGHTS
from headrace.errors import CheckpointError

MODULES = "modules.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"


class _Entry(msgspec.Struct):
    type: str
    path: str = ""


class Module(NamedTuple):
    kind: str  # its class, such as "Pooling"
    folder: Path

    @property
    def config_path(self) -> Path:
        return self.folder / "config.json"


def read_modules(folder: Path) -> list[Module]:
    """Those after the model itself. There are none if the folder is not from sentence-transformers."""
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        entries = validate(json.loads(read_text(path)), list[_Entry], path)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    modules = []
    for entry in entries:
        if entry.path not in ("", ".") and not entry.path.replace("-", "").replace("_", "").isalnum():
            raise CheckpointError(f"{path} names {entry.path!r}, which is no plain folder beside it")
        kind = entry.type.rpartition(".")[2] if entry.type.startswith("sentence_transformers.") else entry.type
        modules.append(Module(kind, folder / entry.path))
    if not modules or modules[0] != Module("Transformer", folder):
        raise CheckpointError(f"{path}: the first module must be a Transformer, in the folder itself")
    return modules[1:]


def module_files(folder: Path) -> list[str]:
    """What the folder's modules.json may need beside it."""
    folders = [module.folder.relative_to(folder) for module in read_modules(folder) if module.kind != "Normalize"]
    own = [str(each / name) for each in folders if each.name for name in ("config.json", WEIGHTS)]
    return [TRANSFORMER_SETTINGS, MODEL_SETTINGS, *own]
