"""vLLM's `speculative_config`, in the engine's terms. No draft changes an answer, so what cannot be used is dropped."""

import logging
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta

from headrace.config import EngineConfig
from headrace.engine.messages import DraftSource, Speculation
from headrace.errors import CheckpointError, ConfigError, HeadraceError
from headrace.settings.model_path import locate_model
from headrace.settings.model_text import load_model_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_SAME_VOCABULARY = 0.99  # of the tokens; the models of one family differ in a few added ones
_DRAFT_CACHE_BYTES = 512 << 20
_DRAFT_CACHE_SHARE = 8  # of a cache whose size is given

_MatchLength = Annotated[int, Meta(ge=1, le=64)]


class _Settings(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1)] | None = None
    prompt_lookup_min: _MatchLength | None = None
    prompt_lookup_max: _MatchLength | None = None


def plan_speculation(config: EngineConfig, tokenizer: "Tokenizer") -> Speculation:
    if not config.speculative_config or config.speculation is False:
        return Speculation(is_on=config.speculation)
    try:
        settings = _read(config)
        draft = _draft_source(settings, config, tokenizer)
    except HeadraceError as error:
        logger.warning("Ignoring speculative_config: %s", error)
        return Speculation(is_on=config.speculation)
    if ignored := config.speculative_config.keys() - _Settings.__struct_fields__:
        logger.warning("Ignoring these keys of speculative_config: %s", ", ".join(sorted(ignored)))
    return Speculation(
        is_on=config.speculation if draft else True,
        longest_draft=settings.num_speculative_tokens,
        shortest_match=settings.prompt_lookup_min,
        longest_match=settings.prompt_lookup_max,
        draft=draft,
    )


def find_draft(config: EngineConfig, tokenizer: "Tokenizer") -> DraftSource | None:
    """The draft model that `plan_speculation` will give. Raises what that only logs."""
    return _draft_source(_read(config), config, tokenizer)


def _read(config: EngineConfig) -> _Settings:
    try:
        return msgspec.convert(config.speculative_config, _Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error)) from None


def _draft_source(settings: _Settings, config: EngineConfig, tokenizer: "Tokenizer") -> DraftSource | None:
    """None for lookup."""
    if (settings.method or settings.model) in (None, *_LOOKUP_METHODS):
        return None
    if settings.method not in (None, "draft_model"):
        raise ConfigError(f"the method {settings.method!r} is not supported (only ngram and draft_model)")
    if not settings.model:
        raise ConfigError("the method draft_model needs a model")
    draft_config = _draft_config(settings.model, settings, config)
    path = locate_model(draft_config)
    ours = tokenizer.get_vocab()
    theirs = load_model_text(path, draft_config, None).tokenizer.get_vocab()
    if len(ours.items() & theirs.items()) < _SAME_VOCABULARY * len(ours):
        raise CheckpointError(f"the draft model {settings.model} has another vocabulary than {config.model}")
    return DraftSource(draft_config, str(path))


def _draft_config(model: str, settings: _Settings, config: EngineConfig) -> EngineConfig:
    given_cache = config.kv_cache_memory_bytes
    return EngineConfig(
        model=model,
        revision=settings.revision,
        quantization=settings.quantization,
        download_dir=config.download_dir,
        hf_token=config.hf_token,
        load_format=config.load_format,
        backend=config.backend,
        device=config.device,
        threads=config.threads,
        kv_cache_memory_bytes=max(given_cache // _DRAFT_CACHE_SHARE, 1) if given_cache else _DRAFT_CACHE_BYTES,
        speculation=False,
    )
