"""A classifier as seen from plain, blocking code."""

import logging
import os
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from headrace.checks import check_text
from headrace.config import EngineConfig
from headrace.errors import ConfigError, InvalidRequestError
from headrace.learning.evaluation import Evaluation, Suspect, suspects_among
from headrace.learning.examples import Example, Examples, gather
from headrace.learning.files import Reading, read_examples
from headrace.learning.labeller import Labeller
from headrace.learning.models import models_for
from headrace.learning.prediction import Prediction
from headrace.learning.recipe import Recipe
from headrace.llm.loop_thread import LoopThread
from headrace.progress import progress_bar
from headrace.registry import Loader, Model, Registry, Slot
from headrace.settings.engine_args import engine_config
from headrace.tables.records import cell_text

logger = logging.getLogger(__name__)

T = TypeVar("T")
ExamplesLike = str | os.PathLike[str] | Iterable[tuple[str, str]] | Mapping[str, str | Sequence[str]] | Examples

FALLBACK_BELOW = 0.6
_TEXTS_A_BLOCK = 1024
_CHARACTERS_A_BLOCK = 1_000_000
_EXAMPLES_IN_A_TRIAL = 200  # of the fall-back model


class Classifier:
    """Learns from examples when it is made. It has an event loop on a thread of its own, so any thread may call it."""

    def __init__(
        self,
        examples: ExamplesLike | None = None,
        *,
        labels: Sequence[str] | Mapping[str, str] = (),
        encoder: str | os.PathLike[str] | None = None,
        min_confidence: float = 0.0,
        fallback: str | os.PathLike[str] | None = None,
        fallback_below: float = FALLBACK_BELOW,
        text_column: str | None = None,
        label_column: str | None = None,
        encoding: str | None = None,
        **settings: Any,
    ) -> None:
        """`examples` are a file, pairs of a text and its label, or the texts by label.

        `labels` may stand alone, and a mapping gives each a description. `settings` are as for `LLM`.
        """

        def config_for(model: str | os.PathLike[str]) -> EngineConfig:
            return engine_config({"model": model, **settings})

        reading = Reading([text_column] if text_column else [], [label_column] if label_column else [], encoding)
        self._examples = _as_examples(examples, labels, reading)
        self.labels = list(self._examples.labels)
        recipe = Recipe(self._examples, min_confidence, fallback_below, "fallback" if fallback else None)
        models = models_for("classifier", recipe, os.fspath(encoder) if encoder else None, config_for)
        self._model = models[0]
        self.encoder = self._model.slot.config.model
        chat_models = [Model(Slot(config_for(fallback)), ["fallback"])] if fallback else []
        loader = Loader()
        self._registry = Registry(models + chat_models, loader)
        self._loop = LoopThread(loader.close)
        try:
            self._expert = self._with_labeller(Labeller.start)
        except BaseException:
            self.shutdown()
            raise
        self.is_calibrated = self._expert.is_calibrated

    def classify(self, texts: str | Iterable[str], *, use_tqdm: bool = True) -> list[Prediction]:
        """For one text or several, in the same order."""
        batch = [texts] if isinstance(texts, str) else list(texts)
        for index, text in enumerate(batch):
            check_text(f"texts[{index}]", text)
        predictions: list[Prediction] = []
        with progress_bar("Classifying", use_tqdm and len(batch) > _TEXTS_A_BLOCK) as progress:
            for _, prediction in self.stream(batch):
                predictions.append(prediction)
                progress(len(predictions), len(batch))
        return predictions

    def stream(self, items: Iterable[T], text_of: Callable[[T], Any] | None = None) -> Iterator[tuple[T, Prediction]]:
        """Each item with its prediction, in order and in flat memory. A text that is too long is cut."""
        text_of = text_of or (lambda item: item)
        truncated = 0
        for block in _blocks(items, text_of):
            texts: list[Any] = list(map(text_of, block))
            labelled = self._with_labeller(partial(Labeller.label_all, texts=texts))
            truncated += labelled.truncated
            yield from zip(block, labelled.predictions, strict=True)
        if truncated:
            logger.warning(
                "Texts that are longer than the encoder reads, and were judged by their start: %d.", truncated
            )

    def evaluate(self, texts: Iterable[str], labels: Iterable[str]) -> Evaluation:
        """On texts whose labels are known, and that are not among the examples."""
        evaluation = Evaluation(self.labels)
        rows = _numbered(zip(texts, labels, strict=True))
        for example, prediction in self.stream(rows, lambda example: example.text):
            evaluation.add(example, prediction)
        return evaluation

    def cross_validate(self) -> Evaluation | None:
        """Each example as judged by all the others. None unless most share their label with another."""
        entries = self._examples.entries
        counts = Counter(example.label for example in entries)
        if 2 * sum(count for count in counts.values() if count > 1) <= len(entries):
            return None
        evaluation = Evaluation(self.labels)
        unsure = []
        for index, (example, prediction) in enumerate(self._held_out()):
            evaluation.add(example, prediction)
            if self._expert.recipe.is_unsure(prediction):
                unsure.append((index, prediction))
        tried = dict(random.Random(0).sample(unsure, min(len(unsure), _EXAMPLES_IN_A_TRIAL)))
        self._with_labeller(lambda labeller: labeller.ask_about_examples(tried))
        for index, prediction in tried.items():
            evaluation.trial.add(entries[index].label, prediction)
        return evaluation

    def suspects(self) -> list[Suspect]:
        """The examples that look mislabelled, the surest first. One that is alone with its label never does."""
        has_company = (pair for pair in self._held_out() if len(self._examples.rows_of(pair[0].label)) > 1)
        return suspects_among(has_company)

    def shutdown(self) -> None:
        """End the engines' processes now, not when this object is dropped."""
        self._loop.shutdown()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _held_out(self) -> Iterator[tuple[Example, Prediction]]:
        for first in range(0, len(self._examples.entries), _TEXTS_A_BLOCK):
            rows = slice(first, first + _TEXTS_A_BLOCK)
            predictions = self._expert.predictions(self._expert.held_out.of(rows))
            yield from zip(self._examples.entries[rows], predictions, strict=True)

    def _with_labeller(self, work: Callable[[Labeller], Awaitable[T]]) -> T:
        async def under_lease() -> T:
            with await self._registry.loader.lease(self._model):
                return await work(Labeller(self._registry, self._model))

        return self._loop.wait(under_lease)


