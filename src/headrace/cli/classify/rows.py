"""Takes the rows of MESSAGES through a classifier to the output."""

import itertools
import sys
from collections.abc import Collection
from operator import attrgetter
from typing import IO

from headrace.learning.assessment import Assessment
from headrace.learning.classifier import Classifier
from headrace.learning.evaluation import Evaluation
from headrace.learning.examples import Example, plain_text
from headrace.learning.files import Reading, TextTable
from headrace.progress import progress_bar
from headrace.tables.records import TableError, plain_key
from headrace.tables.table import Form
from headrace.tables.writers import check_fits_a_workbook, row_writer


class Job:
    def __init__(self, name: str, reading: Reading, form: Form | None, has_fallback: bool) -> None:
        """Checks all of the file. With no `form`, the output has the file's own if that is text, or else is CSV."""
        self._messages = messages = TextTable(name, reading)
        if not messages.count:
            raise TableError(f"{messages.table.name} has no rows")
        self._text_key = messages.text_key(reading)
        self._label_key = messages.label_key(reading)
        messages.check_single(self._text_key)
        self._form: Form = form or (messages.table.form if messages.table.form in ("tsv", "jsonl") else "csv")
        if self._form == "xlsx":
            check_fits_a_workbook(messages.count, messages.longest_cell)
        added = ["label", "confidence", "chosen_by"] if has_fallback else ["label", "confidence"]
        taken = set(map(plain_key, messages.names))
        self._added = [_free_name(name, taken) for name in added]

    def run(self, classifier: Classifier, file: IO[bytes], assessment: Assessment, to_file: bool) -> None:
        """Fills in what the messages show of `assessment`."""
        table = self._messages
        evaluation = Evaluation(classifier.labels)
        examples = {plain_text(example.text) for example in assessment.examples.entries}
        seen_before = 0
        is_for_excel = to_file and not table.table.is_plain_utf8
        shows_progress = sys.stderr.isatty() and not file.isatty()
        with (
            row_writer(file, self._form, table.names + self._added, marked=is_for_excel) as write,
            progress_bar("Classifying", shows_progress) as progress,
        ):
            labelled = classifier.stream(table.messages(self._text_key, self._label_key), attrgetter("text"))
            for done, (message, prediction) in enumerate(labelled, 1):
                chooser = "model" if prediction.by_model else "examples"
                cells = [prediction.label, prediction.confidence, prediction.label and chooser]
                write(message.fields | dict(zip(self._added, cells, strict=False)))
                assessment.given[prediction.label] += 1
                evaluation.add(Example(message.row, message.text, message.label), prediction)
                if message.label and plain_text(message.text) in examples:
                    seen_before += 1
                progress(done, table.count)
        if evaluation.count:
            assessment.evaluation = evaluation
            assessment.judged_on = table.table.name
            assessment.seen_before = seen_before
        elif evaluation.unknown_rows:
            assessment.ignored_column = self._label_key


def _free_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"predicted_{name}_{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name, f"predicted_{name}"], numbered) if each not in taken)
