"""Classification: which of some labels the model would answer with.

Each fork of the labels' trie is a request for one token. The prefix cache holds all that it shares with its parent.
"""

import asyncio
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import msgspec

from headrace.checks import check_text
from headrace.classify.generator import Generator
from headrace.classify.label_trie import END, Node, build_trie, log_sum_exp, rank_labels
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.limits import MAX_LABELS
from headrace.sampling import RequestOutputKind, SamplingParams
from headrace.text.chat_format import MARK
from headrace.text.conversation import Message

_LEAST_LOGPROB = -9999.0  # keeps sums finite if the model rules out every label


class Classification(msgspec.Struct):
    label: str
    probabilities: dict[str, float]  # in the labels' order; they sum to 1
    confidence: float  # low if the model would rather have written something that is no label
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int  # one for each fork at which the model was asked


@dataclass(frozen=True)
class Question:
    instructions: str
    labels: Mapping[str, str | None]  # each with its description

    @classmethod
    def checked(cls, instructions: str, labels: Sequence[tuple[str, str | None]], field: str) -> "Question":
        check_text("instructions", instructions)
        if not 2 <= len(labels) <= MAX_LABELS:
            raise InvalidRequestError(f"{field} must have 2 to {MAX_LABELS} entries, not {len(labels)}", field)
        for label, _ in labels:
            check_text(field, label)
            if not label.strip():
                raise InvalidRequestError(f"{field} has an empty label", field)
        if len(dict(labels)) < len(labels):
            raise InvalidRequestError(f"{field} has the same label twice", field)
        return cls(instructions, dict(labels))

    @property
    def system_prompt(self) -> str:
        lines = "\n".join(f"{label}: {about}" if about else label for label, about in self.labels.items())
        return f"{self.instructions}\n\nLabels:\n{lines}\n\nAnswer with exactly one of these labels and nothing else."


@dataclass
class _Call:
    """What the jobs of one call share. They take turns to start, so a call is refused once and not for each."""

    salt: str | None
    priority: int
    refusable: bool  # until its first fork is admitted: work that has begun is finished
    turn: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)


class Classifier:
    def __init__(self, llm: Generator) -> None:
        self._llm = llm
        self._request_ids = (f"classify-{id(self):x}-{number}" for number in itertools.count())
        self._trie = lru_cache(64)(self._build_trie)

    async def classify_all(
        self,
        jobs: Sequence[tuple[Question, list[Message]]],
        *,
        cache_salt: str | None = None,
        priority: int = 0,
        refusable: bool = False,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[Classification]:
        """Only as many run at once as the engine takes, so that a fork still finds its parent in the cache."""
        results: dict[int, Classification] = {}
        queue = enumerate(jobs)
        call = _Call(cache_salt, priority, refusable)

        async def work() -> None:
            for index, (question, messages) in queue:
                async with call.turn:
                    prompt, root = await self._prepare(question, messages, cache_salt)
                results[index] = await self._rank(list(question.labels), prompt, root, call)
                progress(len(results), len(jobs))

        workers = [asyncio.create_task(work()) for _ in range(min(len(jobs), self._llm.config.max_num_seqs))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [results[index] for index in range(len(jobs))]

    async def _prepare(self, question: Question, messages: list[Message], salt: str | None) -> tuple[list[int], Node]:
        """The prompt's ids, and the trie of the labels that may follow them."""
        prompts, labels = self._llm.prompts, tuple(question.labels)
        prompt = await prompts.encode(await self._prompt(question.system_prompt, messages), False, salt, "input")
        prompts.check_length(len(prompt), "input")
        lead_in = (await self._up_to_answer([{"role": "user", "content": MARK}])).rpartition(MARK)[2]
        root, overlap = await asyncio.to_thread(self._trie, lead_in, labels, salt)
        return prompt[: len(prompt) - overlap], root

    async def _rank(self, labels: list[str], prompt: list[int], root: Node, call: _Call) -> Classification:
        cached = []

        async def score(path: list[int], tokens: list[int]) -> list[float]:
            self._llm.prompts.check_length(len(prompt) + len(path), "input")
            logprobs, cached_tokens = await self._score(Prompt(prompt + path, None, call.salt), tokens, call)
            cached.append(cached_tokens)
            return logprobs

        best, probabilities, confidence = await rank_labels(root, score)
        by_label = dict(zip(labels, probabilities, strict=True))
        return Classification(labels[best], by_label, confidence, len(prompt) + len(root.path), cached[0], len(cached))

    async def _prompt(self, system_prompt: str, messages: list[Message]) -> str:
        """What all inputs share comes first, so that it is computed once."""
        with suppress(InvalidRequestError):
            text = await self._up_to_answer([{"role": "system", "content": system_prompt}, *messages])
            if system_prompt.strip() in text:
                return text
        # Some templates refuse the system role, and Mistral's drop it unless the user speaks last.
        first = {"role": "user", "content": f"{system_prompt}\n\n{messages[0]['content']}"}
        return await self._up_to_answer([first, *messages[1:]])

    async def _up_to_answer(self, messages: list[Message]) -> str:
        """Cut from a finished turn, since the generation prompt of a reasoning model would ask it to think."""
        answered = [*messages, {"role": "assistant", "content": MARK}]
        text, _ = await self._llm.prompts.render(answered, add_generation_prompt=False)
        return text.rpartition(MARK)[0]

    def _build_trie(self, lead_in: str, labels: Sequence[str], salt: str | None) -> tuple[Node, int]:
        """Labels are tokenised where they will stand. Also says how many of the prompt's last tokens they replace."""
        encode = self._llm.prompts.encoder.encode
        before, *paths = (encode(lead_in + label, False, salt) for label in ("", *labels))
        shared = next(size for size in range(len(before), -1, -1) if all(p[:size] == before[:size] for p in paths))
        if len(set(map(tuple, paths))) < len(paths):
            raise InvalidRequestError("two of the labels are the same to this model's tokenizer", "labels")
        if any(token in self._llm.eos_ids for path in paths for token in path[shared:]):
            raise InvalidRequestError("a label holds the model's end token", "labels")
        return build_trie([path[shared:] for path in paths]), len(before) - shared

    async def _score(self, prompt: Prompt, tokens: list[int], call: _Call) -> tuple[list[float], int]:
        groups = [self._llm.eos_ids if token == END else [token] for token in tokens]
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            logprob_token_ids=[token for group in groups for token in group],
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        add = partial(self._llm.add_request, next(self._request_ids), prompt, params, priority=call.priority)
        with ExitStack() as running:
            async with call.turn:
                mailbox = running.enter_context(await add(refusable=call.refusable))
                if call.refusable:
                    await mailbox.admitted()
                    call.refusable = False
            output = await mailbox.get()
        scores = (output.outputs[0].logprobs or [])[0]
        logprobs = [log_sum_exp([_LEAST_LOGPROB, *(scores[token].logprob for token in group)]) for group in groups]
        return logprobs, output.num_cached_tokens
