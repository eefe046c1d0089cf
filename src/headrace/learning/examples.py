"""What a classifier learns from, checked."""

import logging
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from headrace.errors import ConfigError
from headrace.limits import MAX_EXAMPLES, MAX_LEARNT_LABELS
from headrace.printable import printable

logger = logging.getLogger(__name__)

_MOST_NAMED = 10  # rows, texts or labels in a message
_SEPARATOR = re.compile(r"[\s_./]+|(?<=[a-z])(?=[A-Z])|(?<=\w)-(?=\w)")
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])([\s_]+(?=-\d)|[\s_-]+(?=[^\W_]))")  # a number keeps its minus
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")  # as pandas writes a column that has an empty cell
_WORD = re.compile(r"[^\W\d_]{3}|(?![\0-\x7f])[^\W\d_]")  # and not a code such as "7" or "B2"


class Example(NamedTuple):
    row: int
    text: str
    label: str


@dataclass(frozen=True)
class Examples:
    labels: Mapping[str, str]  # each with its description or ""; sorted, and in the order of the probabilities
    entries: Sequence[Example]  # sorted, so that the order of the rows does not matter
    source: str = field(compare=False)

    def rows_of(self, label: str) -> range:
        """Where its examples are among `entries`."""
        by_label = attrgetter("label")
        return range(bisect_left(self.entries, label, key=by_label), bisect_right(self.entries, label, key=by_label))

    def lessons(self) -> list[tuple[str, str]]:
        """Each text to learn from, with its label: the examples, and then the labels' names and descriptions."""
        lessons = [(example.text, example.label) for example in self.entries]
        has_examples = {example.label for example in self.entries}
        for label, description in self.labels.items():
            if _WORD.search(label) or not (description or label in has_examples):
                lessons.append((_SEPARATOR.sub(" ", label).strip() or label, label))
            if description:
                lessons.append((description, label))
        return lessons


def gather(rows: Iterable[Example], described: Mapping[str, str], source: str) -> Examples:
    """`described` may add labels. What is odd but can be worked with is logged."""
    rows = _complete(rows, source)
    spellings = _spellings([*described, *(row.label for row in rows)], source)
    labels = dict.fromkeys(sorted(set(spellings.values())), "")
    labels |= {spellings[label]: description for label, description in described.items() if description}
    _check_labels(labels, rows, source)

    alike: defaultdict[str, list[Example]] = defaultdict(list)
    for row in rows:
        alike[plain_text(row.text)].append(row._replace(label=spellings[row.label]))
    _note_conflicts(alike.values(), source)
    # A copy that stayed in would vouch for the example that is held out.
    entries = [row for copies in alike.values() for row in {copy.label: copy for copy in reversed(copies)}.values()]
    if len(entries) > MAX_EXAMPLES:
        raise ConfigError(f"{source} has {len(entries):,} examples, and the limit is {MAX_EXAMPLES:,}")
    return Examples(labels, sorted(entries, key=lambda row: (row.label, row.text)), source)


def label_key(label: str) -> str:
    """So that "Lost card" and "lost_card" are one label, and so are "1" and "1.0", while "-" and "--" are two."""
    plain = plain_text(label)
    whole = _WHOLE_NUMBER.fullmatch(plain)
    return whole[1] if whole else _BETWEEN_WORDS.sub("_", plain)


def rows_named(numbers: Sequence[int], count: int | None = None) -> str:
    """`count` is how many there are, if `numbers` are only the first."""
    count = count or len(numbers)
    named = numbers[:_MOST_NAMED]
    more = f" and {count - len(named):,} more" if count > len(named) else ""
    return f"{'row' if count == 1 else 'rows'} {', '.join(map(str, named))}{more}"


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _complete(rows: Iterable[Example], source: str) -> list[Example]:
    kept = []
    without_label = []
    without_text = []
    for row in rows:
        if not row.label:
            without_label.append(row.row)
        elif not row.text:
            without_text.append(row.row)
        else:
            kept.append(row)
    for part, numbers in (("label", without_label), ("text", without_text)):
        if numbers:
            _note(source, f"{rows_named(numbers)}: left out, as the {part} is empty.")
    return kept


def _spellings(labels: Iterable[str], source: str) -> dict[str, str]:
    """Labels with one key are one label, spelt as it most often is."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for label, _ in Counter(labels).most_common():
        groups[label_key(label)].append(label)
    for group in [group for group in groups.values() if len(group) > 1][:_MOST_NAMED]:
        _note(source, f"{' and '.join(map(quoted, group))} are taken as one label.")
    return {label: group[0] for group in groups.values() for label in group}


def _check_labels(labels: Mapping[str, str], rows: Sequence[Example], source: str) -> None:
    if not labels:
        raise ConfigError(printable(f"{source} has no example with a text and a label"))
    if len(labels) == 1:
        label = quoted(next(iter(labels)))
        where = f"{rows_named([row.row for row in rows])}: every example has the label" if rows else "the only label is"
        raise ConfigError(printable(f"{source}, {where} {label}; a classifier needs two labels or more"))
    if len(labels) > MAX_LEARNT_LABELS:
        cause = f"{source} has {len(labels):,} different labels, and the limit is {MAX_LEARNT_LABELS:,}"
        raise ConfigError(printable(f"{cause}: is it the right column?"))


def _note_conflicts(groups: Iterable[list[Example]], source: str) -> None:
    conflicts = [copies for copies in groups if len({copy.label for copy in copies}) > 1]
    for copies in conflicts[:_MOST_NAMED]:
        labels = " and ".join(map(quoted, dict.fromkeys(copy.label for copy in copies)))
        where = rows_named([copy.row for copy in copies])
        _note(source, f"{where}: {quoted(copies[0].text)} has the labels {labels}. Each is learnt; keep only one.")
    if rest := sorted(copy.row for copies in conflicts[_MOST_NAMED:] for copy in copies):
        _note(source, f"{rows_named(rest)}: more texts that have several labels.")


def plain_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _note(source: str, note: str) -> None:
    logger.warning(printable(f"{source}, {note}"))
