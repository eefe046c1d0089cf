"""How good the predictions are. It keeps counts and not rows, so any number may pass through."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from headrace.learning.examples import Example, label_key
from headrace.learning.prediction import Prediction

_STEPS = 1000  # of confidence
_BANDS = 10
_SAMPLES_OF_A_PAIR = 3
_LONGEST_SAMPLE = 300
_UNKNOWN_NAMED = 5
_SURE = 0.8


@dataclass
class Tally:
    count: int = 0
    right: int = 0
    confidence: float = 0.0  # the sum

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.count + other.count, self.right + other.right, self.confidence + other.confidence)

    @property
    def accuracy(self) -> float:
        return self.right / self.count if self.count else 0.0


class Cut(NamedTuple):
    min_confidence: float
    answered: float  # the share of the rows
    precision: float


class LabelFigures(NamedTuple):
    label: str
    rows: int
    precision: float
    recall: float
    f1: float


class Confusion(NamedTuple):
    label: str
    taken_for: str
    rows: int
    samples: list[Example]


class Suspect(NamedTuple):
    """An example to which the others give another label."""

    example: Example
    guess: str
    confidence: float


@dataclass
class Trial:
    """Of the fall-back model, on the rows that it was asked about."""

    asked: int = 0
    right_before: int = 0
    mended: int = 0
    spoilt: int = 0

    def add(self, truth: str, prediction: Prediction) -> None:
        was_right = prediction.guess == truth
        is_right = prediction.label == truth
        self.asked += 1
        if was_right:
            self.right_before += 1
        if is_right and not was_right:
            self.mended += 1
        if was_right and not is_right:
            self.spoilt += 1

    @property
    def right_after(self) -> int:
        return self.right_before + self.mended - self.spoilt

    @property
    def is_beyond_chance(self) -> bool:
        """McNemar's test, at the level of 5%."""
        return abs(self.mended - self.spoilt) - 1 > 1.96 * math.sqrt(self.mended + self.spoilt)


class Evaluation:
    """A row that was declined counts with the label that it would have had."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.trial = Trial()
        self.answered = Tally()  # the rows that were not declined
        self.unknown: Counter[str] = Counter()  # the first labels that the classifier lacks
        self.unknown_rows = 0  # they are in no other figure
        self.unknown_declined = 0
        self._labels = {label_key(label): label for label in labels}
        self._pairs: Counter[tuple[str, str]] = Counter()
        self._samples: defaultdict[tuple[str, str], list[Example]] = defaultdict(list)
        self._steps: defaultdict[int, Tally] = defaultdict(Tally)

    def add(self, example: Example, prediction: Prediction) -> None:
        answer = prediction.label or prediction.guess
        if answer is None or not example.label:
            return
        truth = self._labels.get(label_key(example.label))
        if truth is None:
            self._add_unknown(example.label, prediction)
            return
        tally = Tally(1, int(answer == truth), prediction.confidence)
        self._steps[min(math.floor(round(prediction.confidence * _STEPS, 6)), _STEPS - 1)] += tally
        if prediction.label is not None:
            self.answered += tally
        if prediction.by_model:
            self.trial.add(truth, prediction)
        self._pairs[truth, answer] += 1
        if answer != truth and self._pairs[truth, answer] <= _SAMPLES_OF_A_PAIR:
            self._samples[truth, answer].append(Example(example.row, example.text[:_LONGEST_SAMPLE], truth))

    @property
    def count(self) -> int:
        return self._pairs.total()

    @property
    def accuracy(self) -> float:
        return sum(self._steps.values(), Tally()).accuracy

    @property
    def macro_f1(self) -> float:
        """Over the labels that were true or were given."""
        figures = self.by_label()
        return sum(each.f1 for each in figures) / max(len(figures), 1)

    @property
    def calibration_error(self) -> float:
        """The mean gap between confidence and accuracy, over ten bands of confidence."""
        return sum(abs(band.right - band.confidence) for band in self.bands()) / max(self.count, 1)

    def bands(self) -> list[Tally]:
        """The rows by their confidence, from the lowest tenth to the highest."""
        bands = [Tally() for _ in range(_BANDS)]
        for step, tally in self._steps.items():
            bands[step * _BANDS // _STEPS] += tally
        return bands

    def cuts(self) -> list[Cut]:
        """What each `min_confidence` would do, from the highest to the lowest."""
        cuts = []
        count = self.count
        above = Tally()
        for step in sorted(self._steps, reverse=True):
            above += self._steps[step]
            cuts.append(Cut(step / _STEPS, above.count / count, above.accuracy))
        return cuts

    def cut_for(self, precision: float) -> Cut | None:
        """The one that answers most with at least that precision."""
        return next((cut for cut in reversed(self.cuts()) if cut.precision >= precision), None)

    def by_label(self) -> list[LabelFigures]:
        """The worst first."""
        true: Counter[str] = Counter()
        given: Counter[str] = Counter()
        for (truth, answer), count in self._pairs.items():
            true[truth] += count
            given[answer] += count
        figures = []
        for label in true | given:
            right = self._pairs[label, label]
            f1 = 2 * right / (true[label] + given[label])
            figures.append(
                LabelFigures(label, true[label], right / (given[label] or 1), right / (true[label] or 1), f1)
            )
        return sorted(figures, key=lambda each: (each.f1, each.label))

    def confusions(self, most: int) -> list[Confusion]:
        pairs = heapq.nsmallest(most, self._samples, key=lambda pair: (-self._pairs[pair], pair))
        return [Confusion(*pair, self._pairs[pair], self._samples[pair]) for pair in pairs]

    def _add_unknown(self, label: str, prediction: Prediction) -> None:
        self.unknown_rows += 1
        if prediction.label is None:
            self.unknown_declined += 1
        if label in self.unknown or len(self.unknown) < _UNKNOWN_NAMED:
            self.unknown[label] += 1


def suspects_among(held_out: Iterable[tuple[Example, Prediction]]) -> list[Suspect]:
    """The surest first."""
    suspects = [
        Suspect(example, prediction.guess, prediction.confidence)
        for example, prediction in held_out
        if prediction.guess and prediction.guess != example.label and prediction.confidence >= _SURE
    ]
    return sorted(suspects, key=lambda suspect: (-suspect.confidence, suspect.example.row))
