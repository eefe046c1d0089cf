"""From rows of cells to records: the header is found, and what a spreadsheet puts around the data is skipped."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from headrace.tables.records import NoHeaderError, Record, TableError, cell_text, plain_key

_HEADER_WITHIN_ROWS = 30
_WORDS_IN_A_NAME = 3
_SENTENCE_ENDS = ("?", "!", "\uff1f", "\uff01", "\u3002")
_NUMBER_OR_FORMULA = re.compile(r"=.*|[\d\W]+([eE][+-]?\d+)?")
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|sum)|summe|gesamt(summe|ergebnis)?|totale|totaal|合计|总计|合計|итого", re.IGNORECASE
)
_STATISTIC = re.compile(r"((grand|sub)[ -]?)?(average|mean|count)", re.IGNORECASE)


class Row(NamedTuple):
    place: str
    number: int
    cells: list[Any]  # an empty one is ""

    @property
    def filled(self) -> list[str]:
        return [cell_text(cell) for cell in self.cells if cell != ""]


class Header(NamedTuple):
    row: Row
    titles: list[Row]  # what stands above it
    is_doubtful: bool  # it may be the first row of a file that has no header


def find_header(rows: Iterable[Row], columns: Collection[str]) -> Header | None:
    """The first row that names one of `columns`. A lone cell right above a wider such row is a title."""

    def names_a_column(row: Row) -> bool:
        return any(plain_key(cell) in columns for cell in row.filled)

    top = [row for row in islice(rows, _HEADER_WITHIN_ROWS) if row.filled]
    for index, row in enumerate(top):
        wider_below = [below for below in top[index + 1 : index + 2] if len(below.filled) > 1]
        is_title = len(row.filled) == 1 and any(map(names_a_column, wider_below))
        if not names_a_column(row) or is_title:
            continue
        # A label such as "question" names no column. Then other rows have it too, and its row is like theirs.
        recurs = _names_recur(row, top, columns)
        is_like_data = len(row.filled) == len(top[index - 1].filled) if index else _holds_data(row, columns)
        if not (recurs and is_like_data):
            return Header(row, top[:index], is_doubtful=not index and (recurs or is_like_data))
    return None


def is_prose(cell: str) -> bool:
    return len(cell.split()) > _WORDS_IN_A_NAME


def _holds_data(row: Row, columns: Collection[str]) -> bool:
    others = (cell for cell in row.filled if plain_key(cell) not in columns)
    return any(is_prose(cell) or cell.isdigit() or cell.endswith(_SENTENCE_ENDS) for cell in others)


def _names_recur(row: Row, rows: list[Row], columns: Collection[str]) -> bool:
    """Whether each of its cells that names one of `columns` stands in the same column of a different row."""
    others = [other for other in rows if list(map(plain_key, other.filled)) != list(map(plain_key, row.filled))]
    elsewhere = {(position, cell_text(cell)) for other in others for position, cell in enumerate(other.cells)}
    own = enumerate(map(cell_text, row.cells))
    return len(row.filled) > 1 and all((place, cell) in elsewhere for place, cell in own if plain_key(cell) in columns)


def no_header(first_row: str, columns: Collection[str]) -> NoHeaderError:
    wanted = " or ".join(islice(columns, 8))
    return NoHeaderError(f"no header has a column called {wanted} (the file begins {first_row[:80]!r})")


class Grid:
    """A subclass gives the rows below the header."""

    def __init__(self, header: Header, columns: Collection[str]) -> None:
        self.notes: list[str] = []
        self.has_doubtful_header = header.is_doubtful
        self._header = header
        self._keys = [plain_key(cell_text(cell)) for cell in header.row.cells]
        for key in columns:
            if self._keys.count(key) > 1:
                raise TableError(f"{header.row.place}: two columns are called {key}; rename one")
        self.names: list[str] = []
        for cell in header.row.cells:
            self._add_column(cell_text(cell))

    def body(self) -> Iterator[Row]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Record]:
        self.notes = []
        place = self._header.row.place.capitalize()
        if self._header.titles:
            self.notes.append(f"{place} is the header: what stands above it is skipped.")
        if self.has_doubtful_header:
            cells = ", ".join(self._header.row.filled)[:80]
            self.notes.append(f"{place}, {cells!r}, is taken for the header. If it is data, put a header above it.")
        totals: list[Row] = []  # they are data after all if another row follows
        has_data = False
        repeats = 0
        for row in self.body():
            if not row.filled:
                continue
            if self._is_header_again(row):
                repeats += 1
                continue
            if has_data and _is_total(row):
                totals.append(row)
                continue
            yield from map(self._record, [*totals, row])
            totals = []
            has_data = True
        self.notes += [f"{row.place.capitalize()} is a spreadsheet's total: it is skipped." for row in totals]
        if repeats:
            self.notes.append(f"Rows that repeat the header are skipped: {repeats:,}.")

    def _add_column(self, name: str) -> None:
        position = len(self.names) + 1
        name = name or f"column {position}"
        while name in self.names:
            name += f" ({position})"
        self.names.append(name)

    def _is_header_again(self, row: Row) -> bool:
        keys = (plain_key(cell_text(cell)) for cell in row.cells)
        is_alike = all(key == own for key, own in zip(keys, self._keys, strict=False))
        return is_alike and len(row.filled) == len(self._header.row.filled)

    def _record(self, row: Row) -> Record:
        """A column without a name appears only where it holds something."""
        cells = row.cells + [""] * (len(self._keys) - len(row.cells))
        while len(self.names) < len(cells):
            self._add_column("")
        keys = self._keys + [""] * (len(cells) - len(self._keys))
        fields = {name: cell for name, key, cell in zip(self.names, keys, cells, strict=False) if key or cell != ""}
        return Record(row.place, row.number, fields)


def _is_total(row: Row) -> bool:
    """A label such as "Total", beside cells that are empty or hold numbers or formulas."""
    words = [cell for cell in row.filled if not _NUMBER_OR_FORMULA.fullmatch(cell)]
    if len(row.cells) == 1 or len(words) != 1:
        return False
    word = words[0].rstrip(": ")
    is_first = row.filled[0] == words[0]  # after an id, "Average" is somebody's review
    return bool(_TOTAL.fullmatch(word) or (is_first and _STATISTIC.fullmatch(word)))
