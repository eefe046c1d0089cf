"""Asks the engine how likely the tokens at a fork are."""

import asyncio
import itertools
import math

from headrace.classify.generator import Generator
from headrace.classify.label_trie import END, log_sum_exp
from headrace.errors import GenerationError
from headrace.inputs.prompts import Prompt
from headrace.sampling import RequestOutputKind, SamplingParams

_LEAST_LOGPROB = -9999.0  # keeps sums finite if the model rules out every label

_request_numbers = itertools.count()


class Forks:
    """The requests of one call.

    A call is refused as a whole or not at all. A request may be refused until it has its token, so the first one
    goes alone, and the others follow once that is answered.
    """

    def __init__(self, llm: Generator, cache_salt: str | None, priority: int, refusable: bool) -> None:
        self._llm = llm
        self._cache_salt = cache_salt
        self._priority = priority
        self._next_is_refusable = refusable
        self._accepted = asyncio.Event()
        if not refusable:
            self._accepted.set()
        self._slots = asyncio.Semaphore(llm.config.max_num_seqs)

    async def score(
        self, prompt: list[int], landmarks: tuple[int, ...], tokens: list[int], is_root: bool
    ) -> tuple[list[float], int]:
        """The log probability of each token after `prompt`, and how much of that was cached."""
        refusable = self._next_is_refusable
        self._next_is_refusable = False
        if not refusable:
            await self._accepted.wait()

        groups = [self._llm.eos_ids if token == END else [token] for token in tokens]
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprob_token_ids=[token for group in groups for token in group],
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        async with self._slots:
            mailbox = await self._llm.add_request(
                f"classify-fork-{next(_request_numbers)}",
                Prompt(prompt, None, self._cache_salt, landmarks=landmarks),
                params,
                priority=self._priority,
                refusable=refusable,
                bills_prompt=is_root,
            )
            with mailbox:
                output = await mailbox.get()
        self._accepted.set()

        scores = (output.outputs[0].logprobs or [])[0]
        logprobs = [log_sum_exp([_LEAST_LOGPROB, *(scores[token].logprob for token in group)]) for group in groups]
        if not all(map(math.isfinite, logprobs)):
            raise GenerationError("the model gave a label a probability that is not a number")
        return logprobs, output.num_cached_tokens
