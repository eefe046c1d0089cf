"""What a run found out about a classifier, in words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from headrace.learning.evaluation import Evaluation, Suspect, Trial
from headrace.learning.examples import Examples, quoted
from headrace.printable import printable

_CONFUSIONS_SHOWN = 5
_SUSPECTS_SHOWN = 5


@dataclass
class Assessment:
    examples: Examples
    encoder: str
    is_calibrated: bool
    suspects: list[Suspect]
    precision: float  # that the user wants
    has_fallback: bool
    given: Counter[str | None] = field(default_factory=Counter)  # how many messages got each label
    evaluation: Evaluation | None = None
    judged_on: str | None = None  # the file of labelled messages; None stands for cross-validation
    seen_before: int = 0  # how many of those messages are examples too
    ignored_column: str | None = None  # of the messages: it is named like labels, and holds none of ours

    @property
    def opening(self) -> str:
        labels = len(self.examples.labels)
        if not self.examples.entries:
            return f"Learnt {labels:,} labels from no examples, with {self.encoder}."
        return f"Learnt {labels:,} labels from {len(self.examples.entries):,} examples, with {self.encoder}."

    @property
    def method(self) -> str:
        assert self.evaluation is not None
        if self.judged_on:
            return f"On the {self.evaluation.count:,} labelled rows of {self.judged_on}"
        return f"By cross-validation, with each of the {self.evaluation.count:,} examples left out in turn"

    def remarks(self) -> Iterator[str]:
        """All but the figures and the lists."""
        if self.given:
            none = f"; {self.given[None]:,} got no label" if self.given[None] else ""
            yield f"Classified {self.given.total():,} messages{none}."
        if self.ignored_column:
            yield f"The messages' column {quoted(self.ignored_column)} holds none of the labels, so it is only copied."
        if not self.is_calibrated:
            yield "Confidence is not calibrated: that takes 30 examples, in labels that have three or more."
        if self.evaluation is None:
            yield "Accuracy is not measured: that takes labelled messages, or two examples of most labels."
        else:
            yield from self._remarks_on(self.evaluation)

    def lines(self) -> Iterator[str]:
        """For a terminal."""
        return map(printable, self._lines())

    def _lines(self) -> Iterator[str]:
        yield self.opening
        evaluation = self.evaluation
        if evaluation:
            figures = f"accuracy {evaluation.accuracy:.1%}, macro F1 {evaluation.macro_f1:.1%}"
            yield f"{self.method}: {figures}, calibration error {evaluation.calibration_error:.3f}."
        yield from self.remarks()
        if evaluation and (confusions := evaluation.confusions(_CONFUSIONS_SHOWN)):
            yield "Most confused:"
            for label, taken_for, rows, (sample, *_) in confusions:
                yield f"  {label} taken for {taken_for} ({rows:,}), as in row {sample.row}: {quoted(sample.text)}"
        if self.suspects:
            yield f"Examples in {self.examples.source} that look mislabelled ({len(self.suspects):,}):"
            for example, guess, _ in self.suspects[:_SUSPECTS_SHOWN]:
                yield f"  row {example.row}: {quoted(example.text)} has {example.label}, and reads like {guess}"
            if len(self.suspects) > _SUSPECTS_SHOWN:
                yield "  --report lists the others."

    def _remarks_on(self, evaluation: Evaluation) -> Iterator[str]:
        if cut := evaluation.cut_for(self.precision):
            share = f"{cut.answered:.1%} can be answered at {self.precision * 100:g}% precision"
            yield f"{share}, with --min-confidence {0 if cut.answered == 1 else cut.min_confidence:g}."
        else:
            yield f"No --min-confidence reaches {self.precision * 100:g}% precision."
        answered = evaluation.answered
        if answered.count < evaluation.count:
            share = f"{answered.count / evaluation.count:.1%}"
            yield f"The present --min-confidence answers {share}, and {answered.accuracy:.1%} of those are right."
        if evaluation.unknown_rows:
            labels = ", ".join(map(quoted, evaluation.unknown))
            rows = f"{evaluation.unknown_rows:,} more rows have labels that were not learnt, such as {labels}"
            yield f"{rows}. They are in none of these figures; {evaluation.unknown_declined:,} were declined."
        if self.seen_before:
            yield f"{self.seen_before:,} of the rows are among the examples, which flatters these figures."
        if self.has_fallback:
            yield _verdict(evaluation.trial)


def _verdict(trial: Trial) -> str:
    if not trial.asked:
        return "No labelled row was unsure enough to go on to the fall-back model."
    if not trial.is_beyond_chance:
        verdict = "makes no difference beyond chance"
    elif trial.mended > trial.spoilt:
        verdict = "helps"
    else:
        verdict = "does harm"
    counts = f"it got {trial.right_after:,} right, and the examples alone {trial.right_before:,}"
    return f"The fall-back model {verdict}: of {trial.asked:,} unsure rows {counts}."
