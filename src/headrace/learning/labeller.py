"""Labels texts with a classifier of the registry: each goes to the encoder that reads it, and perhaps on to a model."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec.structs import replace

from headrace.checks import check_count, check_text, wrong_value
from headrace.classify.chooser import Chooser, Job
from headrace.errors import ConfigError, ContextOverflowError
from headrace.inputs.workers import size_of
from headrace.learning.expert import Expert, embed_all
from headrace.learning.fallback import job_for, overrule
from headrace.learning.prediction import Prediction
from headrace.limits import MAX_INPUTS
from headrace.llm.async_llm import AsyncLLM
from headrace.outputs import Pooled
from headrace.pooling import PoolingParams
from headrace.registry import Model, Registry

Embed = Callable[[AsyncLLM, list[str]], Awaitable[Pooled]]


@dataclass
class Labelled:
    predictions: list[Prediction]
    token_ids: list[int] = field(default_factory=list)  # all that the encoders read
    truncated: int = 0  # how many texts were cut
    is_calibrated: bool = True


class Labeller:
    """Only under a lease on `model`."""

    def __init__(self, registry: Registry, model: Model, priority: int = 0) -> None:
        self.expert = _expert_of(model)  # for the examples' own language
        self.recipe = self.expert.recipe
        self._priority = priority
        self._registry = registry
        self._model = model

    async def start(self) -> Expert:
        """Load the fall-back model, and see that it can answer."""
        if self.recipe.fallback:
            fallback = self._registry.find(self.recipe.fallback)
            with await self._registry.loader.lease(fallback):
                if not fallback.llm.generates or fallback.llm.prompts.chat is None:
                    raise ConfigError(f"{fallback.slot.config.model} is no chat model, so no message can go on to it")
        return self.expert

    async def answer(self, texts: Sequence[str], params: PoolingParams) -> Labelled:
        """For a request, which may be refused."""
        if not texts:
            raise wrong_value("input", "a text, or a list of at least one", texts)
        check_count("input", texts, MAX_INPUTS)
        embed = partial(AsyncLLM.embed, params=replace(params, use_activation=True), priority=self._priority)
        return await self._label(texts, embed, params.cache_salt)

    async def label_all(self, texts: Sequence[str]) -> Labelled:
        """Any number of texts. One that is too long is cut."""
        return await self._label(texts, embed_all)

    async def ask_about_examples(self, held_out: dict[int, Prediction]) -> None:
        """Have the fall-back model choose for some examples, by their indexes. None is shown its own label."""
        examples = self.recipe.examples
        head = self.expert.head
        jobs = []
        for index, prediction in held_out.items():
            cosines = head.cosines(head.vectors[index])
            cosines[index] = -np.inf
            jobs.append(job_for(examples.entries[index].text, prediction, examples, cosines))
        await self._ask(list(held_out.values()), jobs)

    async def _label(self, texts: Sequence[str], embed: Embed, salt: str | None = None) -> Labelled:
        labelled = Labelled([], is_calibrated=self.expert.is_calibrated)
        found: dict[int, Prediction] = {}
        jobs: dict[int, Job] = {}
        readers = await self._model.llm.prompts.workers.run(partial(self._readers, texts), size_of(texts))
        for name, rows in readers.items():
            model = self._registry.find(name) if name else self._model
            with await self._registry.loader.lease(model):
                expert = _expert_of(model)
                pooled = await _embed_rows(embed, model.llm, texts, rows)
            labelled.token_ids += (token for ids in pooled.prompt_token_ids for token in ids)
            labelled.truncated += pooled.truncated
            for row, vector, prediction in zip(rows, pooled.vectors, await expert.judge(pooled.vectors), strict=True):
                found[row] = prediction
                if self.recipe.is_unsure(prediction):
                    jobs[row] = job_for(texts[row], prediction, expert.recipe.examples, expert.head.cosines(vector))
                    await asyncio.sleep(0)  # each reads all the examples, and a request may have thousands
        await self._ask([found[row] for row in jobs], list(jobs.values()), salt)
        labelled.predictions = [found.get(row) or self._for_empty_text() for row in range(len(texts))]
        return labelled

    def _readers(self, texts: Sequence[str]) -> dict[str | None, list[int]]:
        """The rows for the helper, by its name, and under None those for the model itself."""
        english = self.recipe.english
        readers: dict[str | None, list[int]] = {}
        for row, text in enumerate(texts):
            check_text(f"input[{row}]", text)
            if text.strip():
                name = None if english is None or english.reads(text) else self.recipe.helper
                readers.setdefault(name, []).append(row)
        return readers

    def _for_empty_text(self) -> Prediction:
        labels = self.recipe.examples.labels
        return Prediction(None, 0.0, dict.fromkeys(labels, 1 / len(labels)), None)

    async def _ask(self, predictions: list[Prediction], jobs: list[Job], salt: str | None = None) -> None:
        if not jobs:
            return
        fallback = self._registry.find(self.recipe.fallback)
        with await self._registry.loader.lease(fallback):
            answers = await Chooser(fallback.llm).classify_all(
                jobs, cache_salt=salt, priority=self._priority, refusable=False
            )
        for prediction, answer in zip(predictions, answers, strict=True):
            overrule(prediction, answer)


def _expert_of(model: Model) -> Expert:
    expert = model.attached
    assert isinstance(expert, Expert)
    return expert


async def _embed_rows(embed: Embed, llm: AsyncLLM, texts: Sequence[str], rows: list[int]) -> Pooled:
    try:
        return await embed(llm, [texts[row] for row in rows])
    except ContextOverflowError as error:
        if len(rows) == len(texts):
            raise
        raise ContextOverflowError(f"{error} (counting only the inputs for {llm.config.model})", error.param) from None
