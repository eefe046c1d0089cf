"""Finds the vLLM models of a Triton model repository: MODEL/config.pbtxt and MODEL/VERSION/model.json."""

import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoints.files import read_json, read_text, validate
from headrace.errors import ConfigError

logger = logging.getLogger(__name__)

_BACKENDS = ("vllm", "headrace")
_BOOLEANS = {"true": True, "false": False}
_MESSAGE_CHARACTERS = 300
# The colon in `input: [...]` is optional, but without it protobuf cannot pass over a field that it does not know.
_NAME_BEFORE_LIST = re.compile(r"\w(?=(?:\s|#.*\n)*\[)")


class RepositoryModel(NamedTuple):
    name: str
    version: str
    file: Path
    engine_args: dict[str, Any]


def read_repository(root: Path) -> list[RepositoryModel]:
    """By name, and the versions of each from the highest down."""
    try:
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
        models = [model for folder in folders for model in _read_model(folder)]
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    if not models:
        raise ConfigError(f'{root} holds no MODEL/config.pbtxt that says backend: "vllm"')
    return models


def read_engine_args(file: Path, gpu: str | None) -> dict[str, Any]:
    """From a model.json, where a boolean may be a string. `gpu` is the one that the instance is pinned to."""
    given = read_json(file)
    if "model" not in given:
        raise ConfigError(f'{file} has no "model"')
    if gpu is not None:
        if given.get("tensor_parallel_size") not in (None, 1):
            raise ConfigError(f"{file} asks for several GPUs, so its config.pbtxt must say KIND_MODEL, not KIND_GPU")
        given["device"] = f"cuda:{gpu}"
    return {
        key: _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
        for key, value in given.items()
        if key != "served_model_name"  # in Triton the folder names the model
    }


def read_adapters(model_json: Path, engine_args: dict[str, Any]) -> dict[str, str]:
    """Where each is, by its name. A relative path is looked for beside the file first."""
    if not engine_args.get("enable_lora"):
        return {}
    file = model_json.with_name("multi_lora.json")
    sources = validate(read_json(file), dict[str, str], file)
    beside = {name: str(file.parent / source) for name, source in sources.items() if source}
    return sources | {name: path for name, path in beside.items() if os.path.exists(path)}  # noqa: PTH110


def _read_model(folder: Path) -> list[RepositoryModel]:
    file = folder / "config.pbtxt"
    config = _read_config(file) if file.exists() else None
    if config is None or config.backend not in _BACKENDS:
        logger.warning('Leaving out %s: it has no config.pbtxt that says backend: "vllm"', folder)
        return []
    present = {int(path.name): path for path in folder.iterdir() if path.is_dir() and path.name.isdecimal()}
    versions = _chosen_versions(config.version_policy, sorted(present, reverse=True))
    missing = set(versions) - present.keys()
    if missing or not versions:
        raise ConfigError(f"{folder / str(min(missing, default=1)) / 'model.json'} is missing")
    models = []
    for version in versions:
        model_json = present[version] / "model.json"
        engine_args = read_engine_args(model_json, _pinned_gpu(config))
        models.append(RepositoryModel(folder.name, str(version), model_json, engine_args))
    return models


def _read_config(file: Path) -> Any:
    from google.protobuf import text_format

    from headrace.protocols.triton.rpc.messages import ConfigFile

    text = _NAME_BEFORE_LIST.sub(r"\g<0>:", read_text(file))
    try:
        return text_format.Parse(text, ConfigFile(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ConfigError(f"{file} is not valid: {str(error)[:_MESSAGE_CHARACTERS]}") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply") from None


def _pinned_gpu(config: Any) -> str | None:
    if not config.instance_group:
        return None
    group = config.instance_group[0]
    if group.kind != group.KIND_GPU:
        return None
    return str(group.gpus[0]) if group.gpus else "0"


def _chosen_versions(policy: Any, present: list[int]) -> list[int]:
    match policy.WhichOneof("policy_choice"):
        case "specific":
            return sorted(set(policy.specific.versions), reverse=True)
        case "all":
            return present
    return present[: policy.latest.num_versions or 1]
