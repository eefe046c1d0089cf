"""Classification: which of some labels the model would answer with.

Each fork of the labels' trie is a request for one token. The prefix cache holds all that it shares with its parent.
"""

import asyncio
from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from cachetools import LRUCache

from headrace.checks import check_text
from headrace.classify.forks import Forks
from headrace.classify.generator import Generator
from headrace.classify.label_trie import Node, build_trie, rank_labels
from headrace.classify.question import Question, lead_in
from headrace.errors import InvalidRequestError
from headrace.inputs.workers import MEDIUM_SIZE
from headrace.progress import Progress
from headrace.tasks import together
from headrace.tenants import CacheScope, current_tenant
from headrace.text.chat_format import ChatFormat
from headrace.text.marked_text import MarkedText
from headrace.text.messages import Message, parts_of
from headrace.text.samples import QUESTION
from headrace.text.sandbox import Budget

_CACHED_TRIES = 64


class Classification(msgspec.Struct):
    label: str
    probabilities: dict[str, float]  # in the labels' order; they sum to 1
    confidence: float  # low if the model would rather have written something that is no label
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int  # one for each fork at which the model was asked


class Job(NamedTuple):
    question: Question
    messages: list[Message]  # from `normalize_messages`
    field: str = "input"  # the caller's name for the messages


class _Labels(NamedTuple):
    root: Node
    replaced: int  # the prompt's last tokens, which merge with a label's first
    deepest_fork: int


class _Prepared(NamedTuple):
    prompt: "array[int]"  # compact, as all of a call's prompts are held at once
    root: Node
    landmarks: tuple[int, ...]


# Timing tells a hit, so tenants and salts share no tries.
_Tries = LRUCache[tuple[CacheScope, tuple[str, ...]], _Labels]
_tries_by_engine: WeakKeyDictionary[Generator, _Tries] = WeakKeyDictionary()


def jobs_for_texts(question: Question, texts: Iterable[str]) -> list[Job]:
    jobs = []
    for index, text in enumerate(texts):
        field = f"texts[{index}]"
        check_text(field, text)
        jobs.append(Job(question, [{"role": "user", "content": text}], field))
    return jobs


class Chooser:
    def __init__(self, llm: Generator) -> None:
        self._llm = llm
        self._tries = _tries_by_engine.setdefault(llm, LRUCache(_CACHED_TRIES))

    async def classify_all(
        self,
        jobs: Sequence[Job],
        *,
        cache_salt: str | None = None,
        priority: int = 0,
        refusable: bool = False,
        progress: Progress = lambda done, total: None,
    ) -> list[Classification]:
        """Every job is checked before the model sees any."""
        prepared: list[_Prepared] = []
        for job in jobs:
            if prepared:
                await asyncio.sleep(0)  # many short jobs must not stall other requests
            prepared.append(await self._prepare(job, cache_salt))

        results: dict[int, Classification] = {}
        waiting = iter(range(len(jobs)))
        forks = Forks(self._llm, cache_salt, priority, refusable)

        async def work() -> None:
            for index in waiting:
                results[index] = await _rank(list(jobs[index].question.labels), prepared[index], forks)
                progress(len(results), len(jobs))

        # Only as many run at once as the engine takes, so that a fork still finds its parent in the cache.
        await together([work() for _ in range(min(len(jobs), self._llm.config.max_num_seqs))])
        return [results[index] for index in range(len(jobs))]

    async def _prepare(self, job: Job, salt: str | None) -> _Prepared:
        prompts = self._llm.prompts
        question, messages, field = job
        texts = [question.system_prompt, *(part for message in messages for part in parts_of(message["content"]))]
        prompts.check_characters(sum(map(len, texts)), field)
        try:
            marked = await prompts.with_template(partial(question.prompt, messages, field), (texts[0], messages))
        except InvalidRequestError as error:
            if field in str(error):
                raise
            raise InvalidRequestError(f"{field}: {error}", field) from None
        prompt = await prompts.from_marked(marked, salt, field)
        prompt = await prompts.with_landmarks(prompt, partial(_with_another_input, question), texts[0])
        ids = prompt.token_ids
        labels = await self._labels(tuple(question.labels), salt)
        kept = len(ids) - labels.replaced
        prompts.check_length(kept + labels.deepest_fork, field)
        return _Prepared(array("I", ids[:kept]), labels.root, prompt.landmarks)

    async def _labels(self, texts: tuple[str, ...], salt: str | None) -> _Labels:
        key = (CacheScope(current_tenant.get().name, salt or ""), texts)
        labels = self._tries.get(key)
        if labels is None:
            labels = await self._llm.prompts.workers.run(partial(self._tokenize_labels, texts, salt), MEDIUM_SIZE)
            self._tries[key] = labels
        return labels

    def _tokenize_labels(self, texts: Sequence[str], salt: str | None) -> _Labels:
        """They are tokenised where they will stand, and as text even if they read like markers."""
        prompts = self._llm.prompts
        chat_format = prompts.chat
        assert chat_format is not None
        opening = lead_in(chat_format)
        answers = [chat_format.quoted_after(opening, text) for text in ("", *texts)]
        before, *paths = (prompts.encoder.encode(answer.text, False, salt, answer.masked) for answer in answers)
        if len(set(map(tuple, paths))) < len(paths):
            raise InvalidRequestError("two of the labels are the same to this model's tokenizer", "labels")

        shared = len(before)
        while any(path[:shared] != before[:shared] for path in paths):
            shared -= 1
        own_paths = [path[shared:] for path in paths]
        if any(token in self._llm.eos_ids for path in own_paths for token in path):
            raise InvalidRequestError("a label holds the model's end token", "labels")
        root = build_trie(own_paths)
        return _Labels(root, len(before) - shared, root.deepest_fork())


def _with_another_input(question: Question, chat_format: ChatFormat, budget: Budget) -> list[MarkedText]:
    return [question.prompt([QUESTION], "input", chat_format, budget)]


async def _rank(labels: list[str], prepared: _Prepared, forks: Forks) -> Classification:
    prompt = prepared.prompt.tolist()
    cached_counts: list[int] = []

    async def score(path: list[int], tokens: list[int]) -> list[float]:
        is_root = not cached_counts
        logprobs, cached_tokens = await forks.score(prompt + path, prepared.landmarks, tokens, is_root)
        cached_counts.append(cached_tokens)
        return logprobs

    best, probabilities, confidence = await rank_labels(prepared.root, score)
    return Classification(
        label=labels[best],
        probabilities=dict(zip(labels, probabilities, strict=True)),
        confidence=confidence,
        num_prompt_tokens=len(prompt) + len(prepared.root.path),
        num_cached_tokens=cached_counts[0],  # the root's
        num_output_tokens=len(cached_counts),
    )
