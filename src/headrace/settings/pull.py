"""Downloads a model, or its newest version, by name. A name never stands for a path here."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from headrace.checkpoints import ollama
from headrace.checkpoints.hub.cache import RepoCache
from headrace.checkpoints.hub.request import Report, Request
from headrace.checkpoints.ollama import OllamaName, find_in_ollama
from headrace.checkpoints.ollama_pull import pull_from_registry
from headrace.errors import CheckpointError, InvalidRequestError

_PART = r"\w[\w.-]{0,95}"
_NAME = re.compile(
    rf"((?P<scheme>https?)://)?(((?P<host>\w[\w.-]{{0,252}}(:\d{{1,5}})?)/)?(?P<owner>{_PART})/)?"
    rf"(?P<model>{_PART})(:(?P<tag>{_PART}))?",
    re.ASCII,
)
_HUB_HOSTS = ("hf.co", "huggingface.co")


class Pull(NamedTuple):
    name: str
    insecure: bool = False  # a registry is asked over plain HTTP
    revision: str | None = None
    download_dir: str | None = None
    token: str | None = None

    def check(self) -> None:
        """Raises InvalidRequestError for a name that no server need be asked about."""
        self._parts()

    def run(self, report: Report) -> None:
        """Blocks. `owner/model` is the hub's, unless Ollama's store has it or the hub does not."""
        parts = self._parts()
        host = (parts["host"] or "").lower()
        owner = parts["owner"] or "library"
        tag = parts["tag"] or "latest"
        name = OllamaName(host or ollama.DEFAULT_HOST, owner, parts["model"], tag)
        is_hubs = host in _HUB_HOSTS or self.revision is not None
        may_be_hubs = not host and owner != "library" and not find_in_ollama(name.full)
        if is_hubs or may_be_hubs:
            self._from_hub(name, report, or_registry=not is_hubs)
        else:
            pull_from_registry(name, self.insecure, report)

    def _parts(self) -> re.Match[str]:
        parts = _NAME.fullmatch(self.name)
        if parts is None:
            examples = "HuggingFaceTB/SmolLM2-135M-Instruct or qwen3:0.6b"
            raise InvalidRequestError(f"{self.name[:200]!r} is not a model's name such as {examples}", "model")
        if parts["scheme"] == "http" and not self.insecure:
            raise InvalidRequestError("a pull over plain HTTP has to be marked as insecure", "insecure")
        return parts

    def _from_hub(self, name: OllamaName, report: Report, or_registry: bool) -> None:
        # Imported late: they load the hub's library, which reads this setting as it loads.
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        from headrace.checkpoints.hub.download import download
        from headrace.checkpoints.hub.remote import HubError, NoRepositoryError

        repo = f"{name.namespace}/{name.model}"
        tag = "" if name.tag == "latest" else name.tag
        request = Request(repo, tag, self.revision or "main", True, self.token, report)
        try:
            download(request, RepoCache(repo, request.revision, self.download_dir), _check_can_run, has_copy=False)
        except (HubError, OSError) as error:
            failure = f"{repo} cannot be pulled from the hub: {error}"
            if not (or_registry and isinstance(error, NoRepositoryError)):
                raise CheckpointError(failure) from None
            try:
                pull_from_registry(name, self.insecure, report)
            except CheckpointError as second:
                raise CheckpointError(f"{failure}; and {second}") from None


def _check_can_run(outline: Path) -> None:
    from headrace.models.load import outline_model  # late, as it loads NumPy

    outline_model(outline)
