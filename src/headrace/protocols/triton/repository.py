"""Finds the vLLM models of a Triton model repository: MODEL/config.pbtxt and MODEL/VERSION/model.json."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoints.files import read_json, read_text
from headrace.errors import ConfigError
from headrace.protocols.triton.pbtxt import Message, parse_pbtxt

logger = logging.getLogger(__name__)

_BACKENDS = ("vllm", "headrace")
_BOOLEANS = {"true": True, "false": False}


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


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Say which model.json a wrong setting is in."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _read_model(folder: Path) -> list[RepositoryModel]:
    file = folder / "config.pbtxt"
    config = parse_pbtxt(read_text(file), str(file)) if file.exists() else {}
    if (config.get("backend") or [None])[-1] not in _BACKENDS:
        logger.warning('Leaving out %s: it has no config.pbtxt that says backend: "vllm"', folder)
        return []
    present = {int(path.name): path for path in folder.iterdir() if path.is_dir() and path.name.isdecimal()}
    try:
        versions, gpu = _chosen_versions(config, sorted(present, reverse=True)), _pinned_gpu(config)
    except (ValueError, TypeError, AttributeError, IndexError):
        raise ConfigError(f"{file}: version_policy or instance_group does not have Triton's form") from None
    if not versions or set(versions) - present.keys():
        missing = min(set(versions) - present.keys(), default=1)
        raise ConfigError(f"{folder / str(missing) / 'model.json'} is missing")
    files = {version: present[version] / "model.json" for version in versions}
    return [RepositoryModel(folder.name, str(n), file, read_engine_args(file, gpu)) for n, file in files.items()]


def _pinned_gpu(config: Message) -> str | None:
    group = (config.get("instance_group") or [{}])[0]
    return str(int((group.get("gpus") or [0])[0])) if group.get("kind") == ["KIND_GPU"] else None


def _chosen_versions(config: Message, present: list[int]) -> list[int]:
    policy = config.get("version_policy", [{}])[-1]
    if "specific" in policy:
        return sorted(map(int, policy["specific"][-1].get("versions", ())), reverse=True)
    if "all" in policy:
        return present
    return present[: int(policy.get("latest", [{}])[-1].get("num_versions", [1])[-1])]
