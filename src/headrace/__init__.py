"""headrace: an LLM inference server whose throughput holds under concurrency."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.classify.chooser import Classification
    from headrace.errors import EngineDeadError, HeadraceError, InvalidRequestError, OverloadedError
    from headrace.learning.classifier import Classifier
    from headrace.learning.prediction import Prediction
    from headrace.llm.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
    from headrace.llm.llm import LLM
    from headrace.lora import LoRARequest
    from headrace.outputs import CompletionOutput, PoolingRequestOutput, RequestOutput
    from headrace.pooling import PoolingParams
    from headrace.sampling import RepetitionDetectionParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "Classification",
    "Classifier",
    "CompletionOutput",
    "EngineDeadError",
    "HeadraceError",
    "InvalidRequestError",
    "LoRARequest",
    "OverloadedError",
    "PoolingParams",
    "PoolingRequestOutput",
    "Prediction",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

_HOMES = (
    "errors",
    "sampling",
    "pooling",
    "lora",
    "outputs",
    "llm.async_llm",
    "llm.llm",
    "learning.classifier",
)  # lightest first


def __getattr__(name: str) -> object:
    """Import on first use: the engine's process imports this package too, and needs none of the front."""
    if name not in __all__:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    modules = (import_module(f"headrace.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
