"""A file of prompts, as text."""

import re
from pathlib import Path

from headrace.bench.job import BenchError
from headrace.text_files import NotTextError, UnreadableFileError, read_text_file

_OTHER_FORMS = "save a workbook, an archive or a Parquet file as CSV or JSONL"


def read_text(path: Path) -> str:
    """Without any byte order mark, and with every line ending in a line feed alone."""
    try:
        text = read_text_file(path)
    except NotTextError as error:
        raise BenchError(f"{error}, and {_OTHER_FORMS}") from None
    except UnreadableFileError as error:
        raise BenchError(str(error)) from None
    if re.search(r"[\x01-\x04]", text):
        raise BenchError(f"{path} holds bytes that no text does: {_OTHER_FORMS}")
    # Files that were joined keep a mark at the start of each, and `copy` on Windows ends them with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