def _as_examples(given: ExamplesLike | None, labels: Sequence[str] | Mapping[str, str], reading: Reading) -> Examples:
    if isinstance(given, Examples):
        return given
    if isinstance(labels, str):
        raise ConfigError("labels must be a list of names, or a mapping from names to descriptions")
    descriptions = labels if isinstance(labels, Mapping) else dict.fromkeys(labels, "")
    described = {cell_text(label).strip(): cell_text(about).strip() for label, about in descriptions.items()}
    if "" in described:
        raise ConfigError("labels has an empty label")
    if given is None:
        if not described:
            raise ConfigError("a classifier needs examples or labels")
        return gather([], described, "labels")
    if isinstance(given, str | os.PathLike):
        examples = read_examples(os.fspath(given), reading, described)
        reading.check_named()
        return examples
    if isinstance(given, Mapping):
        by_label = {label: [texts] if isinstance(texts, str) else texts for label, texts in given.items()}
        given = [(text, label) for label, texts in by_label.items() for text in texts]
    return gather(_numbered(given), described, "examples")


def _numbered(pairs: Iterable[tuple[str, str]]) -> Iterator[Example]:
    for row, pair in enumerate(pairs, 1):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidRequestError(f"row {row} must be a pair of a text and its label")
        text, label = pair
        check_text(f"the text of row {row}", text)
        yield Example(row, text.strip(), cell_text(label).strip())


def _blocks(items: Iterable[T], text_of: Callable[[T], Any]) -> Iterator[list[T]]:
    block: list[T] = []
    size = 0
    for item in items:
        text = text_of(item)
        check_text("a text", text)
        block.append(item)
        size += len(text)
        if len(block) == _TEXTS_A_BLOCK or size >= _CHARACTERS_A_BLOCK:
            yield block
            block = []
            size = 0
    if block:
        yield block
