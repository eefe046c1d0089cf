"""The models that are served, and what Triton's routes and RPCs say of them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace import __version__
from headrace.llm.async_llm import AsyncLLM, is_healthy
from headrace.protocols.failures import UnknownModelError
from headrace.protocols.served_model import ServedModel
from headrace.protocols.triton import tensors
from headrace.protocols.triton.inference import Send, infer
from headrace.protocols.triton.request import InferRequest
from headrace.protocols.triton.statistics import Statistics

Json = dict[str, Any]

SERVER_METADATA = {
    "name": "headrace",
    "version": __version__,
    "extensions": ["model_repository", "model_configuration", "parameters", "statistics"],
}
DECOUPLED = "the model is decoupled, so it answers only generate, generate_stream and ModelStreamInfer"
FIXED_MODELS = "models cannot be loaded or unloaded while the server runs"


@dataclass(frozen=True)
class TritonModel:
    """One version of a model."""

    name: str
    version: str
    llm: AsyncLLM
    statistics: Statistics = field(default_factory=Statistics)

    async def infer(self, request: InferRequest, send: Send) -> None:
        start = time.monotonic()
        try:
            summary = await infer(self.llm, request, send)
        except BaseException:  # a cancelled request counts as failed
            self.statistics.add_failure(time.monotonic() - start)
            raise
        self.statistics.add_success(time.monotonic() - start, summary.times)

    async def is_ready(self) -> bool:
        return await is_healthy(self.llm)


class Catalog:
    """Answers have the form of Triton's JSON, whose names are also those of its protobuf messages."""

    def __init__(self, models: Iterable[TritonModel]) -> None:
        self.models = list(models)

    @classmethod
    def of(cls, model: ServedModel) -> "Catalog":
        return cls(TritonModel(name, "1", model.llm) for name in model.names)

    def find(self, name: str, version: str = "") -> TritonModel:
        """Without a version, the highest."""
        return max(self._versions(name, version), key=lambda model: int(model.version))

    async def is_ready(self, name: str | None = None, version: str = "") -> bool:
        """Without a name, whether every model is."""
        try:
            models = self.models if name is None else [self.find(name, version)]
        except UnknownModelError:
            return False
        return all([await model.is_ready() for model in models])

    def metadata(self, name: str, version: str) -> Json:
        return {
            "name": name,
            "versions": [model.version for model in self._versions(name, version)],
            "platform": "vllm",
            "inputs": tensors.as_metadata(tensors.INPUTS),
            "outputs": tensors.as_metadata(tensors.OUTPUTS),
        }

    def config(self, name: str, version: str) -> Json:
        return {
            "name": self.find(name, version).name,
            "platform": "",
            "backend": "vllm",
            "max_batch_size": 0,
            "input": tensors.config_inputs(),
            "output": tensors.config_outputs(),
            "model_transaction_policy": {"decoupled": True},
        }

    def statistics(self, name: str, version: str) -> Json:
        """Without a name, of every model."""
        models = self._versions(name, version) if name else self.models
        return {"model_stats": [{"name": m.name, "version": m.version} | m.statistics.json() for m in models]}

    async def index(self, only_ready: bool) -> list[Json]:
        states = [(model, "READY" if await model.is_ready() else "UNAVAILABLE") for model in self.models]
        return [
            {"name": model.name, "version": model.version, "state": state}
            for model, state in states
            if state == "READY" or not only_ready
        ]

    def _versions(self, name: str, version: str) -> list[TritonModel]:
        if not (named := [model for model in self.models if model.name == name]):
            served = ", ".join(dict.fromkeys(repr(model.name) for model in self.models))
            raise UnknownModelError(f"the model {name[:200]!r} does not exist: this server has {served}", "model")
        if not (found := [model for model in named if version in ("", model.version)]):
            raise UnknownModelError(f"the model {name!r} has no version {version[:20]}", "model")
        return found
