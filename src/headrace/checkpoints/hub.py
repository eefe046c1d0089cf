"""Finds a model in the Hugging Face cache, or downloads it there.

Importing huggingface_hub takes time and memory, so the cache is read by its documented layout and the library is
imported only to download.
"""

import os
from fnmatch import fnmatch
from pathlib import Path

from headrace.checkpoints.layout import WEIGHTS, WEIGHTS_INDEX, gguf_models, gguf_parts, weight_files
from headrace.errors import CheckpointError

_REQUIRED_FILES = ("config.json", "tokenizer.json")
_OPTIONAL_FILES = (
    "generation_config.json",
    "quant*_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    WEIGHTS_INDEX,
)


def find_in_cache(repo: str, tag: str, revision: str | None, cache: str | None) -> Path | None:
    """The model's folder, or with a `tag` its GGUF file, if all of it is in the cache."""
    root = _cache_root(cache) / f"models--{repo.replace('/', '--')}"
    revision = revision or "main"
    reference = root / "refs" / revision
    snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    if tag:
        models = gguf_models([str(path) for path in snapshot.rglob("*.gguf")], tag)
        return models[0] if models and all(part.exists() for part in gguf_parts(models[0])) else None
    try:
        needed = [snapshot / name for name in _REQUIRED_FILES] + weight_files(snapshot)
    except CheckpointError:
        return None
    return snapshot if all(path.exists() for path in needed) else None


def download(repo: str, tag: str, revision: str | None, cache: str | None) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub as hub

    def fetch(names: list[str]) -> Path:
        return Path(hub.snapshot_download(repo, revision=revision, cache_dir=_cache_root(cache), allow_patterns=names))

    try:
        names = hub.list_repo_files(repo, revision=revision)
        if tag or (gguf_models(names) and not _has_safetensors(names)):
            model = _choose_gguf(repo, tag, names)
            return fetch([str(part) for part in gguf_parts(model)]) / model
        _check_files(repo, names)
        # Weights come last, so that a cache which has them has all the rest.
        small = [name for name in names if any(fnmatch(name, wanted) for wanted in _REQUIRED_FILES + _OPTIONAL_FILES)]
        folder = fetch(small)
        if WEIGHTS in names:
            return fetch([WEIGHTS])
        return fetch([path.name for path in weight_files(folder)] if WEIGHTS_INDEX in names else ["*.safetensors"])
    except CheckpointError:
        raise
    except Exception as error:  # the library lets its HTTP client's errors through, and has changed clients
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{repo} is not on this machine and cannot be downloaded: {cause}") from None


def _cache_root(chosen: str | None) -> Path:
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = chosen or setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(root)).expanduser()


def _choose_gguf(repo: str, tag: str, names: list[str]) -> Path:
    everything, matches = gguf_models(names), gguf_models(names, tag)
    if not everything:
        raise CheckpointError(f"{repo} has no GGUF files; leave out `:{tag}`")
    if not matches or (not tag and len(everything) > 1):
        listing = ", ".join(model.name for model in everything)
        raise CheckpointError(f"{repo} has {listing}; name one by its type, as in `{repo}:Q4_K_M`")
    return matches[0]


def _check_files(repo: str, names: list[str]) -> None:
    for name in _REQUIRED_FILES:
        if name not in names:
            raise CheckpointError(f"{repo} has no {name}")
    if not _has_safetensors(names):
        raise CheckpointError(f"{repo} has no safetensors weights; pickled ones can run code and are not loaded")


def _has_safetensors(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in names)
