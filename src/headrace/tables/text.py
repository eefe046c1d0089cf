"""A text file, line by line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from headrace.tables.records import NotUnicodeError, TableError
from headrace.text_files import NotTextError, read_text_file

_OTHER_FORMS = "save an older workbook, an archive or a Parquet file as XLSX, CSV or JSONL"
_FENCE = re.compile(r"```\w*\n")  # as copied from a chat or a ticket


class TextFile:
    def __init__(self, path: Path, code_page: str | None = None) -> None:
        """Checks all of it. `code_page` is the encoding of a file that is not in one of Unicode's."""
        self._path = path
        with path.open("rb") as file:
            self.encoding: str = json.detect_encoding(file.read(4))
        try:
            self._survey()
        except UnicodeError:
            self._survey_in(code_page)
        if re.search(r"[\x01-\x04]", self.first_line):
            raise TableError(f"it holds bytes that no text does: {_OTHER_FORMS}")

    def lines(self) -> Iterator[str]:
        """Each ends in a line feed alone, if it has an end. A Markdown fence around them all is left empty."""
        for number, line in enumerate(self._all_lines(), 1):
            yield "\n" if number in self._fence else line

    def _all_lines(self) -> Iterator[str]:
        with self._path.open(encoding=self.encoding) as file:
            for line in file:
                # Files that were joined keep a mark at the start of each, and `copy` on Windows ends them with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a").replace("\0", "")

    def _survey(self) -> None:
        filled = ((number, line) for number, line in enumerate(self._all_lines(), 1) if line.strip())
        first_number, self.first_line = next(filled, (0, ""))
        _, second_line = last = next(filled, (0, ""))
        for each in filled:
            last = each
        last_number, last_line = last
        self._fence: tuple[int, ...] = ()
        if _FENCE.fullmatch(self.first_line) and last_line.strip() == "```":
            self._fence = (first_number, last_number)
            self.first_line = second_line

    def _survey_in(self, code_page: str | None) -> None:
        if code_page is None:
            raise NotUnicodeError(f"{self._first_wrong_byte()}, and {_OTHER_FORMS}") from None
        self.encoding = code_page
        try:
            self._survey()
        except UnicodeError:
            raise TableError(f"it is neither Unicode nor {code_page} text") from None
        except LookupError:
            raise TableError(f"there is no encoding called {code_page!r}") from None

    def _first_wrong_byte(self) -> str:
        try:
            read_text_file(self._path)
        except NotTextError as error:
            return str(error).removeprefix(f"{self._path}, ")
        return "it changed while it was read"
