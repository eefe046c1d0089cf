"""Text files that flags name."""

from pathlib import Path

from headrace.errors import ConfigError
from headrace.text_files import UnreadableFileError, read_text_file


def read_text(path: str | Path, flag: str) -> str:
    try:
        return read_text_file(Path(path))
    except UnreadableFileError as error:
        raise ConfigError(f"{flag}: {error}") from None
