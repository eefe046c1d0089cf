"""A head that is fitted to one encoder's vectors."""

import logging
import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from headrace.errors import ConfigError
from headrace.learning import store
from headrace.learning.calibration import BY_NEAREST, calibrate
from headrace.learning.examples import Examples
from headrace.learning.head import Evidence, Floats, Indexes, decay_for, fit_head
from headrace.learning.prediction import Prediction
from headrace.learning.recipe import Recipe
from headrace.learning.scorer import Scorer
from headrace.llm.async_llm import AsyncLLM
from headrace.llm.bulk import in_parts
from headrace.outputs import Pooled
from headrace.pooling import PoolingParams, purpose
from headrace.printable import printable
from headrace.progress import Progress, progress_bar
from headrace.tasks import on_own_thread

logger = logging.getLogger(__name__)

_CUTTING = PoolingParams(truncate_prompt_tokens=-1, use_activation=True)
_CHARACTERS_A_TOKEN = 32  # more than any text has
_UNRELATED = (
    "Where did I leave the spare keys?",
    "The glacier lost a third of its mass in forty years.",
    "Please send me last month's invoice.",
    "simmer the lentils until they are soft",
    "My knee hurts when I climb stairs",
    "Who composed this symphony?",
    "The build fails with a linker error.",
    "They lost the final on penalties!",
    "can i bring a dog on the ferry",
    "Parliament will vote on the treaty tomorrow.",
)


async def expert_for(recipe: Recipe, llm: AsyncLLM) -> "Expert":
    """From the cache, if these examples have been fitted to this encoder before."""
    if not llm.embeds:
        raise ConfigError(f"{llm.config.model} is no encoder for a classifier: it {purpose(llm.pooling)}")
    examples = recipe.examples
    unrelated = (await embed_all(llm, _UNRELATED)).vectors
    lessons = await on_own_thread(examples.lessons)
    path = await on_own_thread(
        partial(store.path_for, [lessons, len(examples.entries), llm.info.max_model_len], unrelated)
    )
    fit = await on_own_thread(partial(store.load, path))
    if fit is None:
        fit = await _learn(examples, lessons, llm, decay_for(unrelated))
        await on_own_thread(partial(store.save, path, fit))
    return Expert(recipe, fit)


async def _learn(examples: Examples, lessons: list[tuple[str, str]], llm: AsyncLLM, decay: float) -> store.Fit:
    numbers = {label: number for number, label in enumerate(examples.labels)}
    labels = np.array([numbers[label] for _, label in lessons])
    with progress_bar("Learning", shown=sys.stderr is not None and sys.stderr.isatty()) as progress:
        pooled = await embed_all(llm, [text for text, _ in lessons], progress)
        if pooled.truncated:
            note = f"examples of over {llm.info.max_model_len} tokens, of which only the start is learnt"
            logger.warning(printable(f"{examples.source}, {note}: {pooled.truncated:,}."))
        return await on_own_thread(partial(_fit, pooled.vectors, labels, decay, len(examples.entries)))


def _fit(vectors: Floats, labels: Indexes, decay: float, examples: int) -> store.Fit:
    """The rows after the first `examples` are the labels' names and descriptions, which are not like messages."""
    head, held_out = fit_head(vectors, labels, decay)
    held_out = held_out.of(slice(examples))
    calibration = BY_NEAREST if head.goes_by_nearest else calibrate(held_out, labels[:examples])
    return store.Fit(head, calibration, held_out)


class Expert:
    def __init__(self, recipe: Recipe, fit: store.Fit) -> None:
        self.head = fit.head
        self.held_out = fit.held_out
        self.is_calibrated = fit.calibration.is_fitted
        self.recipe = recipe
        self._calibration = fit.calibration
        self._scorer = Scorer(fit.head)

    async def judge(self, vectors: Floats) -> list[Prediction]:
        predictions = []
        async for evidence in self._scorer.weigh(vectors):
            predictions += self.predictions(evidence)
        return predictions

    def predictions(self, evidence: Evidence) -> list[Prediction]:
        labels = list(self.recipe.examples.labels)
        probabilities = self._calibration.probabilities(evidence)
        confidences = self._calibration.confidences(evidence, probabilities).round(4).clip(max=0.9999)
        predictions = []
        for row, confidence in zip(probabilities, confidences.tolist(), strict=True):
            guess = labels[row.argmax()]
            label = guess if confidence >= self.recipe.min_confidence else None
            predictions.append(Prediction(label, confidence, dict(zip(labels, row.tolist(), strict=True)), guess))
        return predictions


async def embed_all(llm: AsyncLLM, texts: Sequence[str], progress: Progress = lambda done, total: None) -> Pooled:
    """Any number of texts. One that is too long is cut, and none is refused."""
    longest = _CHARACTERS_A_TOKEN * llm.info.max_model_len
    embed = partial(llm.embed, params=_CUTTING, refusable=False)
    parts = await in_parts([text[:longest] for text in texts], embed, progress)
    vectors = np.concatenate([part.vectors for part in parts])
    return Pooled(vectors, [], parts[-1].metrics, truncated=sum(part.truncated for part in parts))
