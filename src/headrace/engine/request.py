"""A request inside the engine."""

import time
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix
from typing import TYPE_CHECKING

from headrace.engine.grammars.matcher import Matcher
from headrace.engine.messages import Add, Pool
from headrace.engine.page_tree import Match

if TYPE_CHECKING:
    from headrace.models.blocks import Dense


class Request(ABC):
    """What the sequences of a request have in common."""

    def __init__(self, spec: Add | Pool, order: tuple[int, int], prompt: list[int], choices: int) -> None:
        self.spec = spec
        self.adapter = spec.adapter
        self.order = order  # (priority, arrival): within a tenant, lower runs sooner and gives way later
        self.prompt = prompt  # of its first sequence
        self.unmade = list(range(choices))  # the choices that have no sequence yet, and so cost no memory
        self.match = Match()  # the look-up of `prompt` on arrival
        self.landmarks: list[int] = []  # places in `prompt` that later requests are likely to go on from
        self._queued_at = time.monotonic() - spec.held_seconds
        self.cached_tokens: int | None = None
        self.queued_seconds: float | None = None

    @property
    def number(self) -> int:
        return self.spec.request

    @property
    def tenant(self) -> str:
        return self.spec.scope.tenant

    @property
    def has_started(self) -> bool:
        return self.cached_tokens is not None

    @property
    @abstractmethod
    def reusable(self) -> int:
        """How many tokens of `prompt` may come from the cache, which keeps no logits and no hidden states."""

    @property
    def parting(self) -> int:
        """How many leading tokens all its choices can share."""
        return self.reusable

    @abstractmethod
    def demand(self, is_caching: bool) -> tuple[int, int]:
        """The tokens to compute before its first update if nothing is cached yet, and the draws."""

    def start(self, cached_tokens: int) -> None:
        """Only the first choice to start counts, and only its first time."""
        if not self.has_started:
            self.cached_tokens = min(cached_tokens, len(self.prompt))  # a grammar's forced tokens are cached too
            self.queued_seconds = time.monotonic() - self._queued_at


class GenerationRequest(Request):
    spec: Add

    def __init__(self, spec: Add, order: tuple[int, int], seed: int, max_length: int, vocabulary_size: float) -> None:
        super().__init__(spec, order, spec.prompt, spec.params.n)
        self.landmarks = spec.landmarks
        self.seed = seed
        self.max_length = max_length  # prompt and output together
        self.vocabulary_size = vocabulary_size  # a grammar can force a token that the model has no row for
        self.grammar: Matcher | None = None  # at its start; each choice follows a copy

    @property
    def reusable(self) -> int:
        return len(self.prompt) - 1 if self.spec.params.prompt_logprobs is None else 0

    def demand(self, is_caching: bool) -> tuple[int, int]:
        choices = self.spec.params.n
        further = 1 if is_caching else len(self.prompt)  # what each choice after the first computes
        return len(self.prompt) + further * (choices - 1), choices


class PoolingRequest(Request):
    """Each input is a choice. All are answered in one update."""

    spec: Pool

    def __init__(self, spec: Pool, order: tuple[int, int], layers: "tuple[Dense, ...]", is_causal: bool) -> None:
        super().__init__(spec, order, spec.inputs[0], len(spec.inputs))
        self.layers = layers
        self.is_causal = is_causal
        self.ends = list(accumulate(map(len, spec.inputs)))  # the tokens up to and with each input
        self.vectors: dict[int, bytes] = {}  # by choice

    @property
    def reusable(self) -> int:
        return self.unpooled(self.prompt)

    @cached_property
    def parting(self) -> int:
        inputs = self.spec.inputs
        shared = commonprefix(inputs)  # noqa: RUF071
        return min(len(shared), *map(self.unpooled, inputs))

    def demand(self, is_caching: bool) -> tuple[int, int]:
        return self.ends[-1], 0

    def unpooled(self, tokens: list[int]) -> int:
        """How many of an input's leading tokens have hidden states that need not be read."""
        return len(tokens) - 1 if self.is_causal and self.spec.methods == ("last",) else 0
