"""Sampling settings as far as they depend on the model."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.sampling import SamplingParams
from headrace.settings.generation_config import GenerationConfig
from headrace.tenants import current_tenant
from headrace.token_rules import BannedSequences, ModelRules, TokenRules

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow


@dataclass
class ParamsFitter:
    """Every request passes through it, so what it applies holds on every protocol."""

    tokenizer: "Tokenizer"
    vocabulary_size: int
    max_model_len: int
    max_logprobs: int
    generation: GenerationConfig
    model_rules: ModelRules | None

    def __post_init__(self) -> None:
        self._rules_of = lru_cache(maxsize=1)(self._make_rules)  # the prompts of a batch share theirs

    def fit(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """A checked copy for the engine: limits that fit, the rules on tokens, and one spelling for each "off"."""
        self._check(params)
        fitted = copy.copy(params)
        fitted.max_tokens = self._max_tokens(params.max_tokens, prompt_length)
        fitted.min_tokens = min(params.min_tokens, fitted.max_tokens)
        fitted.temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0.0
        fitted.top_k = params.top_k if 0 < params.top_k < self.vocabulary_size else 0
        fitted.seed = None if params.seed == -1 else params.seed
        fitted.logit_bias = dict(params.logit_bias) if params.logit_bias else None
        if params.logprob_token_ids:
            fitted.logprob_token_ids = list(params.logprob_token_ids)
            fitted.logprobs = params.logprobs or 0
        fitted.token_rules = self._token_rules(params)
        # The engine gets these as `token_rules` and as a grammar.
        fitted.bad_words = fitted.allowed_token_ids = fitted.structured_outputs = None
        return fitted

    def _check(self, params: SamplingParams) -> None:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {params!r}", "sampling_params")
        params.validate()  # again, as fields can be assigned
        if params.token_rules is not None:
            raise InvalidRequestError("token_rules is not a sampling parameter", "token_rules")
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            if tokens := getattr(params, name):
                check_integer(name, int(max(tokens)), 0, self.vocabulary_size - 1)
        for name in ("logprobs", "prompt_logprobs"):
            check_integer(name, getattr(params, name) or 0, 0, min(self.max_logprobs, self.vocabulary_size))

    def _max_tokens(self, asked: int | None, prompt_length: int) -> int:
        room = self.max_model_len - prompt_length
        default_length = self.generation.max_length or 0
        if asked is None and default_length > prompt_length:
            asked = default_length - prompt_length
        return min(room, asked or room, self.generation.max_tokens_cap or room)

    def _token_rules(self, params: SamplingParams) -> TokenRules | None:
        if not (params.bad_words or params.allowed_token_ids or self.model_rules):
            return None
        words = tuple(params.bad_words or ())
        allowed = tuple(params.allowed_token_ids or ())
        return self._rules_of(words, allowed, current_tenant.get().name)

    def _make_rules(self, words: Collection[str], allowed: Collection[int], _tenant: str) -> TokenRules:
        """The tenant only divides the cache, whose timing would tell of another's request."""
        return TokenRules(
            bad_words=self._spell(words) if words else None,
            allowed=self._mask(allowed) if allowed else None,
            model=self.model_rules,
        )

    def _spell(self, words: Collection[str]) -> BannedSequences:
        """A word has other tokens after a space than at the start of a line, and both are banned."""
        bare = {word.lstrip() or word for word in words}
        texts = [space + word for word in bare for space in ("", " ")]
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return BannedSequences.of(encoding.ids for encoding in encodings)

    def _mask(self, tokens: Collection[int]) -> bytes:
        mask = bytearray((self.vocabulary_size + 7) // 8)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)
